#!/bin/sh
# Lays out the image's file system, all but the binary, from Debian packages.
# A package that the base has installed is copied, so such a base needs no
# network. The others are downloaded and unpacked, never run, so building for
# another architecture needs no emulator.
# Usage: rootfs.sh ARCH DIR
set -eu
arch=$1 root=$2

case $(cat /etc/debian_version) in
12*) libssl=libssl3 ;;
*) libssl="libssl3t64 zlib1g" ;;
esac

# Installers' scripts use the small tools of kube-proxy's image, and
# iptables-legacy runs modprobe on a node that has not loaded its tables yet.
small_tools="cat rm sleep wc"
packages="ca-certificates:all netbase:all"
for name in dash coreutils libc6 grep libpcre2-8-0 kmod libkmod2 liblzma5 libzstd1 $libssl \
	iptables libip4tc2 libip6tc2 libmnl0 libnetfilter-conntrack3 libnfnetlink0 libnftnl11 libxtables12; do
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
		# A package's folder of documents may be a link to another's.
		if [ -f "$file" ] || { [ -L "$file" ] && [ "$file" = "/usr/share/doc/${1%:*}" ]; }; then
			cp --parents --no-dereference "$file" .
		fi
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
rm -rf usr/lib/*/gconv usr/lib/*/libssl.so.* usr/lib/*/engines-3 usr/lib/*/ossl-modules usr/libexec etc/init.d \
	usr/sbin/update-ca-certificates usr/sbin/ip*tables-apply usr/sbin/chroot
for file in usr/bin/*; do
	case " dash grep kmod lsmod $small_tools " in
	*" ${file##*/} "*) ;;
	*) rm "$file" ;;
	esac
done

find usr/share ! -xtype d ! -name copyright -delete
find usr/share -type d -empty -delete
# The copyright files refer to these texts.
cp -R /usr/share/common-licenses usr/share/
for package in $packages; do
	if [ ! -s "usr/share/doc/${package%:*}/copyright" ]; then
		echo "$0: the base has no copyright file for $package" >&2
		exit 1
	fi
done

ln -sf dash usr/bin/sh
ln -s sluice usr/local/bin/kube-proxy
ln -s usr/local/bin/sluice go-runner
# Under these names Sluice runs the backend that the node uses.
for name in iptables ip6tables; do
	for suffix in "" -save -restore; do
		ln -sf ../local/bin/sluice "usr/sbin/$name$suffix"
	done
done
