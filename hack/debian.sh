#!/usr/bin/env bash
# Unpacks programs of Debian's suites into the user's cache, where package
# test/debian finds them. Nothing is installed. hack/deps.sh runs this.
#
# Usage: hack/debian.sh BUNDLE...
#   tools-SUITE   iptables, nft, conntrack, ipset and busybox
#   kernel-SUITE  Linux, with the modules for networking
#   neighbours    the CNI plugins, firewalld and dbus
#   ufw, docker, keepalived
#
# A bundle is reused until these scripts change.
set -euo pipefail
shopt -s inherit_errexit
cd "$(dirname "$0")/.."
# shellcheck source=hack/debian-apt.sh
. hack/debian-apt.sh
PATH=$PATH:/usr/sbin:/sbin

cache=${XDG_CACHE_HOME:-$HOME/.cache}/sluice/debian
recipe=$(cat hack/debian.sh hack/debian-apt.sh | sha256sum)

# merged_usr DIR starts a tree in which /lib and /usr/lib are one, as in newer suites.
merged_usr() {
	local name
	for name in bin sbin lib lib64; do
		mkdir -p "$1/usr/$name"
		ln -s "usr/$name" "$1/$name"
	done
}

# system SUITE DIR PACKAGE... unpacks packages with all their libraries into DIR/root.
system() {
	local packages
	packages=$(with_dependencies "$1" "${@:3}")
	merged_usr "$2/root"
	# shellcheck disable=SC2086 # the list is split on purpose
	unpack "$1" "$2/root" $packages
	rm -rf "$2"/root/usr/share/{doc,man,locale} "$2"/root/usr/lib/*/gconv
}

# launchers DIR PROGRAM... writes scripts in DIR/bin that run programs of DIR/root
# on that tree's own C library, which may be newer than the machine's.
launchers() {
	local dir=$1 loader libraries program
	shift
	loader=$(cd "$dir/root" && echo usr/lib/*-linux-gnu/ld-linux*.so.?)
	libraries=$cache/${dir##*/}/root/${loader%/*}
	mkdir -p "$dir/bin"
	for program; do
		cat >"$dir/bin/${program##*/}" <<-END
			#!/bin/sh
			export XTABLES_LIBDIR='$libraries/xtables'
			exec '$libraries/${loader##*/}' --library-path '$libraries' '$cache/${dir##*/}/root/$program' "\$@"
		END
		chmod +x "$dir/bin/${program##*/}"
	done
}

tools() {
	system "$1" "$2" iptables nftables conntrack ipset busybox-static
	launchers "$2" usr/sbin/{ip,ip6}tables-{nft,legacy}{,-save,-restore} usr/sbin/{nft,conntrack,ipset}
}

kernel() {
	local image all=$apt_state/linux-$1 modules release
	image=$(suite_apt "$1" apt-cache depends linux-image-amd64 | awk '$1 == "Depends:" { print $2 }')
	merged_usr "$all"
	unpack "$1" "$all" "$image"
	mv "$all"/boot/vmlinuz-* "$2/vmlinuz"
	release=$(ls "$all/usr/lib/modules")
	modules=$2/root/usr/lib/modules/$release
	merged_usr "$2/root"
	mkdir -p "$modules"
	(
		cd "$all/usr/lib/modules/$release"
		cp -r --parents modules.* kernel/{lib,crypto,drivers/virtio} kernel/drivers/net/{veth,dummy,virtio_net,net_failover}.ko* \
			kernel/drivers/net/vxlan* kernel/net/{802,bridge,core,ipv4,ipv6,llc,netfilter,sched,sctp} "$modules"
	)
	find "$modules" -name '*.xz' -exec xz --decompress {} +
	depmod --basedir "$2/root" "$release"
	rm -r "$all"
}

neighbours() {
	system bookworm "$1" containernetworking-plugins firewalld dbus-daemon
	launchers "$1" usr/bin/{python3,dbus-daemon}
}

# ufw's installation script would copy its first rules.
ufw() {
	system bookworm "$1" ufw dash grep sed coreutils procps
	cp "$1"/root/usr/share/ufw/{iptables/*.rules,ufw.conf} "$1/root/etc/ufw"
}

mkdir -p "$cache"
exec 9>"$cache/lock"
flock 9
apt_state=$(mktemp -d "$cache/work.XXXXXX")
trap 'rm -rf "$apt_state"' EXIT

for bundle; do
	[ "$(cat "$cache/$bundle/recipe" 2>/dev/null)" != "$recipe" ] || continue
	echo "Unpacking $bundle from Debian" >&2
	new=$apt_state/$bundle
	mkdir "$new"
	case $bundle in
	tools-*) tools "${bundle#*-}" "$new" ;;
	kernel-*) kernel "${bundle#*-}" "$new" ;;
	neighbours) neighbours "$new" ;;
	ufw) ufw "$new" ;;
	docker) system bookworm "$new" docker.io ;;
	keepalived) system bookworm "$new" keepalived iptables ;;
	*) echo "$0: no bundle \"$bundle\"; the top of this script lists them" >&2 && exit 1 ;;
	esac
	echo "$recipe" >"$new/recipe"
	rm -rf "${cache:?}/$bundle"
	mv "$new" "$cache/$bundle"
done
