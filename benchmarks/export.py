"""Exports the rows' kernels, with TVM's runtime and a script that checks and times them.

The folder runs on a machine that has NumPy, PyTorch and apache-tvm-ffi, but no TVM compiler.
"""

import argparse
import hashlib
import shutil
from dataclasses import replace
from pathlib import Path

import tvm
from tvm.support import nvcc

import schedules
from takeput import _kernels

from . import calls
from .workloads import ROWS, Workload

_SCRIPTS = ("check_kernels.py", "calls.py", "timing.py", "workloads.py")


def kind_of(row: Workload) -> _kernels.Kind:
    """What the public call compiles for a row, found by making a tiny one."""
    before = set(_kernels.compiled_kinds())
    calls.ours(row.kind, *row.scaled(1e-3, 1e-3).arrays())()
    (kind,) = set(_kernels.compiled_kinds()) - before
    return kind


def export(folder: Path, target: tvm.target.Target) -> None:
    package = folder / "benchmarks"
    package.mkdir(parents=True)
    for name, row in {row.kernel: row for row in ROWS.values()}.items():
        kind = kind_of(row)
        kinds = {name: kind}
        if row.kind in ("put_add", "index_add"):
            kinds[f"{name}_deterministic"] = replace(kind, deterministic=True)
        for label, each in kinds.items():
            module = _kernels.build(each, target)
            module.export_library(str(folder / f"{label}.so"))
            for source in (x.inspect_source("cuda") for x in module.imports):
                with target:
                    ptx = nvcc.compile_cuda(source, target_format="fatbin", compiler="nvcc")
                (folder / f"{hashlib.sha256(source.encode()).hexdigest()}.fatbin").write_bytes(ptx)
    for script in _SCRIPTS:
        shutil.copy(Path(__file__).with_name(script), package)
    for library in ("libtvm_runtime.so", "libtvm_runtime_cuda.so")[
        : 1 + (target.kind.name == "cuda")
    ]:
        shutil.copy(Path(tvm.__file__).parent / "lib" / library, folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.export", description=__doc__)
    parser.add_argument("folder", type=Path, help="must not exist yet")
    parser.add_argument("--target", default='{"kind": "cuda", "arch": "sm_90"}', help="or llvm")
    args = parser.parse_args()
    if args.folder.exists():
        parser.error(f"{args.folder} already exists")
    export(args.folder, schedules.resolve_target(args.target))
    print(f"On the other machine: cd {args.folder} && python -m benchmarks.check_kernels")
