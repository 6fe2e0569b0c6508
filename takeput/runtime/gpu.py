"""What a launch on a GPU needs: the architecture, and the caller's stream and allocator."""

import ctypes
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from types import ModuleType
from typing import Any

from schedules.machine import cuda_runtime

from . import ffi
from ._libraries import native

__all__ = [
    "architecture",
    "callers_stream",
    "copy_bytes",
    "device_ids",
    "new_tensor",
    "on_gpu",
    "wait",
    "wants_determinism",
]

CPU, CUDA = 1, 2  # DLDeviceType
_MAJOR, _MINOR = 75, 76  # cudaDeviceAttr
_NO_MEMORY = 2
_INFER_DIRECTION = 4  # cudaMemcpyKind
_ALLOCATOR_OFFSET = 16  # in a DLPackExchangeAPI
ffi.core.TVMFFIEnvGetStream.restype = c_void_p
ffi.core.TVMFFIEnvGetDLPackManagedTensorAllocator.restype = c_void_p


def device_ids(device: str) -> tuple[int, int]:
    """DLPack's type and number for "cpu" or "cuda:N"."""
    kind, _, number = device.partition(":")
    if kind not in ("cpu", "cuda"):
        raise ValueError(f"takeput runs on cpu and cuda, not on {device}")
    return CPU if kind == "cpu" else CUDA, int(number or 0)


def architecture(device: str) -> str:
    """Returns the GPU's architecture, such as "sm_90". A RuntimeError names what is missing."""
    (_, number), count, major, minor = device_ids(device), c_int(), c_int(), c_int()
    try:
        _call("cudaGetDeviceCount", byref(count))
    except (OSError, RuntimeError) as error:
        raise RuntimeError(f"there is no GPU to use at {device}: {error}") from None
    if number >= count.value:
        raise RuntimeError(f"there is no GPU at {device}: CUDA finds {count.value}")
    _share_native()
    _call("cudaDeviceGetAttribute", byref(major), _MAJOR, number)
    _call("cudaDeviceGetAttribute", byref(minor), _MINOR, number)
    return f"sm_{major.value}{minor.value}"


def callers_stream(device: str) -> int:
    """PyTorch's current stream if it is using CUDA, or else the default stream, 0."""
    torch = _torch_on_gpu()
    return int(torch.cuda.current_stream(device_ids(device)[1]).cuda_stream) if torch else 0


def wants_determinism() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and bool(torch.are_deterministic_algorithms_enabled())


@contextmanager
def on_gpu(device: str, stream: int | None = None) -> Iterator[None]:
    """Orders the block's kernels and allocations on `stream`, by default the caller's."""
    (_, number), core = device_ids(device), ffi.core
    ours = c_void_p(callers_stream(device) if stream is None else stream)
    their_stream, their_allocator = c_void_p(), c_void_p()
    with _as_current(number):
        core.TVMFFIEnvSetStream(CUDA, number, ours, byref(their_stream))
        core.TVMFFIEnvSetDLPackManagedTensorAllocator(
            _allocator(_torch_on_gpu()), 0, byref(their_allocator)
        )
        try:
            yield
        finally:
            core.TVMFFIEnvSetDLPackManagedTensorAllocator(their_allocator, 0, None)
            core.TVMFFIEnvSetStream(CUDA, number, their_stream, None)


@contextmanager
def _as_current(number: int) -> Iterator[None]:
    """Makes GPU `number` current for the block, and restores the old one, which TVM never does."""
    if (before := _current_device()) == number:
        yield
    elif torch := _torch_on_gpu():
        with torch.cuda.device(number):  # restores without making a context on an unused GPU
            yield
    else:  # CUDA starts on GPU 0, where models run, so `before` has been used
        _call("cudaSetDevice", number)
        try:
            yield
        finally:
            cuda_runtime().cudaSetDevice(before)


def new_tensor(shape: Sequence[int], dtype: str) -> ffi.Object | None:
    """Allocates a tensor with the caller's allocator, or returns None. Use it within `on_gpu`."""
    if not ffi.core.TVMFFIEnvGetDLPackManagedTensorAllocator():
        return None
    lengths, handle = (ctypes.c_int64 * len(shape))(*shape), c_void_p()
    like = ffi.DLTensor(None, CUDA, _current_device(), len(shape), ffi.data_type(dtype), lengths)
    ffi.check(ffi.core.TVMFFIEnvTensorAlloc(byref(like), byref(handle)))
    return ffi.Object(handle.value or 0)


def copy_bytes(to: int, source: int, size: int, *, then_wait: bool = False) -> None:
    """Copies host or GPU memory. Use it within `on_gpu`. A copy to the host needs `then_wait`."""
    stream = ffi.core.TVMFFIEnvGetStream(CUDA, _current_device()) or 0
    places = c_void_p(to), c_void_p(source)
    _call("cudaMemcpyAsync", *places, c_size_t(size), _INFER_DIRECTION, c_void_p(stream))
    if then_wait:
        wait(stream)


def wait(stream: int) -> None:
    _call("cudaStreamSynchronize", c_void_p(stream))


@cache
def _share_native() -> None:
    """Lets kernels find the functions of `native/gpu_checks.c`."""
    if library := native():
        ctypes.CDLL(library._name, os.RTLD_NOLOAD | os.RTLD_GLOBAL)


def _current_device() -> int:
    number = c_int()
    _call("cudaGetDevice", byref(number))
    return number.value


def _torch_on_gpu() -> ModuleType | None:
    torch = sys.modules.get("torch")
    return torch if torch is not None and torch.cuda.is_initialized() else None


@cache
def _allocator(torch: ModuleType | None) -> c_void_p:
    """Returns a DLPack allocator: PyTorch's from 2.10 on, or else CUDA's stream-ordered one."""
    if exchange := torch and getattr(torch.Tensor, "__dlpack_c_exchange_api__", None):
        table = ffi.capsule_pointer(exchange, b"dlpack_exchange_api")
        return c_void_p.from_address(table + _ALLOCATOR_OFFSET)
    if not (library := native()):
        return c_void_p()
    library.takeput_use_cuda(cuda_runtime().cudaMallocAsync, cuda_runtime().cudaFreeAsync)
    return ctypes.cast(library.takeput_new_gpu_tensor, c_void_p)


def _call(name: str, *arguments: Any) -> None:
    runtime = cuda_runtime()
    if status := getattr(runtime, name)(*arguments):
        runtime.cudaGetLastError()  # or PyTorch's next launch would report it again
        runtime.cudaGetErrorName.restype = c_char_p
        kind = MemoryError if status == _NO_MEMORY else RuntimeError
        raise kind(f"{name} failed with {runtime.cudaGetErrorName(status).decode()}")
