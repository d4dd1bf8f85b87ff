#!/bin/sh
# Shows bin/sluice (or SLUICE_TEST_PROXY) at work on the manifests in examples/,
# in throw-away namespaces. It needs no root where user namespaces are allowed.
set -eu
cd "$(dirname "$0")/.."

hack/deps.sh iptables
CGO_ENABLED=0 exec go run ./test/demo "${SLUICE_TEST_PROXY:-bin/sluice}" examples
