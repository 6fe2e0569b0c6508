"""Turns what users pass (lists, scalars, subclasses, the other kind of array) into arrays."""

from typing import Any

import numpy as np

from ._holders import NUMPY, Array, Holder, is_tensor

# The part that an operand plays. A VALUE has the data's type; POINTS are indices whose last axis
# holds coordinates, so that its length is part of the kernel.
DATA, INDEX, POINTS, VALUE = "data", "index", "points", "value"


def as_data(name: str, value: Any) -> Array:
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return value
    if is_tensor(value):
        if str(value.layout) != "torch.strided" or value.is_nested:
            raise TypeError(f"{name}: a tensor must be dense, not {value.layout}")
        return value
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name}: masked arrays are not supported; pass .filled() or .data")
    array = np.asarray(value)
    refuse_objects(name, array)
    return array


def refuse_objects(name: str, array: Array) -> None:
    if isinstance(array, np.ndarray) and (array.dtype.hasobject or array.dtype.kind == "T"):
        raise TypeError(f"{name}: object arrays are not supported (type {array.dtype})")


def as_indices(name: str, value: Any, holder: Holder, data: Array) -> Array:
    if not _is_array(value):
        listed = np.asarray(value)
        if listed.dtype.kind in "fO":
            items = np.asarray(value, object).ravel().tolist()
            if all(type(item) is int for item in items):
                if items:
                    raise IndexError(
                        f"{name}: index {max(items, key=abs)} is out of range for int64"
                    )
                listed = listed.astype(np.int64)
        return holder.adopt(as_data(name, listed), data)
    return _adopt(name, value, holder, data)


def as_values(name: str, value: Any, holder: Holder, data: Array) -> Array:
    """Scalars and lists take the data's type, provided that it can hold them."""
    if is_tensor(value) or (isinstance(value, np.ndarray) and value.ndim):
        return _adopt(name, value, holder, data)
    given, dtype = as_data(name, value), holder.dtype_name(data)
    numeric = given.dtype.kind in "biufc"
    if numeric and dtype.startswith(("int", "uint")):
        exact = np.asarray(value, object)
        limits = np.iinfo(dtype)
        for item in exact.ravel().tolist():
            if (
                isinstance(item, complex)
                or not limits.min <= item <= limits.max
                or item != int(item)
            ):
                raise TypeError(f"{name}: {dtype} cannot hold the value {item}")
        given = exact.astype(dtype)
    elif given.dtype.kind == "c" and not dtype.startswith("complex"):
        raise TypeError(f"{name}: {dtype} cannot hold the complex value {value}")
    if holder is not NUMPY:
        return holder.adopt(given, data).to(data.dtype)
    if data.dtype.names:
        return np.array(value, data.dtype)
    if data.dtype.kind in "SU" and numeric and not given.any():
        return np.zeros(given.shape, data.dtype)  # the default fill_value
    return given.astype(data.dtype)


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value)


def _adopt(name: str, value: Array, holder: Holder, data: Array) -> Array:
    array = as_data(name, value)
    here, there = holder.device(data), str(array.device)
    if here != there:
        raise ValueError(f"{name}: an operand is on {there}, but the data is on {here}")
    return holder.adopt(array, data)
