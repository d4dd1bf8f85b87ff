#!/usr/bin/env bash
# Runs go vet and golangci-lint on all code, tests included, and actionlint on
# the workflows. Findings differ between golangci-lint's versions, so it fetches
# this one unless it is on PATH.
set -euo pipefail
cd "$(dirname "$0")/.."
version=2.12.2
# As in "make build", whose compiled packages this reuses.
export CGO_ENABLED=0
# A cached finding keeps the path where it was made. In a cache that checkouts
# share, it comes back with another's path, which no exclusion or nolint matches.
export GOLANGCI_LINT_CACHE=$PWD/bin/lint-cache

if ! golangci-lint version --short 2>/dev/null | grep -qx "$version"; then
	prefix=${XDG_CACHE_HOME:-$HOME/.cache}/sluice/golangci-lint-$version
	if [ ! -x "$prefix/bin/golangci-lint" ]; then
		if command -v micromamba >/dev/null; then
			micromamba create --quiet --yes --prefix "$prefix" --channel conda-forge "golangci-lint=$version"
		else
			GOBIN=$prefix/bin go install "github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$version"
		fi
	fi
	PATH=$prefix/bin:$PATH
fi

go vet -tags kind,chaos,kernels,neighbours ./...
golangci-lint run --allow-serial-runners ./...
"$(hack/deps.sh actionlint)/actionlint"
