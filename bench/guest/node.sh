#!/bin/sh
# Makes a guest a Kubernetes node, and then runs the commands that arrive on its second serial port.
# The emulated CPUs take turns, so a Go runtime that uses several only waits for itself.
export PATH=/usr/bin:/usr/sbin GOMAXPROCS=1 GOGC=400
mount --make-rshared /
mkdir -p /var/log
ip address add 10.0.2.15/24 dev eth0
ip link set eth0 up
ip route add default via 10.0.2.2
# In place of kube-proxy: the API server's address within the cluster leads to QEMU's forwarder.
ip address add 10.96.0.1/32 dev lo
socat TCP-LISTEN:443,bind=10.96.0.1,fork TCP:10.0.2.100:443 &

if [ -d /run/systemd/system ]; then
	systemctl import-environment GOMAXPROCS GOGC
	systemctl start containerd # its unit has systemd enable the controllers that the kubelet needs
else
	containerd >/var/log/containerd 2>&1 &
fi
for image in /images/*; do
	until ctr --namespace k8s.io images import "$image"; do sleep 1; done
done
kubelet --config /etc/kubelet.yaml --kubeconfig /etc/kubeconfig --hostname-override node-1 --node-ip 10.0.2.15 \
	--housekeeping-interval 1m >/var/log/kubelet 2>&1 &

exec </dev/ttyS1 >/dev/ttyS1 2>&1
stty raw -echo
printf '\0'
while read -r command; do
	eval "$command" </dev/null
	printf '\0'
done
