#!/usr/bin/env bash
# Packs bin/linux-ARCH/sluice into a container image. Run it through "make image".
# Usage: hack/image.sh IMAGE ARCH VERSION [BASE]
set -euo pipefail
cd "$(dirname "$0")/.."
image=$1 arch=$2 version=$3 base=${4:-}

context=bin/linux-$arch
cp cluster/rootfs.sh "$context/"
"${DOCKER:-docker}" build --file cluster/Dockerfile --tag "$image" \
	--platform "linux/$arch" ${base:+--build-arg "BASE=$base"} \
	--label "org.opencontainers.image.version=$version" "$context"
