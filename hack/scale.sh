#!/bin/sh
# Runs the scale harness with the given options; see docs/benchmarking.md.
set -eu
cd "$(dirname "$0")/.."

hack/deps.sh iptables tools >&2
KUBEBUILDER_ASSETS=$(hack/deps.sh apiserver)
export KUBEBUILDER_ASSETS

CGO_ENABLED=0 go build -o bin/scale ./test/scale
exec bin/scale "$@"
