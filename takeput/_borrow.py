"""Lends NumPy arrays to a kernel straight from their C structs.

TVM's own way in, DLPack, allocates a capsule for each array, which is a third of a small call.
The three layouts used here are the stable C interfaces of NumPy, DLPack and TVM's FFI.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import tvm
from tvm import tirx

import schedules
from schedules._memory import address, element_at, host_helpers, with_locals_on_stack
from schedules._pipeline import PIPELINE
from schedules._program import RULES
from topi._code import Code
from topi._expr import Expr, all_of, i64, variable
from topi._modes import throw

# PyArrayObject, in bytes after the header of a Python object.
_FIELDS = {"data": (0, "int64"), "nd": (8, "int32"), "shape": (16, "int64"), "flags": (48, "int32")}
_PLAIN = 0x101  # NPY_ARRAY_C_CONTIGUOUS | NPY_ARRAY_ALIGNED
_TYPE_CODES = {"i": 0, "u": 1, "f": 2}  # DLDataTypeCode
_CPU = 1  # kDLCPU, device 0
_TENSOR_POINTER = 7  # kTVMFFIDLTensorPtr
_TENSOR_WORDS = 6
_ARRAYS = 3


def can_lend(array: np.ndarray) -> bool:
    return array.flags.num & _PLAIN == _PLAIN and array.dtype.kind in _TYPE_CODES


def type_bits(dtypes: Sequence[np.dtype]) -> int:
    """The DLPack code and width of each type, 16 bits apiece."""
    return sum((_TYPE_CODES[x.kind] | x.itemsize << 11) << 16 * k for k, x in enumerate(dtypes))


@cache
def caller() -> Callable[[Any, int, int, int, int], bool]:
    """`call(kernel, type_bits, id(a), id(b), id(c))`, for three live NumPy arrays.

    It returns False, and runs nothing, unless all are contiguous and aligned.
    """
    code, kernel, types = Code(), variable("kernel", "handle"), variable("types")
    arrays = [variable("array") for _ in range(_ARRAYS)]

    def field(array: Expr, name: str) -> Expr:
        offset, dtype = _FIELDS[name]
        return i64(element_at(code, array + (object.__basicsize__ + offset), dtype)[0])

    plain = code.let("plain", all_of([(field(x, "flags") & _PLAIN).equal(_PLAIN) for x in arrays]))
    with host_helpers(code), code.when(plain):
        values = code.array("values", 2 * (_ARRAYS + 1), "int64")  # the last is the result
        words = []
        for number, array in enumerate(arrays):
            tensor = code.array("tensor", _TENSOR_WORDS, "int64")
            dtype = (types >> 16 * number) & 0xFFFF | 1 << 16  # one lane
            rank_and_type = field(array, "nd") | dtype << 32
            parts = [field(array, "data"), _CPU, rank_and_type, field(array, "shape"), 0, 0]
            for place, part in enumerate(parts):
                code.store(tensor, place, i64(part))
            words += [_TENSOR_POINTER, address(tensor[0])]
        for place, word in enumerate([*words, 0, 0]):
            code.store(values, place, i64(word))
        status = tirx.call_extern(
            "int32",
            "TVMFFIFunctionCall",
            kernel,
            tirx.address_of(values[0]),
            _ARRAYS,
            tirx.address_of(values[2 * _ARRAYS]),
        )
        with code.when(status != 0):
            code.evaluate(throw())
    code.emit(tirx.Return(plain))
    body = with_locals_on_stack(code.result())
    func = tirx.PrimFunc([kernel, types, *arrays], body, tvm.ir.PrimType("bool"))
    func = func.with_attrs({"global_symbol": "main", RULES: []})
    call: Callable[..., bool] = tirx.build(func, schedules.resolve_target("llvm"), PIPELINE)["main"]
    return call
