"""Checks exported kernels against NumPy, and times them beside PyTorch and a plain copy.

Run it in the folder that `benchmarks.export` wrote. It fails if any result is wrong.
"""

import argparse
import ctypes
import hashlib
import os
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import tvm_ffi

from . import calls
from .timing import medians, show
from .workloads import ROWS, WRITES, Workload, expected

FOLDER = Path(__file__).parent.parent
DEVICE = "cuda" if (FOLDER / "libtvm_runtime_cuda.so").exists() else "cpu"
# How many more indices, and how much longer a table, it takes to fill an H100.
_FILL = {
    "R1": (64, 4),
    "R2": (16, 4),
    "R7": (1, 4096),
    "R8": (16, 1),
    "R9": (16, 1),
    "R10": (32, 4),
}
_USUAL_FILL = (8, 4)
_LAUNCHES = 10  # between waits, so that a wait's own cost is spread thin


def load_runtime() -> None:
    os.environ.setdefault("TVM_NUM_THREADS", str(torch.get_num_threads()))
    os.environ.setdefault("TVM_BIND_THREADS", "0")
    for library in sorted(FOLDER.glob("libtvm_runtime*.so")):
        ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)

    @tvm_ffi.register_global_func("tvm_callback_cuda_compile", override=True)
    def precompiled(source: str, *ignored: object) -> bytes:
        return (FOLDER / f"{hashlib.sha256(source.encode()).hexdigest()}.fatbin").read_bytes()


def check(row: Workload, rounds: int) -> str:
    arrays = row.arrays()
    answer = torch.from_numpy(expected(row, *arrays))
    table, indices, *values = (torch.from_numpy(array).to(DEVICE, copy=True) for array in arrays)

    def launcher(name: str) -> Callable[[], torch.Tensor]:
        kernel = tvm_ffi.load_module(str(FOLDER / f"{name}.so"))["main"]

        def launch() -> torch.Tensor:
            out = [] if row.kind in WRITES else [table.new_empty(answer.shape)]
            kernel(table, indices, *values, *out)
            return out[0] if out else table

        return launch

    ours = launcher(row.kernel)
    _check_refusal(row, ours, table, indices)
    any_order = row.kind in ("bag", "put_add", "index_add")
    torch.testing.assert_close(ours().cpu(), answer, rtol=1e-3 * any_order, atol=0)
    if (FOLDER / f"{row.kernel}_deterministic.so").exists():
        table.copy_(torch.from_numpy(arrays[0]))
        torch.testing.assert_close(
            launcher(f"{row.kernel}_deterministic")().cpu(), answer, rtol=0, atol=0
        )

    source = torch.ones(row.bytes_moved // 8, dtype=torch.int32, device=DEVICE)
    target = torch.empty_like(source)
    contenders = [
        ours,
        lambda: target.copy_(source),
        *calls.pytorch(row.kind, table, indices, *values),
    ]
    times = medians(dict(enumerate(map(_waited, contenders))), rounds)
    mine, copy, *theirs = (seconds / _LAUNCHES for seconds in times.values())
    rate = f"{row.bytes_moved / mine / 1e9:.0f} GB/s, {copy / mine:.0%} of a copy's"
    return (
        f"{row.name:<4}right  {show(mine):>10}  {rate}; PyTorch / takeput {min(theirs) / mine:.2f}"
    )


def _check_refusal(
    row: Workload, launch: Callable[[], object], table: torch.Tensor, indices: torch.Tensor
) -> None:
    last, before = indices.view(-1)[-1:], table.clone()
    kept = last.clone()
    last.fill_(row.axis_length)
    with np.testing.assert_raises_regex(IndexError, f"index {row.axis_length} is out of range"):
        launch()
    torch.testing.assert_close(table, before, rtol=0, atol=0)
    last.copy_(kept)


def _waited(call: calls.Call) -> calls.Call:
    def repeated() -> None:
        for _ in range(_LAUNCHES):
            call()
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    return repeated


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.check_kernels", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(ROWS), default=list(ROWS))
    parser.add_argument("--scale", type=float, default=1, help="1 fills an H100")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if DEVICE == "cuda" and not torch.cuda.is_available():
        parser.error("these kernels are for cuda, but PyTorch finds no GPU")
    warnings.filterwarnings("ignore", "index_reduce.* is in beta")
    load_runtime()
    print(torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU")
    for name in args.only:
        factors = (factor * args.scale for factor in _FILL.get(name, _USUAL_FILL))
        print(check(ROWS[name].scaled(*factors), args.rounds), flush=True)
