#!/usr/bin/env bash
# Swaps Sluice in and out of a real kind cluster under traffic (test/kind).
# Run it through "make e2e-kind"; arguments go to the test binary.
#
# With a Docker engine that can pull, it uses the stock node image. Otherwise,
# or with KIND_OFFLINE=1, it builds an engine and all images from Debian's
# packages and runs them in namespaces with no link out, which needs root on
# Debian 12 or later. Downloads are kept in ~/.cache/sluice/kind.
#   KEEP=1  leaves the cluster up, and says how to reach it
set -euo pipefail
cd "$(dirname "$0")/.."

kind_version=v0.33.0
export CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/sluice/kind
mkdir -p "$CACHE"
WORK=$(mktemp -d "$CACHE/run.XXXXXX")
export WORK
trap 'wait; rm -rf "$WORK"' EXIT

echo "--- Building the tools"
kubernetes=$(hack/deps.sh kubernetes)
export PATH=$PWD/bin:$CACHE/kind-$kind_version:$kubernetes:$PATH:/usr/sbin:/sbin
KUBERNETES_VERSION=$(kubeadm version -o short)
export KUBERNETES_VERSION

build_tools() {
	[ -x "$CACHE/kind-$kind_version/kind" ] ||
		CGO_ENABLED=0 GOBIN=$CACHE/kind-$kind_version go install "sigs.k8s.io/kind@$kind_version"
	CGO_ENABLED=0 go build -o "$WORK/traffic/traffic" ./test/kind/traffic
	CGO_ENABLED=0 go test -c -vet=off -tags kind -o "$WORK/kind.test" ./test/kind
}
build_tools & # while the images or packages are fetched
building=$!

stock=kindest/node:$KUBERNETES_VERSION
if [ -z "${KIND_OFFLINE:-}" ] && docker info >/dev/null 2>&1 && docker pull "$stock"; then
	wait "$building"
	NODE_IMAGE=$stock hack/kind-cluster.sh "$@"
else
	export KIND_OFFLINE=1 NODE_IMAGE=sluice-node:offline BASE=sluice-base:offline
	DOWNLOADS=$(hack/kind-download.sh)
	wait "$building"
	echo "--- Starting Docker (after ${SECONDS}s)"
	DOWNLOADS=$DOWNLOADS hack/kind-engine.sh hack/kind-cluster.sh "$@"
fi
