#!/bin/busybox sh
# The first process of a guest. It runs /run-tests, under systemd if the guest has it.
set -e
export PATH=/usr/bin:/usr/sbin

# Sandboxed units and containers cannot be rooted in the initial filesystem.
if [ "$1" != moved ]; then
	busybox mkdir /moved
	busybox mount -t tmpfs -o mode=755 root /moved
	for entry in /*; do
		[ "$entry" = /moved ] || busybox cp -a "$entry" /moved
	done
	exec busybox switch_root /moved /init moved
fi

busybox mkdir -p /proc /sys /dev /tmp /run /etc /root /src /var/lib
busybox chmod 1777 /tmp
busybox mount -t proc proc /proc
busybox --install -s /usr/bin
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
mkdir /dev/pts
mount -t devpts devpts /dev/pts
for module in /modules/*; do
	insmod "$module"
done
ip link set lo up
printf '127.0.0.1 localhost\n::1 localhost\n' >/etc/hosts
echo root:x:0:0::/root:/bin/sh >/etc/passwd
echo root:x:0: >/etc/group

if [ -x /usr/lib/systemd/systemd ]; then
	cat >/etc/systemd/system/tests.service <<-END
		[Unit]
		Wants=dbus.service
		After=dbus.service
		[Service]
		ExecStart=/run-tests
		ExecStopPost=/bin/busybox reboot -f
		StandardOutput=tty
	END
	tr -d - </proc/sys/kernel/random/uuid >/etc/machine-id
	exec /usr/lib/systemd/systemd --unit=tests.service --show-status=error
fi

mount -t cgroup2 cgroup2 /sys/fs/cgroup
/run-tests || true
reboot -f
