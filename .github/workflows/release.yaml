# A tag vVERSION publishes ghcr.io/OWNER/nodemark:VERSION and the chart oci://ghcr.io/OWNER/charts/nodemark.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  version:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
        with: {persist-credentials: false}
      - name: The tag is the crate's version
        run: grep -Fx "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml

  checks:
    needs: version
    uses: ./.github/workflows/ci.yaml

  image:
    needs: checks
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: ubuntu-24.04}
          - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    permissions: {contents: read, packages: write}
    steps:
      - uses: actions/checkout@v5
        with: {persist-credentials: false}
      - env:
          ARCH: ${{ matrix.arch }}
          TOKEN: ${{ github.token }}
        run: |
          image=ghcr.io/${GITHUB_REPOSITORY_OWNER,,}/nodemark:${GITHUB_REF_NAME#v}-$ARCH
          docker build --build-arg "NODEMARK_COMMIT=${GITHUB_SHA::12}" --tag "$image" .
          docker run --rm "$image" --version
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          docker push "$image"

  publish:
    needs: image
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions: {contents: read, packages: write}
    steps:
      - uses: actions/checkout@v5
        with: {persist-credentials: false}
      - env:
          TOKEN: ${{ github.token }}
        run: |
          registry=ghcr.io/${GITHUB_REPOSITORY_OWNER,,} version=${GITHUB_REF_NAME#v}
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          docker buildx imagetools create --tag "$registry/nodemark:$version" "$registry/nodemark:$version"-{amd64,arm64}

          sed -i "/# No image is published/d; s|repository: nodemark$|repository: $registry/nodemark|" \
            deploy/helm/nodemark/values.yaml
          runbook=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/blob/$GITHUB_REF_NAME/docs/alerts.md
          sed -i "s|runbookUrl: \"\"$|runbookUrl: \"$runbook#:~:text={alert}\"|" deploy/helm/nodemark/values.yaml
          helm package deploy/helm/nodemark
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          helm push "nodemark-$version.tgz" "oci://$registry/charts"
