name: Nix build

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  evaluate:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
      - uses: DeterminateSystems/nix-installer-action@ef8a148080ab6020fd15196c2084a2eea5ff2d25
      - name: Evaluate every target
        run: python3 -m tools.flake
      - name: Compare with the record that the tests trust
        run: git diff --exit-code

  build:
    strategy:
      fail-fast: false
      matrix:
        compute: [cpu, cu130, cu132]
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - name: Make room for torch and CUDA
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/hostedtoolcache/CodeQL
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
      - uses: DeterminateSystems/nix-installer-action@ef8a148080ab6020fd15196c2084a2eea5ff2d25
      - uses: cachix/cachix-action@1eb2ef646ac0255473d23a5907ad7b04ce94065c # v17
        with:
          name: huggingface
      - name: Build
        run: >-
          nix build --print-build-logs --no-update-lock-file
          .#redistributable.torch-stable-abi211-${{ matrix.compute }}-x86_64-linux
      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: ${{ matrix.compute }}
          path: result/
