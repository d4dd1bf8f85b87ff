#!/usr/bin/env bash
# Packs bin/linux-ARCH/sluice into a container image. Run it through "make image".
# SOURCE is the repository's URL, if that is not the Go module's path.
# Usage: hack/image.sh IMAGE ARCH VERSION [BASE]
set -euo pipefail
cd "$(dirname "$0")/.."
image=$1 arch=$2 version=$3 base=${4:-}
revision=$(git rev-parse HEAD 2>/dev/null) || revision=unknown

context=bin/linux-$arch
cp cluster/rootfs.sh "$context/"
"${DOCKER:-docker}" build --file cluster/Dockerfile --tag "$image" \
	--platform "linux/$arch" ${base:+--build-arg "BASE=$base"} \
	--label "org.opencontainers.image.version=$version" \
	--label "org.opencontainers.image.source=${SOURCE:-https://$(go list -m)}" \
	--label "org.opencontainers.image.revision=$revision" "$context"
