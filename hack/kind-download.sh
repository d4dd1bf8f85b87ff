#!/usr/bin/env bash
# Fetches from Debian all that a kind cluster needs where there is no registry,
# and prints the folder, which is reused until this script changes:
#   engine/   Docker and what it runs     etcd/     etcd
#   base.tar  a small root file system    node.tar  one with systemd and containerd
# DEBIAN_MIRROR overrides the mirror that apt is set up with.
set -euo pipefail
exec 3>&1 >&2

if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
	echo "e2e-kind needs a Docker engine that can pull images, or else root on Debian 12 or later."
	exit 1
fi

result=$CACHE/debian-$(sha256sum "$0" | cut -c1-12)
new=$WORK/debian
apt_state=$WORK
# shellcheck source=hack/debian-apt.sh
. hack/debian-apt.sh

# bootstrap FILE PACKAGES
bootstrap() {
	mmdebstrap --quiet --variant=essential --dpkgopt=force-unsafe-io --aptopt='Acquire::Retries "3"' \
		--include="$2" bookworm "$1" "$mirror"
}

hack/deps.sh iptables
if [ ! -d "$result" ]; then
	echo "--- Fetching Docker and two root file systems from Debian"
	if ! command -v mmdebstrap >/dev/null; then
		apt-get -qq update
		DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends mmdebstrap gpg debian-archive-keyring
	fi
	mirror=$(debian_mirror)
	mkdir "$new"
	common=iptables,nftables,conntrack,kmod,netbase,ca-certificates
	bootstrap "$new/base.tar" "$common" &
	base=$!
	bootstrap "$new/node.tar" \
		"$common,systemd,systemd-sysv,dbus,containerd,runc,containernetworking-plugins,iproute2,mount,procps" &
	node=$!
	trap wait EXIT # They write to the folder that the caller removes.

	# Debian 12's Docker cannot start a privileged container on a host that lacks
	# a capability. Debian 13's can, and runs on 12 with that release's runc.
	unpack trixie "$new/engine" docker.io docker-cli docker-buildx containerd
	unpack bookworm "$new/engine" runc tini
	unpack bookworm "$new/etcd" etcd-server
	wait "$base"
	wait "$node"
	rm -rf "$CACHE"/debian-*
	mv "$new" "$result"
fi
echo "$result" >&3
