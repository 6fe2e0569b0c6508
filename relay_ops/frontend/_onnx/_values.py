"""What a name in an ONNX graph stands for during import.

A tensor is one of three things: a Relax variable whose every length has a name; an array, if it is
a constant; or an array of TIR expressions, if it is made of lengths. Arithmetic on shapes stays
in the third form, and so keeps what is known of each length, until a kernel needs it as data.
A sequence is a list, and an absent or empty optional is None.
"""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from tvm import tirx

from topi import spec, tir
from topi.spec import Dim, Shape

from ... import _nodes

Value: TypeAlias = Any
MAX_SYMBOLIC_SIZE = 32
POWERS_OF_TWO = "float8_e8m0fnu"  # an input may have this type, if it is only cast
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_DTYPES = {"bool", *_INTEGERS, "float16", "bfloat16", "float32", "float64"}


def is_known(value: Value) -> bool:
    return isinstance(value, np.ndarray)


def is_constant(value: Value) -> bool:
    return is_known(value) and value.dtype != object


def is_symbolic(value: Value) -> bool:
    return is_known(value) and value.dtype == object


def shape_of(value: Value) -> Shape:
    return value.shape if is_known(value) else _nodes.shape_of(value)


def rank_of(value: Value) -> int:
    return int(value.ndim if is_known(value) else value.ty.ndim)


def dtype_of(value: Value) -> str:
    if is_symbolic(value):
        return tir.dtype_of(value.flat[0])
    return str(value.dtype if is_known(value) else value.ty.dtype)


def is_small(value: Value) -> bool:
    """Whether `value` is a bool, int32 or int64 tensor small enough to hold as TIR expressions."""
    size = spec.product(shape_of(value))
    is_exact = dtype_of(value) in ("bool", "int32", "int64")
    return is_exact and isinstance(size, int) and size <= MAX_SYMBOLIC_SIZE


def from_entries(entries: Iterable[Dim], shape: Sequence[Any], dtype: str = "int64") -> Value:
    scalars: list[Any] = [tir.constant(x, dtype) if isinstance(x, int) else x for x in entries]
    if all(isinstance(x, tirx.IntImm) for x in scalars):
        return np.array([int(x) for x in scalars], dtype).reshape(shape)
    return np.fromiter(scalars, object, len(scalars)).reshape(shape)


def constant_ints(name: str, value: Value) -> list[int]:
    if not (isinstance(value, int | list) or is_constant(value)):
        raise NotImplementedError(f"{name} must be a constant")
    return [int(x) for x in np.ravel(value)]


def supported(dtype: str) -> str:
    if dtype not in _DTYPES:
        raise NotImplementedError(f"the type {dtype.replace('object', 'string')} is not supported")
    return dtype


def dtype_named(code: int) -> str:
    return supported(str(onnx.helper.tensor_dtype_to_np_dtype(code)))


def type_proto(value: Value) -> onnx.TypeProto:
    if value is None or isinstance(value, list):
        return onnx.TypeProto()
    code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype_of(value)))
    shape = [dim if isinstance(dim, int) else None for dim in shape_of(value)]
    return onnx.helper.make_tensor_type_proto(code, shape)


def axis_in(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def replaced(items: Sequence[Any], axis: int, *others: Any) -> list[Any]:
    return [*items[:axis], *others, *items[axis + 1 :]]
