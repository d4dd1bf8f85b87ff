#!/usr/bin/env bash
# Builds a reproducible archive per architecture, and SHA256SUMS, in dist/.
# Run it through "make dist"; ARCHES narrows the architectures.
# Usage: hack/dist.sh VERSION DATE LDFLAGS
set -euo pipefail
cd "$(dirname "$0")/.."
version=$1 date=$2 ldflags=$3

stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
rm -rf dist
mkdir dist

for arch in ${ARCHES:-amd64 arm64}; do
	name=sluice-$version-linux-$arch
	mkdir "$stage/$name"
	CGO_ENABLED=0 GOOS=linux GOARCH=$arch \
		go build -trimpath -ldflags "$ldflags" -o "$stage/$name/sluice" ./cmd/sluice
	find . -maxdepth 1 \( -name README.md -o -name 'LICENSE*' -o -name cluster -o -name docs -o -name examples \) \
		-exec cp -R {} "$stage/$name" \;
	tar -C "$stage" --sort=name --owner=0 --group=0 --numeric-owner --mode=u+rw,go=rX --mtime="$date" -c "$name" |
		gzip -n >"dist/$name.tar.gz"
done

cd dist
sha256sum -- *.tar.gz | tee SHA256SUMS
