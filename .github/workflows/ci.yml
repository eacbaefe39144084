name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    container: debian:12
    strategy:
      fail-fast: false
      matrix:
        task: [lint, test, emulate, sanitize] # What .ci/run runs in turn.
    env:
      CCACHE_DIR: ${{ github.workspace }}/.cache/ccache
    steps:
      - name: Install git, without which the checkout would be no repository
        run: apt-get update -qq && apt-get install -qq --no-install-recommends git ca-certificates
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$PWD"
      - uses: actions/cache@v4
        with:
          path: .cache/ccache
          key: ${{ matrix.task }}-${{ github.sha }}
          restore-keys: ${{ matrix.task }}-
      - run: .ci/run ${{ matrix.task }}
