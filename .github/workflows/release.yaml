# Publishes a tag: the archives and the chart as a GitHub release, and the image
# and the chart in a registry. The repository needs these settings:
#   variable IMAGE_REPOSITORY   such as registry.example/team/sluice
#   variable CHART_REPOSITORY   such as registry.example/team/charts, on the same host
#   secrets REGISTRY_USERNAME and REGISTRY_PASSWORD; for GitHub's own registry, neither
name: Release

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+", "v[0-9]+.[0-9]+.[0-9]+-*"]

permissions:
  contents: read

jobs:
  checks:
    uses: ./.github/workflows/ci.yaml

  publish:
    needs: checks
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    permissions:
      contents: write
      packages: write
    env:
      VERSION: ${{ github.ref_name }}
      SOURCE: ${{ github.server_url }}/${{ github.repository }}
      IMAGE_REPOSITORY: ${{ vars.IMAGE_REPOSITORY }}
      CHART_REPOSITORY: ${{ vars.CHART_REPOSITORY }}
    steps:
      - name: Check the settings
        run: |
          : "${IMAGE_REPOSITORY:?set this variable in the repository}" "${CHART_REPOSITORY:?set this variable in the repository}"
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-go@v6
        with:
          go-version: "1.26"
          check-latest: true
          cache: false
      - name: Build
        run: |
          hack/deps.sh helm >>"$GITHUB_PATH"
          CHART_IMAGE=$IMAGE_REPOSITORY make dist
          for arch in amd64 arm64; do
            make image ARCH="$arch" IMAGE="$IMAGE_REPOSITORY:$VERSION-$arch"
          done
      - name: Log in to the registry
        env:
          USERNAME: ${{ secrets.REGISTRY_USERNAME || github.actor }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD || github.token }}
        run: |
          docker login --username "$USERNAME" --password-stdin "${IMAGE_REPOSITORY%%/*}" <<<"$PASSWORD"
          helm registry login --username "$USERNAME" --password-stdin "${IMAGE_REPOSITORY%%/*}" <<<"$PASSWORD"
      - name: Publish the image and the chart
        run: |
          image=$IMAGE_REPOSITORY:$VERSION
          docker push "$image-amd64"
          docker push "$image-arm64"
          docker buildx imagetools create --tag "$image" "$image-amd64" "$image-arm64"
          helm push "dist/sluice-${VERSION#v}.tgz" "oci://$CHART_REPOSITORY"
      - name: Publish the archives
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$VERSION" --verify-tag --generate-notes --prerelease=${{ contains(github.ref_name, '-') }} dist/*
