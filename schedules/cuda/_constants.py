"""Rewrites the constants that TVM would print wrongly in CUDA C."""

import math
import struct

from tvm import tirx

from topi.tir import Expr, Stmt, dtype_of, rewrite


def with_exact_constants(body: Stmt) -> Stmt:
    def in_kernel(loop: tirx.For) -> Stmt:
        is_kernel = (
            loop.thread_binding is not None and loop.thread_binding.thread_tag == "blockIdx.x"
        )
        return rewrite(loop, tirx.FloatImm, _by_its_bits) if is_kernel else loop

    return rewrite(body, tirx.For, in_kernel)


def _by_its_bits(number: tirx.FloatImm) -> Expr:
    """Returns `number` as a cast from its bits, if TVM would print it wrongly.

    TVM prints a bfloat16 infinity as `inff`, and a float64 to 15 decimal places.
    """
    dtype, value = dtype_of(number), float(number.value)
    if dtype == "bfloat16" and not math.isfinite(value):
        bits = tirx.const(*struct.unpack("i", struct.pack("f", value)), "int32")
        return tirx.Cast(dtype, tirx.call_pure_extern("float32", "__int_as_float", bits))
    if dtype == "float64" and math.isfinite(value) and float(f"{value:.15f}") != value:
        bits = tirx.const(*struct.unpack("q", struct.pack("d", value)), "int64")
        return tirx.call_pure_extern(dtype, "__longlong_as_double", bits)
    return number
