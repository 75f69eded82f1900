# On a tag such as v0.1.0, publishes the image to the repository variable IMAGE, with the secrets
# REGISTRY_USER and REGISTRY_PASSWORD, and the binaries as a release.
name: release
on:
  push:
    tags: ["v*"]
permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        include:
          - {architecture: amd64, runner: ubuntu-24.04}
          - {architecture: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    # The Dockerfile's, so that the image gets the same libraries.
    container: rust:1.95-bookworm
    env:
      ARCHITECTURE: ${{ matrix.architecture }}
    steps:
      - uses: actions/checkout@v4
      - run: apt-get update -qq && apt-get install -y -qq umoci
      - run: make image
      - name: Check that the tag is the version
        run: test "$(target/guided/fleet-metrics version)" = "fleet-metrics ${GITHUB_REF_NAME#v}"
      - name: Pack
        run: |
          mkdir out
          strip -o fleet-metrics target/guided/fleet-metrics
          tar -czf "out/fleet-metrics-linux-$ARCHITECTURE.tar.gz" fleet-metrics LICENSE
          cp target/fleet-metrics-image.tar "out/fleet-metrics-image-$ARCHITECTURE.tar"
      - uses: actions/upload-artifact@v4
        with: {name: "${{ matrix.architecture }}", path: out}

  publish:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    env:
      IMAGE: ${{ vars.IMAGE }}
    steps:
      - uses: actions/download-artifact@v4
        with: {merge-multiple: true}
      - name: Push both images under one tag
        env:
          REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          printf %s "$REGISTRY_PASSWORD" | buildah login --username "$REGISTRY_USER" --password-stdin "${IMAGE%%/*}"
          buildah manifest create release
          for archive in fleet-metrics-image-*.tar; do
            buildah manifest add release "oci-archive:$archive"
          done
          buildah manifest push --all release "docker://$IMAGE:${GITHUB_REF_NAME#v}"
      - name: Release the files with their checksums
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          sha256sum fleet-metrics-* > SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --verify-tag --generate-notes fleet-metrics-* SHA256SUMS
