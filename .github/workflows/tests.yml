# The part of .ci/run that needs only Python and a C++ compiler. This workflow has never been run.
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
