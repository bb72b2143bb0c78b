name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface
          key: siglip-siglip2-and-dinov2
      - run: .ci/run
        env:
          # A torch without CUDA, so that two environments fit on the runner's disk.
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

  other-systems:
    strategy:
      fail-fast: false
      matrix:
        include:
          - os: macos-latest
            tests: -m "not real"
          # The other tests use links, signals, permissions or file names that Windows lacks.
          - os: windows-latest
            tests: >-
              -m "not real" tests/test_device.py tests/test_bank.py tests/backbone/test_towers.py
              tests/backbone/test_hardware.py tests/cli/test_faults.py tests/data/test_images.py
              tests/model/test_learning.py tests/model/test_warnings.py tests/serve/test_app.py
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - run: python -m pip install --editable ".[dev]"
      - run: python -m pytest ${{ matrix.tests }}
