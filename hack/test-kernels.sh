#!/usr/bin/env bash
# Packet scenarios on Debian's kernels under qemu, against bin/sluice. Run it
# through "make test-kernels"; arguments go to each "go test".
#   KERNELS  only the scenarios of test/kernels, on these versions (of 5.10 6.1 6.12)
set -euo pipefail
cd "$(dirname "$0")/.."
export SLUICE_TEST_PROXY=${SLUICE_TEST_PROXY:-$PWD/bin/sluice} CGO_ENABLED=0

for linux in ${KERNELS:-5.10 6.1 6.12}; do
	echo "--- Packets on Linux $linux"
	hack/guest.sh "$linux" -tags kernels ./test/kernels -v "$@"
done
[ -z "${KERNELS:-}" ] || exit 0

echo "--- Scenarios that need IPVS, on Linux 6.1"
hack/guest.sh --api 6.1 -tags kernels ./test/e2e -v -run '^TestGuest' -skip '^TestGuestDifferential' "$@"

echo "--- Varied nodes, against kube-proxy's ipvs mode"
hack/guest.sh --api 6.1 -tags kernels ./test/e2e -v -run '^TestGuestDifferential' "$@"

echo "--- The arm64 build"
hack/deps.sh arm64
go test -count=1 -vet=off -tags kernels ./test/kernels/arm64 "$@"
