# The checks on real machines. docs/platforms.md says which of them have been run.
name: test

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  UV_TORCH_BACKEND: cpu
  HF_HOME: ${{ github.workspace }}/build/hub

defaults:
  run:
    shell: bash

jobs:
  whole:
    name: Linux, every test
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: astral-sh/setup-uv@v7
        with:
          python-version: "3.11"
          activate-environment: true
      - uses: actions/cache@v4
        with:
          path: build/hub
          key: hub-whole
      # PyPI's PyTorch brings Triton, in which the CUDA kernels are checked without a GPU.
      - run: env -u UV_TORCH_BACKEND uv pip install -c constraints.txt -e '.[dev]'
      - run: ruff check . && ruff format --check . && lint-imports && mypy
      - run: python -m pytest -n 2 --dist worksteal

  platforms:
    name: ${{ matrix.os }}, Python ${{ matrix.python }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
        python: ["3.11", "3.14"]
        pins: [-c constraints.txt]
        include:
          - { os: ubuntu-latest, python: "3.15", pins: "" } # the newest release of everything
    steps:
      - uses: actions/checkout@v5
      - uses: astral-sh/setup-uv@v7
        with:
          python-version: ${{ matrix.python }}
          activate-environment: true
      - uses: actions/cache@v4
        with:
          path: build/hub
          key: hub-${{ runner.os }}
      - run: uv pip install ${{ matrix.pins }} -e '.[dev]'
      - if: runner.os == 'Windows'
        run: uv pip install triton-windows
      - run: ailia-py doctor
      - run: python -m pytest --quick
      - run: python -m pytest --slow tests/platforms
      - name: The C library, built by Microsoft's compiler
        if: runner.os == 'Windows'
        shell: cmd
        run: |
          set "VSWHERE=%ProgramFiles(x86)%\Microsoft Visual Studio\Installer\vswhere.exe"
          for /f "usebackq delims=" %%i in (`"%VSWHERE%" -latest -property installationPath`) do call "%%i\VC\Auxiliary\Build\vcvars64.bat"
          set CC=cl
          python -m pytest --slow tests/platforms/test_c_programs.py
