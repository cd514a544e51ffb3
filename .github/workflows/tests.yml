# The quick part of .ci/run, and the CPU's tests of numbers on each platform.
# This workflow has never been run.
name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      PIP_ARGS: -C cmake.define.JAX_DEEPNORM_WERROR=ON
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - run: make lint docs test

  platforms:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install . pytest hypothesis filelock
      - run: python -m jax_deepnorm
      - run: python -m pytest --implementation=cpu tests/numerics tests/backends/test_sweeps.py
