"""Compiles CUDA C for the right GPU, with the arithmetic of IEEE 754."""

import os
import re
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import tvm.support.nvcc  # noqa: F401  (registers the callback that we replace)
import tvm_ffi
from tvm.target import Target

from . import _nvrtc

_CALLBACK = "tvm_callback_cuda_compile"
# Division, roots and subnormals are exact by default. FMA would round differently from a CPU.
_ARITHMETIC = "--fmad=false"
_OLDEST_PTX = b".version 9.0"  # every driver for CUDA 13 reads it, and we use nothing newer
_replacing = threading.RLock()


@contextmanager
def compiling_for(target: Target, *, portable: bool = False) -> Iterator[None]:
    """Within this context, TVM uses `compile_cuda` for CUDA C that this thread builds or loads."""
    if target.kind.name != "cuda":
        yield
        return
    with _replacing:
        theirs, thread = tvm_ffi.get_global_func(_CALLBACK), threading.get_ident()

        def callback(source: str) -> bytes:
            is_ours = threading.get_ident() == thread
            return compile_cuda(source, target, portable=portable) if is_ours else theirs(source)

        tvm_ffi.register_global_func(_CALLBACK, callback, override=True)
        try:
            yield
        finally:
            tvm_ffi.register_global_func(_CALLBACK, theirs, override=True)


def compile_cuda(source: str, target: Target, *, portable: bool = False) -> bytes:
    """Returns a cubin for the target, or if `portable`, PTX that also runs on later GPUs."""
    architecture = str(target.attrs["arch"])
    architecture = architecture.replace("sm_", "compute_") if portable else architecture
    compile = _by_nvcc if os.environ.get("TVM_CUDA_COMPILE_MODE") == "nvcc" else _nvrtc.compile
    options = [f"--gpu-architecture={architecture}", _ARITHMETIC]
    code = compile(source, options, "PTX" if portable else "CUBIN")
    return re.sub(rb"^\.version 9\.\d+", _OLDEST_PTX, code, flags=re.M) if portable else code


def _by_nvcc(source: str, options: list[str], product: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernels.cu").write_text(source)
        command = ["nvcc", f"--{product.lower()}", *options, "kernels.cu", "-o", "compiled"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"nvcc failed: {done.stderr}")
        return Path(folder, "compiled").read_bytes()
