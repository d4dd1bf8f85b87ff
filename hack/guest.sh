#!/usr/bin/env bash
# Runs a package's tests on one of Debian's kernels under qemu; see test/kernels/boot.
#
# Usage: hack/guest.sh [--api] 5.10|6.1|6.12 GO-TEST-ARGUMENT...
#   --api              the tests need lab.StartControlPlane or upstream's kube-proxy
#   SLUICE_TEST_PROXY  a static binary to test, in place of a fresh build
#   SLUICE_TEST_FILES  files and folders that the guest gets at the same paths, with colons between
set -euo pipefail
cd "$(dirname "$0")/.."

api=false
if [ "${1:-}" = --api ]; then
	api=true
	shift
	KUBEBUILDER_ASSETS=$(hack/deps.sh apiserver)
	export KUBEBUILDER_ASSETS
fi
linux=${1:?name a kernel; the top of this script lists them}
shift
hack/deps.sh modules "linux-$linux"

export CGO_ENABLED=0
build=$(mktemp -d)
trap 'rm -rf "$build"' EXIT
go build -o "$build/boot" ./test/kernels/boot
if [ -z "${SLUICE_TEST_PROXY:-}" ]; then
	export SLUICE_TEST_PROXY=$build/sluice
	go build -ldflags='-s -w' -o "$SLUICE_TEST_PROXY" ./cmd/sluice
fi
go test -count=1 -timeout=25m -vet=off -exec "$build/boot -linux=$linux -api=$api" "$@"
