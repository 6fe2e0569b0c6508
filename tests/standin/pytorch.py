"""PyTorch tensors on the stand-in's GPUs, from a build of PyTorch that has no CUDA.

They are real tensors with a `cuda` device. PyTorch's own operators on them run its CPU code.
Name the GPU, as in "cuda:0": there is no current one here, and a bare "cuda" gives the CPU.
"""

import ctypes
import weakref
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torch.utils import _pytree as pytree

import takeput.pytorch  # noqa: F401  (it fills in the short path's view of PyTorch)
from takeput.runtime import ffi, short_path

from . import GPUS, capturing, driver, exports, side_stream

_CPU, _CUDA = 1, 2  # DLDeviceType
_current_streams, _kept, _own_storages = {}, [], set()
allocations = []  # the sizes that PyTorch's allocator has been asked for


class _Stream(int):
    """A class, since libraries name it in their annotations."""

    def __new__(cls):
        return super().__new__(cls, side_stream())


def plug_in(monkeypatch):
    """After the stand-in's own `plug_in`."""
    _register()
    replacements = {
        "_lazy_init": lambda: None,
        "_sleep": lambda cycles: None,  # every stream is as late as it can be
        "is_initialized": lambda: True,
        "current_stream": lambda gpu: SimpleNamespace(cuda_stream=_handle(gpu)),
        "synchronize": GPUS[0].synchronize,
        "Stream": _Stream,
        "stream": _current_stream,
        "device": _current_device,
        "CUDAGraph": SimpleNamespace,
        "graph": _capture,
    }
    for name, replacement in replacements.items():
        monkeypatch.setattr(torch.cuda, name, replacement)
    monkeypatch.setattr(torch.Tensor, "record_stream", _record_stream)
    monkeypatch.setattr(short_path._python, "torch_exchange", ctypes.addressof(_exchange()))
    allocations.clear()


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.POINTER(ctypes.c_size_t))
def _current_work_stream(kind, gpu, stream):
    stream[0] = _handle(gpu)
    return 0


@cache
def _exchange():
    """PyTorch's DLPack functions, of which the last gives the current stream."""
    theirs = ffi.capsule_pointer(torch.Tensor.__dlpack_c_exchange_api__, b"dlpack_exchange_api")
    table = ctypes.c_void_p * 7
    return table(
        *table.from_address(theirs)[:6], ctypes.cast(_current_work_stream, ctypes.c_void_p)
    )


def _record_stream(tensor, stream):
    """PyTorch ignores it for a storage that only borrows its allocator's memory."""
    if (tensor.untyped_storage()._cdata, tensor.untyped_storage().data_ptr()) in _own_storages:
        _kept.append(tensor)


@contextmanager
def _current_device(gpu):
    """As PyTorch's, which does not ask CUDA to go back to a GPU that has no context."""
    before = driver.thread.device
    driver.cudaSetDevice(gpu)
    try:
        yield
    finally:
        driver.thread.device = before


@contextmanager
def _current_stream(handle):
    gpu = GPUS.index(driver.stream_of(handle).gpu)
    before, _current_streams[gpu] = _handle(gpu), handle
    try:
        yield
    finally:
        _current_streams[gpu] = before


@contextmanager
def _capture(graph):
    GPUS[0].synchronize()
    with _current_stream(stream := side_stream()), capturing(stream) as graph.replay:
        yield


def _handle(gpu):
    return _current_streams.get(gpu, 0)


def _stream(gpu):
    return driver.stream_of(_handle(gpu)) if _handle(gpu) else GPUS[gpu].default_stream


def _on_device(tensor, kind, number):
    """The same memory, said to be elsewhere."""
    capsule = torch.utils.dlpack.to_dlpack(tensor)
    described = ffi.DLTensor.from_address(ffi.capsule_pointer(capsule, b"dltensor"))
    described.device_type, described.device_id = kind, number
    return torch.from_dlpack(capsule)


def _host_view(tensor):
    """It does not keep the memory alive, as work on a stream does not."""
    if not (isinstance(tensor, torch.Tensor) and tensor.is_cuda):
        return tensor
    storage = tensor.untyped_storage()
    raw = _bytes_at(storage.data_ptr(), storage.nbytes())
    flat = (
        torch.from_numpy(raw).view(tensor.dtype) if raw.size else torch.empty(0, dtype=tensor.dtype)
    )
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _bytes_at(address, size):
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


def _empty_strided(size, stride, dtype=None, device=None, **ignored):
    """As with PyTorch's allocator, the memory is free for reuse in the order of its own stream."""
    gpu, meta = device.index or 0, torch.empty_strided(size, stride, dtype=dtype, device="meta")
    if not (length := meta.untyped_storage().nbytes()):
        return _on_device(torch.empty_strided(size, stride, dtype=dtype), _CUDA, gpu)
    with exports.lock:
        address = GPUS[gpu].memory.allocate(length)
    allocations.append(length)
    raw = _bytes_at(address, length)
    weakref.finalize(raw, driver.free_in_order, address, _stream(gpu)).atexit = False
    placed = _on_device(torch.from_numpy(raw).view(meta.dtype).as_strided(size, stride), _CUDA, gpu)
    _own_storages.add((placed.untyped_storage()._cdata, address))
    return placed


def _empty(size, dtype=None, device=None, **ignored):
    return _empty_strided(size, torch.empty(size, device="meta").stride(), dtype, device)


def _copy(target, source, non_blocking=False):
    stream = _stream((target if target.is_cuda else source).device.index)
    to, staged = _host_view(target), _host_view(source) if source.is_cuda else source.clone()
    stream.submit(lambda: to.detach().copy_(staged.detach()))
    if target.is_cuda != source.is_cuda:
        driver.log.uploads += target.is_cuda
        driver.log.waits += 1
        stream.synchronize()
    return target


def _any_operator(operator, *arguments, **named):
    """Runs at once, after the current stream's work. It is not counted as a wait."""
    if operator.is_view:
        return operator.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *arguments, **named)
    tensors = [x for x in pytree.tree_leaves((arguments, named)) if getattr(x, "is_cuda", False)]
    device = tensors[0].device if tensors else named["device"]
    if not tensors:
        named = named | {"device": "cpu"}
    gpu = device.index or 0
    _stream(gpu).synchronize()
    views = {id(x): _host_view(x) for x in tensors}
    originals = {id(views[id(x)]): x for x in tensors}

    def to_device(result):
        original = originals.get(id(result))
        if original is not None and original.shape == result.shape:
            return original
        placed = _empty(result.shape, result.dtype, device)
        _host_view(placed).copy_(result)
        if original is not None:  # an `out` that the operator has resized
            original.data = placed
        return placed if original is None else original

    with GPUS[gpu].memory.mapped():
        arguments, named = pytree.tree_map(lambda x: views.get(id(x), x), (arguments, named))
        return pytree.tree_map_only(torch.Tensor, to_device, operator(*arguments, **named))


@cache
def _register():
    # PyTorch looks up a device guard for each kind of device. The CPU's does nothing.
    c10 = ctypes.CDLL(Path(torch.__file__).with_name("lib") / "libc10.so")
    guards = (ctypes.c_void_p * 2).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    guards[1] = guards[0]
    aten, others = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    aten.impl("empty.memory_format", _empty, "CUDA")
    aten.impl("empty_strided", _empty_strided, "CUDA")
    aten.impl("copy_", _copy, "CUDA")
    others.fallback(_any_operator, "CUDA")
    return aten, others  # a library's registrations end with it
