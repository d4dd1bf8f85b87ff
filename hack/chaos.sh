#!/bin/sh
# The long chaos run, against bin/sluice. Arguments go to the test.
#   SEED      repeats an earlier run; by default one is picked and printed
#   DURATION  how long to inject faults (5m)
#   SERVICES  how many short-lived Services to look for leaks with (20000)
set -eu
cd "$(dirname "$0")/.."

hack/deps.sh iptables tools modules
KUBEBUILDER_ASSETS=$(hack/deps.sh apiserver)
SLUICE_TEST_PROXY=${SLUICE_TEST_PROXY:-$PWD/bin/sluice}
export KUBEBUILDER_ASSETS SLUICE_TEST_PROXY

# Every wait in the test has a bound of its own.
CGO_ENABLED=0 exec go test ./test/chaos -v -count=1 -timeout=0 \
	-args -seed="${SEED:-0}" -duration="${DURATION:-5m}" -services="${SERVICES:-20000}" "$@"
