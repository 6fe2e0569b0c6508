"""Packs Python numbers into the 64 bits of a kernel's argument."""

import struct
from collections.abc import Callable
from functools import cache

import numpy as np

from topi.spec import is_integer

_INTEGERS = {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
ARITHMETIC_TYPES = _INTEGERS | {"bool", "bfloat16", "float16", "float32", "float64"}
_FLOAT, _WORD = struct.Struct("<f4x"), struct.Struct("<Q")


def item_bytes(dtype: str) -> int:
    return 2 if dtype == "bfloat16" else np.dtype(dtype).itemsize


@cache
def packer(dtype: str, as_bits: bool) -> Callable[[float], bytes]:
    """Returns a function that rounds a number to `dtype` and packs it into 8 bytes.

    float16 and bfloat16 are packed as a float32, unless `as_bits` is set.
    """
    if dtype == "bool":
        return lambda number: _WORD.pack(bool(number))
    if is_integer(dtype):
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max

        def pack_integer(number: float) -> bytes:
            if not low <= number <= high or number != int(number):
                raise TypeError(f"{dtype} cannot hold the value {number}")
            return _WORD.pack(int(number) % 2**64)

        return pack_integer
    if dtype == "bfloat16":
        return lambda number: _WORD.pack(_bfloat16_bits(number) << (0 if as_bits else 16))
    rounded = np.dtype(dtype).type
    if dtype == "float16" and not as_bits:
        return lambda number: _FLOAT.pack(rounded(number))
    exact = struct.Struct({"float16": "<e6x", "float32": "<f4x", "float64": "<d"}[dtype])

    def pack_float(number: float) -> bytes:
        try:
            return exact.pack(number)
        except (OverflowError, struct.error):  # NumPy makes it infinite, with a warning
            return exact.pack(rounded(number))

    return pack_float


def pack_as_it_is(number: float) -> bytes:
    """Packs a float as a float64, and any other number as an int64."""
    return packer("float64" if type(number) is float else "int64", True)(number)


def _bfloat16_bits(number: float) -> int:
    (bits,) = _WORD.unpack(packer("float32", True)(number))
    return 0x7FC0 if number != number else int(bits + 0x7FFF + (bits >> 16 & 1)) >> 16
