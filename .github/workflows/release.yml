# Builds the four static binaries with cross. A tag such as v1.2.3 also drafts a release that holds them.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        target: [x86_64, aarch64, armv7, armv6]
    env:
      CORACLE_BUILDER: cross
      NAME: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Install Rust, cross and QEMU
        run: |
          version=$(sed -n 's/^rust-version = "\(.*\)"$/\1/p' Cargo.toml)
          rustup toolchain install "$version" --profile minimal
          rustup default "$version"
          cargo install cross --version 0.2.5 --locked
          sudo apt-get update
          sudo apt-get install --yes --no-install-recommends qemu-user
      - name: Build
        run: cross/build "$NAME"
      - name: Check that it is static and small, and runs on the oldest processor
        run: |
          cross/verify "$NAME"
          read -ra emulator < <(sed -n 's/^qemu_user=//p' "targets/$NAME/target.conf")
          "${emulator[@]}" "dist/coracle-$NAME" check examples/hello
      - uses: actions/upload-artifact@v4
        with:
          name: coracle-${{ matrix.target }}
          path: dist/coracle-${{ matrix.target }}
          if-no-files-found: error

  publish:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - name: Draft the release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum coracle-* >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes coracle-* SHA256SUMS
