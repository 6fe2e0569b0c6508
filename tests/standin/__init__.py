"""A stand-in for CUDA's driver, so that TVM's real CUDA runtime runs our CUDA C without a GPU.

It has two GPUs, an sm_90 and an sm_86. docs/cuda.md says what it can and cannot show.
"""

import ctypes
import os
import re
from contextlib import contextmanager
from functools import cache

import pytest

from takeput.runtime import ffi

from . import driver, exports, kernels
from .driver import GPUS

__all__ = [
    "GPUS",
    "capturing",
    "driver",
    "lending",
    "plug_in",
    "plugged_in",
    "recording",
    "side_stream",
]

_NO_COMPILER = "TVM_COMPILE_FORCE_FALLBACK"  # TVM then builds as if it had no CUDA runtime


@cache
def _has_real_driver():
    try:
        return bool(ctypes.CDLL("libcuda.so.1"))
    except OSError:
        return False


@cache
def _install():
    exports.load()
    ffi.tvm_library("runtime_cuda")
    os.environ[_NO_COMPILER] = "1"


def plug_in(monkeypatch):
    """The GPUs exist until the patch is undone. The libraries stay loaded for good."""
    if _has_real_driver():
        pytest.skip("the stand-in cannot share a process with CUDA's real driver")
    _install()
    for gpu in GPUS:
        gpu.reset()
    monkeypatch.setattr(driver, "plugged_in", True)
    monkeypatch.delenv(_NO_COMPILER, raising=False)
    monkeypatch.setattr("tvm.support.nvcc.compile_cuda", _compile)
    monkeypatch.setattr("schedules._toolchain.compile_cuda", _compile_for)


@contextmanager
def plugged_in():
    with pytest.MonkeyPatch.context() as monkeypatch:
        plug_in(monkeypatch)
        yield


def _compile(code, target_format=None, arch=None, **options):
    from tvm.support import nvcc

    arch = arch or nvcc.get_target_compute_version().replace(".", "")  # as TVM chooses it
    return kernels.image(code, target_format, int(re.sub(r"\D", "", arch)))


def _compile_for(code, target, portable=False):
    return _compile(code, "ptx" if portable else "cubin", str(target.attrs["arch"]))


@contextmanager
def recording(counts_sectors=False):
    """A log of what the driver is asked to do meanwhile."""
    before, driver.log = driver.log, driver.Log(counts_sectors)
    try:
        yield driver.log
    finally:
        driver.log = before


def side_stream(gpu=0):
    """The handle of a new stream that is not ordered with the default one, like PyTorch's."""
    return driver.handle_of(driver.Stream(GPUS[gpu], blocking=False))


@contextmanager
def capturing(handle):
    """Gives a function that replays the work captured from the stream, and waits for it."""
    stream, graph = driver.stream_of(handle), []

    def replay():
        for work in graph:
            stream.submit(work)
        stream.synchronize()

    stream.begin_capture()
    try:
        yield replay
    except BaseException:
        stream.graph = None
        raise
    graph += stream.end_capture()


@contextmanager
def lending(spans):
    """Kernels on GPU 0 may use these (start, end) ranges of the host's memory meanwhile."""
    with exports.lock:
        GPUS[0].memory.lent = spans
        try:
            yield
        finally:
            GPUS[0].memory.lent = []
