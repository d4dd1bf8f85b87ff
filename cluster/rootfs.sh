#!/bin/sh
# Lays out the image's file system, all but the binary, from Debian packages.
# A package that the base has installed is copied, so such a base needs no
# network. The others are downloaded and unpacked, never run, so building for
# another architecture needs no emulator.
# Usage: rootfs.sh ARCH DIR
set -eu
arch=$1 root=$2

packages="ca-certificates:all netbase:all"
for name in dash iptables libc6 libip4tc2 libip6tc2 libmnl0 libnetfilter-conntrack3 \
	libnfnetlink0 libnftnl11 libxtables12; do
	packages="$packages $name:$arch"
done

mkdir -p "$root"
cd "$root"
# Vulnerability scanners read status.d and os-release.
mkdir -p etc/ssl/certs run/sluice tmp usr/local/bin var/log var/lib/dpkg/status.d
cp -L /etc/os-release /etc/debian_version etc/
chmod 1777 tmp
ln -s ../run var/run
for dir in bin sbin lib lib64; do
	mkdir -p "usr/$dir"
	ln -s "usr/$dir" "$dir"
done

copy_installed() {
	dpkg-query --listfiles "$1" | while read -r file; do
		if [ -f "$file" ]; then cp --parents --no-dereference "$file" .; fi
	done
	dpkg-query --status "$1" >"var/lib/dpkg/status.d/${1%:*}"
}

download() {
	debs=$(mktemp -d)
	dpkg --add-architecture "$arch"
	apt-get -qq update
	(cd "$debs" && apt-get -qq -o APT::Sandbox::User=root download "$@")
	for deb in "$debs"/*.deb; do
		dpkg-deb --fsys-tarfile "$deb" | tar -x --keep-directory-symlink
		dpkg-deb --field "$deb" >"var/lib/dpkg/status.d/$(dpkg-deb --field "$deb" Package)"
	done
}

set --
for package in $packages; do
	if dpkg-query --status "$package" 2>/dev/null | grep -q '^Status: .* installed$'; then
		copy_installed "$package"
	else
		set -- "$@" "$package"
	fi
done
if [ $# -gt 0 ]; then download "$@"; fi

cat usr/share/ca-certificates/mozilla/*.crt >etc/ssl/certs/ca-certificates.crt
rm -rf usr/lib/*/gconv usr/sbin/update-ca-certificates usr/sbin/ip*tables-apply
find usr/share ! -type d ! -name copyright -delete
find usr/share -type d -empty -delete

ln -sf dash usr/bin/sh
ln -s sluice usr/local/bin/kube-proxy
ln -s usr/local/bin/sluice go-runner
