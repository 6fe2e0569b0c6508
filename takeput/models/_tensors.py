"""Converts a model's inputs and outputs between the caller's arrays and TVM's tensors."""

import ctypes
import sys
from collections.abc import Sequence
from ctypes import c_char_p, c_void_p, py_object
from functools import partial
from math import prod
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..arrays import NUMPY, holder_of
from ..runtime import device_ids, ffi, gpu

_GPU_ALIGNMENT = 64  # what dlight's kernels assume
_VERSIONED_HEADER = 32  # the bytes of a DLManagedTensorVersioned before its DLTensor
# The name that a capsule gets once it is consumed. The capsule keeps a pointer to these bytes.
_USED = {b"dltensor": b"used_dltensor", b"dltensor_versioned": b"used_dltensor_versioned"}
_rename_capsule = ffi.python_function("PyCapsule_SetName", ctypes.c_int, py_object, c_char_p)
_new_capsule = ffi.python_function("PyCapsule_New", py_object, c_void_p, c_char_p, c_void_p)


def to_tvm(array: Any, device: str) -> ffi.Object:
    """Returns `array` as a TVM tensor on `device`, sharing its memory where possible."""
    holder = holder_of(array)
    place, dtype = holder.device(array), holder.dtype_name(array)
    if place not in ("cpu", device):
        raise ValueError(f"an input is on {place}, but the model runs on {device}")
    if holder is not NUMPY:
        array = holder.plain_copy(array.detach()).contiguous()
        if place != "cpu" and array.data_ptr() % _GPU_ALIGNMENT:
            array = array.clone()
    elif not (holder.is_plain(array) and holder.is_contiguous(array)):
        array = NUMPY.dense_copy(array)
    size = prod(array.shape) * array.itemsize
    if place == device and size:
        return _borrowed(array, dtype) if holder is NUMPY else _borrowed_tensor(array)
    tensor = _empty(array.shape, dtype, device)
    if size:
        # CUDA copies unpinned memory to a staging buffer at once, but reads pinned memory later.
        is_read_later = holder is not NUMPY and array.is_pinned()
        gpu.copy_bytes(tensor.tensor().data, holder.address(array), size, then_wait=is_read_later)
    return tensor


def copy_of(tensor: ffi.Object, device: str) -> ffi.Object:
    found = tensor.tensor()
    copy = _empty(_shape_of(found), found.dtype_name, device)
    if device == "cpu":
        ffi.global_function("runtime.TVMTensorCopyFromTo")(tensor, copy)
    elif size := prod(_shape_of(found)) * (found.dtype >> 8 & 0xFF) // 8:
        gpu.copy_bytes(copy.tensor().data, found.data + found.byte_offset, size)
    return copy


def _shape_of(tensor: ffi.DLTensor) -> tuple[int, ...]:
    return tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()


def _empty(shape: Sequence[int], dtype: str, device: str) -> ffi.Object:
    if device != "cpu" and (ordered := gpu.new_tensor(shape, dtype)):
        return ordered
    tensor: ffi.Object = ffi.global_function("runtime.TVMTensorAllocWithScope")(
        ffi.global_function("ffi.Shape")(*shape),
        ffi.Plain.dtype(dtype),
        ffi.Plain.device(*device_ids(device)),
        None,
    )
    return tensor


def to_caller(output: Any, fresh: bool, like: Any) -> Any:
    """Returns `output` as a tensor on the device of `like`, or as a NumPy array if that is None.

    Only a `fresh` output can share its memory with the result. Any other is copied.
    """
    if not isinstance(output, ffi.Object) or output.type != ffi.TENSOR:
        return np.array(output.items() if isinstance(output, ffi.Object) else output)
    found = output.tensor()
    shape, on_host = _shape_of(found), (found.device_type, 0) == device_ids("cpu")
    if like is not None and (on_host or like.is_cuda):
        managed = c_void_p()
        ffi.check(ffi.core.TVMFFITensorToDLPack(c_void_p(output.handle), ctypes.byref(managed)))
        tensor = sys.modules["torch"].from_dlpack(_new_capsule(managed, b"dltensor", None))
        # `record_stream` works only on a storage that PyTorch made itself.
        return tensor.to(like.device, copy=not fresh or tensor.is_cuda)
    if like is not None:
        array = like.new_empty(shape, dtype=getattr(sys.modules["torch"], found.dtype_name))
    elif fresh and all(shape) and on_host:
        address, dtype = found.data + found.byte_offset, _numpy_type(found.dtype_name)
        typed = {"version": 3, "data": (address, False), "shape": shape, "typestr": dtype.str}
        return np.asarray(SimpleNamespace(__array_interface__=typed, owner=output)).view(dtype)
    else:
        array = np.empty(shape, _numpy_type(found.dtype_name))
    if array.nbytes:
        copy = ctypes.memmove if on_host else partial(gpu.copy_bytes, then_wait=True)
        copy(holder_of(array).address(array), found.data + found.byte_offset, array.nbytes)
    return array


def _numpy_type(name: str) -> np.dtype:
    if name == "bfloat16":
        import ml_dtypes  # noqa: F401  (adds the type to NumPy)
    return np.dtype(name)


def _borrowed(array: np.ndarray, dtype: str) -> ffi.Object:
    # As integers, because NumPy exports no bfloat16.
    capsule = array.view(f"u{array.itemsize}").__dlpack__(max_version=(1, 0))
    managed = ffi.capsule_pointer(capsule, b"dltensor_versioned")
    ffi.DLTensor.from_address(managed + _VERSIONED_HEADER).dtype = ffi.data_type(dtype)
    return _consume(capsule, b"dltensor_versioned", ffi.core.TVMFFITensorFromDLPackVersioned)


def _borrowed_tensor(tensor: Any) -> ffi.Object:
    capsule = sys.modules["torch"].utils.dlpack.to_dlpack(tensor)
    return _consume(capsule, b"dltensor", ffi.core.TVMFFITensorFromDLPack)


def _consume(capsule: object, name: bytes, from_dlpack: Any) -> ffi.Object:
    handle = c_void_p()
    ffi.check(from_dlpack(c_void_p(ffi.capsule_pointer(capsule, name)), 0, 0, ctypes.byref(handle)))
    _rename_capsule(capsule, _USED[name])
    return ffi.Object(handle.value or 0)
