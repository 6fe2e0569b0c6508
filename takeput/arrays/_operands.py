"""Turns what users pass (lists, scalars, Series, the other kind of array) into operands."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from topi.spec import Operator, Role, is_integer

from ..runtime import short_path
from ._holders import NUMPY, Array, Holder
from ._numbers import ARITHMETIC_TYPES, packer
from ._pytorch import is_tensor

_NUMBERS = (int, float, bool)
_EXACT_IN_FLOAT64 = 2**53


def as_operands(
    operator: Operator, operands: Sequence[Any], holder: Holder[Any]
) -> tuple[Any, ...]:
    """Converts each operand, if needed, to an array of the data's class, a number or None."""
    name = operator.name
    data = as_data(name, operands[0])

    def convert(label: str, operand: Any) -> Any:
        role = operator.roles[label]
        if operand is None or role is Role.LENGTH or isinstance(operand, holder.symbols):
            return int(operand) if isinstance(operand, np.integer) else operand
        if role is Role.FILL:  # the description checks it against the result's type
            is_number = isinstance(operand, np.generic | np.ndarray) and not operand.ndim
            if is_number and operand.dtype.kind in "biuf":
                return operand.item()
            return operand if type(operand) in _NUMBERS else as_indices(name, operand, holder, data)
        if role is Role.OPERAND_LIST:
            number = operand.item() if isinstance(operand, np.number | np.bool_) else operand
            return number if type(number) in _NUMBERS else as_indices(name, operand, holder, data)
        if label == "fill_value" and type(operand) is int and not operand and _is_text(data):
            return np.zeros((), data.dtype)  # the default is an empty string, not "0"
        if role is Role.VALUES:
            return as_values(name, operand, holder, data)
        if role is Role.INDEX_LIST and type(operand) is int:
            return operand
        return as_indices(name, operand, holder, data)

    return data, *map(convert, operator.labels(len(operands))[1:], operands[1:])


def refuse_misplaced_out(
    operator: Operator, operands: Sequence[Any], attributes: Sequence[Any]
) -> None:
    """Raises if an option or a count is an array, as when `out` is passed by position."""
    labelled = zip(operator.labels(len(operands)), operands, strict=True)
    counts = [(label, x) for label, x in labelled if operator.roles[label] is Role.LENGTH]
    for label, value in *zip(operator.attributes, attributes, strict=True), *counts:
        if _is_array(value) and (value.ndim or label == "mode"):
            message = f"{label} cannot be an array; pass a destination by name, as out="
            raise TypeError(f"{operator.name}: {message}")


def as_data(name: str, value: Any) -> Any:
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return value
    if is_tensor(value):
        if str(value.layout) != "torch.strided" or value.is_nested:
            raise TypeError(f"{name}: a tensor must be dense, not {value.layout}")
        return value
    array = _as_numpy(name, value)
    if array.dtype.hasobject or array.dtype.kind == "T":
        raise TypeError(f"{name}: object arrays are not supported (type {array.dtype})")
    return array


def as_out(name: str, holder: Holder[Any], out: Any, data: Array) -> Any:
    if not isinstance(out, holder.type):
        raise TypeError(f"{name}: out must be a {holder.name}, not {type(out).__name__}")
    return _adopt(name, out, holder, data)


def as_indices(name: str, value: Any, holder: Holder[Any], data: Array) -> Any:
    if _is_array(value):
        array = _adopt(name, value, holder, data)
    else:
        listed = _as_numpy(name, value)
        if listed.dtype.kind in "fO" and isinstance(value, list | tuple | range | int):
            items = np.asarray(value, object).ravel().tolist()
            if items and all(type(item) is int for item in items):
                raise IndexError(f"{name}: index {max(items, key=abs)} is out of range for int64")
            listed = listed if items else listed.astype(np.int64)
        array = holder.adopt(as_data(name, listed), data)
    return array if holder.is_plain(array) else holder.plain_copy(array)


def as_values(name: str, value: Any, holder: Holder[Any], data: Array) -> Any:
    """Converts values to the data's type: an array if the cast is safe, others if they fit."""
    dtype = holder.dtype_name(data)
    if is_tensor(value) or (isinstance(value, np.ndarray) and value.ndim):
        array = _adopt(name, value, holder, data)
        given = holder.dtype_name(array)
        widens = given != dtype and _is_safe(array, given, data, dtype)
        return holder.cast(array, data) if widens else array
    if isinstance(value, holder.symbols):
        return value
    if isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "biuf":
        value = value.item()
    if type(value) in _NUMBERS and dtype in ARITHMETIC_TYPES:
        try:
            packer(dtype, True)(value)
        except (TypeError, OverflowError):
            raise TypeError(f"{name}: {dtype} cannot hold the value {value}") from None
        return value
    return as_value_array(name, value, holder, data)


def as_value_array(name: str, value: Any, holder: Holder[Any], data: Any) -> Any:
    if holder is NUMPY and data.dtype.names and not isinstance(value, str | bytes):
        return np.asarray(value, data.dtype)
    given, dtype = as_data(name, value), holder.dtype_name(data)
    numeric = given.dtype.kind in "biufc"
    if given.dtype.kind == "c" and not dtype.startswith("complex"):
        raise TypeError(f"{name}: {dtype} cannot hold the complex value {value}")
    if numeric and is_integer(dtype):
        given = _exact_integers(name, value, given, dtype)
    if holder is not NUMPY:
        return holder.cast(holder.adopt(given, data), data)
    if _is_text(data):
        given = _whole_strings(name, given, data.dtype)
    elif data.dtype.kind == "V" and numeric and not given.any():
        return np.zeros(given.shape, data.dtype)
    return NUMPY.cast(given, data)


def _is_text(data: Any) -> bool:
    return isinstance(data, np.ndarray) and data.dtype.kind in "SU"


def _whole_strings(name: str, given: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Returns `given` as strings. Raises if `dtype` is too short, where NumPy would truncate."""
    strings = given.astype(dtype.kind)
    if misfits := strings[strings.astype(dtype) != strings][:1].tolist():
        raise TypeError(f"{name}: {dtype} cannot hold the value {misfits[0]!r}")
    return strings


def _exact_integers(name: str, value: Any, given: np.ndarray, dtype: str) -> np.ndarray:
    if np.can_cast(given.dtype, dtype) or not given.size:
        return given
    if given.dtype.kind == "f" and abs(given).max() >= _EXACT_IN_FLOAT64:
        given = np.asarray(value, object)  # NumPy rounds a list of 2**63 and 1 to floats
    limits = np.iinfo(dtype)
    extremes = np.array([given.min(), given.max()], given.dtype).tolist()
    misfits = [item for item in extremes if not limits.min <= item <= limits.max]
    if not misfits:
        exact = given.astype(dtype)
        misfits = [] if is_integer(given.dtype) else given[exact != given][:1].tolist()
    if misfits:
        raise TypeError(f"{name}: {dtype} cannot hold the value {misfits[0]}")
    return exact


def _is_safe(array: Any, given: str, data: Any, wanted: str) -> bool:
    if isinstance(array, np.ndarray):
        return bool(np.can_cast(array.dtype, data.dtype))
    # bfloat16 has the range of float32, and 8 bits of precision.
    if wanted == "bfloat16":
        return given in ("bool", "int8", "uint8")
    names = given.replace("bfloat16", "float32"), wanted
    return all(name in np.sctypeDict for name in names) and bool(np.can_cast(*names))


def _as_numpy(name: str, value: Any) -> np.ndarray:
    if type(value) is not np.ndarray and hasattr(value, "_mask") and isinstance(value, np.ndarray):
        raise TypeError(f"{name}: masked arrays are not supported; pass .filled() or .data")
    if type(value) is getattr(sys.modules.get("pandas"), "Series", None):
        short_path.accept_series(type(value))
    only_dlpack = hasattr(value, "__dlpack__") and not hasattr(value, "__array__")
    return np.from_dlpack(value) if only_dlpack else np.asarray(value)


def _is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value)


def _adopt(name: str, value: Array, holder: Holder[Any], data: Array) -> Any:
    array = as_data(name, value)
    here, there = holder.device(data), str(array.device)
    if here != there:
        raise ValueError(f"{name}: an operand is on {there}, but the data is on {here}")
    return holder.adopt(array, data)
