#!/usr/bin/env bash
# Builds the Go programs that the neighbour tests run, unless the user's cache has them.
#
# Usage: hack/neighbours-build.sh [coredns|flannel|speaker|kube-network-policies]...
#
# With no argument it builds all. Their folder is all that goes to standard output.
#
# Compiling is most of the cost. So they take Sluice's release of every module that
# both use, which the build cache then has, and the rest is not optimised.
set -euo pipefail
cd "$(dirname "$0")/.."
exec 3>&1 >&2
export CGO_ENABLED=0

declare -A modules=(
	[coredns]=github.com/coredns/coredns@v1.15.0
	[flannel]=github.com/flannel-io/flannel@v0.27.4
	[speaker]=go.universe.tf/metallb@v0.16.2
	[kube-network-policies]=sigs.k8s.io/kube-network-policies@v0.8.0
)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/sluice/neighbours
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# start_module MODULE@VERSION makes $work/module, which needs that one.
start_module() {
	local pins
	rm -rf "$work/module"
	mkdir "$work/module"
	cp go.mod go.sum "$work/module"
	go list -deps -test ./cmd/sluice ./test/e2e | sort -u >"$work/ours"
	mapfile -t pins < <(awk '/^\t/ { print "-replace=" $1 "=" $1 "@" $2 }' go.mod)
	go mod edit -module=neighbour -require="$1" "${pins[@]}" "$work/module/go.mod"
}

# compile PACKAGE OUTPUT
compile() {
	local flags
	go list -C "$work/module" -mod=mod -deps "$1" | sort >"$work/theirs"
	mapfile -t flags < <(comm -13 "$work/ours" "$work/theirs" | sed 's/.*/-gcflags=&=-N -l -dwarf=false/')
	go build -C "$work/module" -mod=mod -buildvcs=false -ldflags='-s -w' "${flags[@]}" -o "$2" "$1"
}

# source_of MODULE@VERSION prints its folder in the module cache.
source_of() {
	go mod download -C "$work/module" "$1"
	go list -C "$work/module" -mod=mod -m -f '{{.Dir}}' "$1"
}

# build NAME MODULE@VERSION FOLDER
build() {
	local package=${2%@*} plugin
	start_module "$2"
	case $1 in
	coredns) # with only the plugins of a cluster's DNS and of a node's cache
		{
			echo "package main; import \"$package/coremain\""
			for plugin in bind cache errors forward hosts kubernetes; do
				echo "import _ \"$package/plugin/$plugin\""
			done
			echo 'func main() { coremain.Run() }'
		} >"$work/module/main.go"
		package=neighbour
		;;
	flannel) # without its backend udp, for whose C code everything would be compiled again
		cp -r --no-preserve=mode "$(source_of "$2")" "$work/module/flannel"
		rm "$work/module/flannel/pkg/backend/udp/"*
		echo 'package udp' >"$work/module/flannel/pkg/backend/udp/udp.go"
		go mod edit -replace="$package=./flannel" "$work/module/go.mod"
		;;
	speaker) # which needs a newer OpenTelemetry, and a package packet that fits our package socket
		go mod edit -dropreplace=go.opentelemetry.io/otel{,/trace} -require=github.com/mdlayher/packet@v1.1.2 \
			"$work/module/go.mod"
		cp -r --no-preserve=mode "$(source_of "$2")/config/crd/bases/." "$3/metallb-crds"
		package+=/speaker
		;;
	kube-network-policies) package+=/cmd ;;
	esac
	compile "$package" "$3/$1"
}

[ $# -gt 0 ] || set -- coredns flannel speaker kube-network-policies
mkdir -p "$cache/bin"
for name; do
	module=${modules[$name]:?is no program of this script; its top lists them}
	folder=$cache/$name-${module#*@}
	if [ ! -x "$folder/$name" ]; then
		echo "Building $name from $module"
		mkdir -p "$folder"
		build "$name" "$module" "$folder"
	fi
	ln -sfn "$folder"/* "$cache/bin"
done
echo "$cache/bin" >&3
