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
    strategy:
      matrix:
        target: [test, test-slow, test-newest, install-check]
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      # The last one listed is the default `python3`.
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.13
            3.11
      - run: make ${{ matrix.target }}
