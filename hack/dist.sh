#!/usr/bin/env bash
# Builds a release in a new folder, reproducibly: an archive and an SBOM for each
# binary, the chart, and SHA256SUMS. Run it through "make dist".
#   ARCHES, PLUGIN_SYSTEMS  narrow the platforms
#   CHART_IMAGE             the image repository that the chart defaults to
# Usage: hack/dist.sh DIR VERSION DATE GO-BUILD-FLAG...
set -euo pipefail
mkdir "$1"
out=$(realpath "$1") version=$2 date=$3 build_flags=("${@:4}")
cd "$(dirname "$0")/.."

stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
export CGO_ENABLED=0
go build -o "$stage/bom" ./hack/bom

# pack FOLDER FILE
pack() {
	tar -C "$stage" --sort=name --owner=0 --group=0 --numeric-owner --mode=u+rw,go=rX --mtime="$date" -c "$1" |
		gzip -n >"$out/$2"
}

# archive PROGRAM SYSTEM ARCH [PATH...]
archive() {
	local program=$1 system=$2 arch=$3 name=$1-$version-$2-$3
	local dir=$stage/$name
	shift 3
	mkdir "$dir"
	GOOS=$system GOARCH=$arch go build "${build_flags[@]}" -o "$dir/$program" "./cmd/$program"
	"$stage/bom" -version "$version" -date "$date" -sbom "$dir/sbom.cdx.json" -notices "$dir/THIRD_PARTY_NOTICES" "$dir/$program"
	cp "$dir/sbom.cdx.json" "$out/$name.cdx.json"
	sed "s|@VERSION@|$version|g; s|@PLATFORM@|$system/$arch|g" "hack/readme/$program.md" >"$dir/README.md"
	find . -maxdepth 1 \( -name SECURITY.md -o -name 'LICENSE*' \) -exec cp {} "$dir" \;
	if [ $# -gt 0 ]; then cp -RL "$@" "$dir"; fi
	find "$dir" \( -name '*_test.go' -o -name '*_test.yaml' \) -delete
	pack "$name" "$name.tar.gz"
}

cp -RL cluster "$stage/"
sed -i "s|^version: .*|version: ${version#v}|; s|^appVersion: .*|appVersion: $version|; /make dist/d" "$stage/cluster/chart/Chart.yaml"
sed -i "s|^  repository: .*|  repository: ${CHART_IMAGE:-sluice}|" "$stage/cluster/chart/values.yaml"
cp -R "$stage/cluster/chart" "$stage/sluice"
pack sluice "sluice-${version#v}.tgz"

for arch in ${ARCHES:-amd64 arm64}; do
	archive sluice linux "$arch" "$stage/cluster" docs examples CHANGELOG.md
	for system in ${PLUGIN_SYSTEMS:-linux darwin}; do
		archive kubectl-sluice "$system" "$arch"
	done
done

cd "$out"
sums=$(sha256sum -- *)
tee SHA256SUMS <<<"$sums"
