#!/usr/bin/env bash
# Runs the core on an emulated aarch64. Needs Debian's qemu-user-static and gcc-aarch64-linux-gnu,
# and micromamba, which fetches a Python for that machine.
set -euo pipefail
cd "$(dirname "$0")/../.."
root=$PWD/.venv-aarch64 version=3.12

if [ ! -e "$root/ready" ]; then
  CONDA_OVERRIDE_GLIBC=2.36 micromamba create -q -y -p "$root" -c conda-forge \
    --platform linux-aarch64 "python=$version"
  wheels=(--only-binary=:all: --python-version "$version")
  for glibc in 17 24 26 27 28; do wheels+=(--platform "manylinux_2_${glibc}_aarch64"); done
  "${PYTHON:-python3}" -m pip install -q --target "$root/site" "${wheels[@]}" . pytest
  touch "$root/ready"
fi

export CC=aarch64-linux-gnu-gcc QEMU_LD_PREFIX=/usr/aarch64-linux-gnu PYTHONPATH=$PWD:$root/site
qemu-aarch64-static -cpu neoverse-n1 "$root/bin/python$version" -m pytest -q --noconftest \
  tests/platforms/on_aarch64.py
