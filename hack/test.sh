#!/usr/bin/env bash
# All tests but the kind cluster's. They run in namespaces of their own, as root
# or in a user namespace. Arguments go to each "go test", such as -run or -v.
#   SLUICE_TEST_PROXY     the binary to test, in place of a fresh build
#   SLUICE_TEST_UPSTREAM  the proxy for the "upstream" scenarios, in place of kube-proxy
#   KUBEBUILDER_ASSETS    a folder with etcd and the Kubernetes binaries
set -euo pipefail
cd "$(dirname "$0")/.."

KUBEBUILDER_ASSETS=$(hack/deps.sh test)
export KUBEBUILDER_ASSETS PATH=$KUBEBUILDER_ASSETS:$PATH:/usr/sbin:/sbin CGO_ENABLED=0

if [ -z "${SLUICE_TEST_PROXY:-}" ]; then
	build=$(mktemp -d)
	trap 'rm -rf "$build"' EXIT
	go build -o "$build/sluice" ./cmd/sluice
	export SLUICE_TEST_PROXY=$build/sluice
fi

# Go's test cache cannot know that the proxy or the kernel changed. "make lint" vets.
go_test=(go test -count=1 -timeout=45m -vet=off)

echo "--- Unit tests, with the race detector"
mapfile -t unit < <(go list ./... | grep -Ev '/test/(e2e|chaos|scale)(/|$)')
CGO_ENABLED=1 "${go_test[@]}" -race "${unit[@]}" "$@"

echo "--- End-to-end scenarios: Sluice on both backends, and upstream's kube-proxy"
"${go_test[@]}" ./test/e2e "$@"

echo "--- A short chaos run, always of the same faults"
"${go_test[@]}" ./test/chaos "$@" -args -seed=1

echo "--- The scale harness"
"${go_test[@]}" ./test/scale/... "$@"
