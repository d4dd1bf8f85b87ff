#!/usr/bin/env bash
# Installs what this machine lacks of the named groups, and nothing else.
#
#   iptables    both backends, iproute2 and util-linux
#   tools       conntrack, nft and ipset
#   gcc         a C compiler, which the race detector needs
#   haproxy     the peer in the benchmark of failover
#   modules     the Go modules, since tests run without a network
#   debian      three releases of iptables and nft, CNI plugins and firewalld, unpacked
#   daemons     ufw, Docker and keepalived, unpacked
#   linux-5.10  qemu and that kernel, unpacked; also linux-6.1 and linux-6.12
#   arm64       an emulator for arm64 programs
#   released    the last two releases of Sluice, built from git, to test upgrades
#   helm        to render the chart
#   kubectl     to use a cluster
#   actionlint  to check the workflows
#   promtool    to check the alert rules
#   apiserver   etcd, kube-apiserver and upstream's kube-proxy
#   kubernetes  those, and the rest of a cluster
#   test        all that "make test" needs
#
# The first four are system packages (apt or dnf, by sudo if need be). Programs
# of the last eight are linked into one folder in the user's cache, whose name is
# all that goes to standard output. SLUICE_TEST_KUBERNETES chooses another release
# for "apiserver".
set -euo pipefail
cd "$(dirname "$0")/.."
exec 3>&1 >&2

kubernetes_version=${SLUICE_TEST_KUBERNETES:-1.34.3}
etcd_version=3.6.5
helm_version=4.2.0
actionlint_version=1.7.12
prometheus_version=3.5.0
released_commit=1ee5f461b6ba3b272b255f72ae0b62523f5df12f
previous_commit=fb7173f5432370f171be8afa8ec4e5aca3289a11
cache=${XDG_CACHE_HOME:-$HOME/.cache}/sluice/kubernetes-$kubernetes_version
PATH=$PATH:/usr/sbin:/sbin

die() {
	echo "$0: $*"
	exit 1
}

# have COMMAND|/FILE
have() { command -v "$1" >/dev/null || [[ $1 = /* && -e $1 ]]; }

as_root() {
	if [ "$(id -u)" = 0 ]; then
		"$@"
	elif have sudo; then
		sudo "$@"
	else
		die "run this as root, then try again: $*"
	fi
}

# packages "COMMAND..." "APT-PACKAGE..." "DNF-PACKAGE..."
# shellcheck disable=SC2086 # the lists are split on purpose
packages() {
	local name missing=
	for name in $1; do
		have "$name" || missing+=" $name"
	done
	[ -n "$missing" ] || return 0
	echo "Installing what is missing:$missing"
	if have apt-get; then
		as_root sh -c "apt-get -qq update && DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends $2"
	elif have dnf; then
		as_root dnf -qy install $3
	else
		die "found neither apt-get nor dnf; please install$missing"
	fi
}

# download URL SUMS-URL saves a file in the cache, once its checksum is right.
download() {
	local name=${1##*/} want
	packages curl "curl ca-certificates" curl
	echo "Downloading $1"
	curl -fsSL --retry 3 -o "$cache/$name.part" "$1"
	want=$(curl -fsSL --retry 3 "$2" | awk -v name="$name" 'NF == 1 || $2 == name { print $1 }')
	if [ "$(sha256sum <"$cache/$name.part")" != "$want  -" ]; then
		rm "$cache/$name.part"
		die "$1 does not match its checksum"
	fi
	mv "$cache/$name.part" "$cache/$name"
}

# unpack PROGRAM RELEASE-URL ARCHIVE SUMS takes one program from a release archive.
unpack() {
	download "$2/$3.tar.gz" "$2/$4"
	tar -xzf "$cache/$3.tar.gz" -C "$cache/official" --no-same-owner --strip-components=1 "$3/$1"
	rm "$cache/$3.tar.gz"
}

fetch_official() {
	local arch url
	arch=$(go env GOHOSTARCH)
	mkdir -p "$cache/official"
	case $1 in
	etcd)
		unpack etcd "https://github.com/etcd-io/etcd/releases/download/v$etcd_version" \
			"etcd-v$etcd_version-linux-$arch" SHA256SUMS
		;;
	promtool)
		unpack promtool "https://github.com/prometheus/prometheus/releases/download/v$prometheus_version" \
			"prometheus-$prometheus_version.linux-$arch" sha256sums.txt
		;;
	helm) GOBIN=$cache/official go install "helm.sh/helm/v4/cmd/helm@v$helm_version" ;;
	actionlint) GOBIN=$cache/official go install "github.com/rhysd/actionlint/cmd/actionlint@v$actionlint_version" ;;
	*)
		url=https://dl.k8s.io/release/v$kubernetes_version/bin/linux/$arch/$1
		download "$url" "$url.sha256"
		chmod +x "$cache/$1"
		mv "$cache/$1" "$cache/official/"
		;;
	esac
}

fetch_conda() {
	local package verb=create
	case $1 in
	etcd) package=etcd ;;
	promtool) package=prometheus ;;
	helm) package=kubernetes-helm=$helm_version ;;
	actionlint) package=actionlint=$actionlint_version ;;
	kubectl) package=kubernetes-client=$kubernetes_version ;;
	kubelet | kube-proxy) package=kubernetes-node=$kubernetes_version ;;
	*) package=kubernetes-server=$kubernetes_version ;;
	esac
	[ ! -d "$cache/conda/conda-meta" ] || verb=install
	echo "Installing $package with micromamba"
	micromamba "$verb" --quiet --yes --prefix "$cache/conda" --override-channels --channel conda-forge "$package"
	[ -x "$cache/conda/bin/$1" ]
}

# Debian's package would also start a Prometheus server, so it is only unpacked.
fetch_debian_promtool() {
	mkdir -p "$cache/debian"
	(
		cd "$cache/debian"
		{ apt-get -qq download promtool || apt-get -qq download prometheus; } 2>/dev/null &&
			dpkg-deb -x ./*.deb . && rm ./*.deb && [ -x usr/bin/promtool ]
	)
}

# The program's name has the commit in it, so that the cache follows a new release.
build_released() {
	local source=$cache/$1.source commit=${1#sluice-}
	git cat-file -e "$commit^{commit}" 2>/dev/null || git fetch --quiet origin "$commit"
	echo "Building $1"
	mkdir -p "$source" "$cache/official"
	git archive "$commit" | tar -x -C "$source"
	CGO_ENABLED=0 go build -C "$source" -buildvcs=false -o "$cache/official/$1" ./cmd/sluice
	rm -r "$source"
}

fetch() {
	if [[ $1 = sluice-* ]]; then
		build_released "$1"
		return
	fi
	if [ "$1" = promtool ] && have apt-get && fetch_debian_promtool; then
		return
	fi
	if have micromamba && fetch_conda "$1"; then
		return
	fi
	fetch_official "$1"
}

# A Kubernetes program that merely happens to be on PATH must be of our release.
right_release() {
	case ${1##*/} in
	etcd | promtool | actionlint) return ;;
	helm)
		[[ $("$1" version --short 2>&1) = v${helm_version%%.*}.* ]]
		return
		;;
	kubectl) set -- "$1" version --client ;;
	kubeadm) set -- "$1" version ;;
	*) set -- "$1" --version ;;
	esac
	[[ $("$@" 2>&1) =~ v$kubernetes_version([^0-9]|$) ]]
}

locate() {
	local on_path path
	on_path=$(command -v "$1") && right_release "$on_path" || on_path=
	for path in "${KUBEBUILDER_ASSETS:+$KUBEBUILDER_ASSETS/$1}" "$on_path" "$cache"/{debian/usr/bin,conda/bin,official}/"$1"; do
		if [ -x "$path" ]; then
			realpath "$path"
			return
		fi
	done
	return 1
}

programs() {
	local name path
	mkdir -p "$cache/bin"
	for name; do
		locate "$name" >/dev/null || fetch "$name"
		path=$(locate "$name")
		ln -sfn "$path" "$cache/bin/$name"
	done
	linked=true
}

# debian BUNDLE... unpacks them for package test/debian.
debian() {
	packages "apt-get dpkg-deb xz /usr/share/keyrings/debian-archive-keyring.gpg" \
		"xz-utils debian-archive-keyring" "apt dpkg xz debian-keyring"
	hack/debian.sh "$@"
}

guest() {
	[ "$(uname -m)" = x86_64 ] || die "the guests need an amd64 machine"
	packages "qemu-system-x86_64 cpio depmod" "qemu-system-x86 cpio kmod" "qemu-system-x86-core cpio kmod"
	debian "tools-$1" "kernel-$1"
}

group() {
	case $1 in
	iptables)
		packages "iptables-nft ip6tables-nft iptables-legacy ip6tables-legacy ip ss prlimit flock" \
			"iptables iproute2 util-linux" "iptables-nft iptables-legacy iproute util-linux"
		;;
	tools) packages "conntrack nft ipset" "conntrack nftables ipset" "conntrack-tools nftables ipset" ;;
	gcc) packages gcc "gcc libc6-dev" gcc ;;
	haproxy) packages haproxy haproxy haproxy ;;
	modules) go mod download ;;
	debian) debian tools-{bullseye,bookworm,trixie} neighbours ;;
	daemons) debian ufw docker keepalived ;;
	linux-5.10) guest bullseye ;;
	linux-6.1) guest bookworm ;;
	linux-6.12) guest trixie ;;
	arm64) packages qemu-aarch64 qemu-user qemu-user ;;
	released)
		programs "sluice-$released_commit" "sluice-$previous_commit"
		ln -sfn "sluice-$previous_commit" "$cache/bin/sluice-previous"
		ln -sfn "sluice-$released_commit" "$cache/bin/sluice-released"
		;;
	promtool | helm | kubectl | actionlint) programs "$1" ;;
	apiserver) programs etcd kube-apiserver kube-proxy ;;
	kubernetes)
		group apiserver
		programs helm kubectl kubeadm kubelet kube-controller-manager kube-scheduler
		;;
	test)
		for each in iptables tools gcc modules released debian helm promtool apiserver; do group "$each"; done
		programs kubeadm kubectl kube-controller-manager
		;;
	*) die "no group \"$1\"; the top of this script lists them" ;;
	esac
}

[ $# -gt 0 ] || die "name at least one group; the top of this script lists them"
[ "$(uname -s)" = Linux ] || die "Sluice and its tests need Linux"
linked=false
for wanted; do group "$wanted"; done
if $linked; then echo "$cache/bin" >&3; fi
