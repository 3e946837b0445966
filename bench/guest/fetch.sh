#!/bin/sh
# fetch.sh DIR ARCH KERNEL MODULES PACKAGE...: makes DIR/vmlinuz and the tree DIR/root from this host's
# apt sources. KERNEL is a metapackage, since versions leave the mirror. Nothing is installed, and the
# host's apt state is not touched.
set -eu
dir=$1 arch=$2 kernel=$3 modules=$4
shift 4
cd "$dir"
mkdir -p apt/lists/partial apt/archives/partial apt/kernel root/modules
touch apt/status
cat >apt/config <<END
Dir::State "$dir/apt";
Dir::State::status "$dir/apt/status";
Dir::Cache "$dir/apt";
APT::Architecture "$arch";
APT::Architectures { "$arch"; };
APT::Install-Recommends "false";
APT::Sandbox::User "$(id -un)";
Acquire::Languages "none";
Acquire::Retries "3";
END
export APT_CONFIG="$dir/apt/config"
# An unrelated source may be broken. If one that matters is, the downloads below fail.
apt-get -qq update || true

image=$(apt-cache depends "$kernel" | awk '$1 == "Depends:" { print $2; exit }')
(cd apt && apt-get -qq download "${image:?is unknown: the guests need the apt sources of Debian 12}")
dpkg-deb -x apt/linux-image-*.deb apt/kernel
mv apt/kernel/boot/vmlinuz-* vmlinuz
# Numbered, so that the guest loads them in the order given. One that is built in has no file.
order=10
for module in $modules; do
	order=$((order + 1))
	find apt/kernel -name "$module.ko*" -exec sh -c 'xz -dcf "$1" >"$2"' - {} "root/modules/$order-$module.ko" \;
done

apt-get -qq install --download-only "$@" >/dev/null
for merged in bin sbin lib lib64; do
	mkdir -p "root/usr/$merged"
	ln -s "usr/$merged" "root/$merged"
done
for deb in apt/archives/*.deb; do
	dpkg-deb --fsys-tarfile "$deb" | tar -x -C root --keep-directory-symlink \
		--exclude ./usr/share/doc --exclude ./usr/share/man --exclude ./usr/share/locale --exclude gconv
done
rm -r apt
