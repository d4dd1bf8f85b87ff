#!/usr/bin/env bash
# Runs bin/sluice beside the programs that real clusters run. Run it through
# "make test-neighbours"; arguments go to each "go test".
#   PARTS  only these, of the functions part_* below
set -euo pipefail
cd "$(dirname "$0")/.."

KUBEBUILDER_ASSETS=$(hack/deps.sh iptables tools modules apiserver)
export KUBEBUILDER_ASSETS PATH=$KUBEBUILDER_ASSETS:$PATH:/usr/sbin:/sbin CGO_ENABLED=0
export SLUICE_TEST_PROXY=${SLUICE_TEST_PROXY:-$PWD/bin/sluice}
arguments=("$@")

# here PATTERN runs scenarios on this machine's kernel.
here() {
	go test -count=1 -timeout=25m -vet=off -tags neighbours ./test/e2e -parallel 6 -run "$1" "${arguments[@]}"
}

# guest PATTERN runs them on Linux 6.1, which has IPVS.
guest() {
	hack/guest.sh --api 6.1 -tags neighbours ./test/e2e -parallel 1 -run "$1" "${arguments[@]}"
}

part_kubernetes() {
	here '^TestNeighbourRelease'
	guest '^TestNeighbourRelease/ipvs/swap'
}

for part in ${PARTS:-kubernetes}; do
	echo "--- Neighbours: $part"
	"part_$part"
done
