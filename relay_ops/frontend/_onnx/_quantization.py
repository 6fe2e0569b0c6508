"""Linear quantisation to 8-bit and wider integers."""

from collections.abc import Callable

import numpy as np
from tvm import tirx

from topi import spec
from topi.tir import Coords, Expr, i64

from ._elementwise import number, wide
from ._graph import OnnxGraph
from ._registry import converts
from ._values import Value, axis_in, dtype_named, dtype_of, rank_of, replaced, shape_of


def _parameter(
    graph: OnnxGraph, value: Value, x: Value, axis: int, block: int
) -> Callable[[Coords], Expr]:
    """Returns a reader of a scale or a zero point, which is per tensor, per axis or per block."""
    if value is None:
        return lambda at: i64(0)
    if not block and spec.is_one(spec.product(shape_of(value))):
        return lambda at: graph.load(value, [i64(0)] * rank_of(value))
    axis, own = axis_in(axis, rank_of(x)), shape_of(x)
    if not block:
        value = graph.agree(value, [own[axis]])
        return lambda at: graph.load(value, [at[axis]])
    value = graph.agree(
        value, graph.lengths(replaced(own, axis, (i64(own[axis]) + block - 1) // block))
    )
    return lambda at: graph.load(value, replaced(at, axis, at[axis] // block))


@converts("QuantizeLinear")
def _quantize_linear(
    graph: OnnxGraph,
    x: Value,
    scale: Value,
    zero: Value = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = (
        dtype_named(output_dtype) if output_dtype else "uint8" if zero is None else dtype_of(zero)
    )
    real, limits = dtype_named(precision) if precision else dtype_of(scale), np.iinfo(dtype)
    step, offset = (_parameter(graph, y, x, axis, block_size) for y in (scale, zero))

    def element(at: Coords) -> Expr:
        steps = tirx.nearbyint(wide(graph.load(x, at).astype(real) / step(at).astype(real)))
        moved = steps + offset(at).astype(spec.accumulator(real))
        return tirx.min(
            tirx.max(moved, number(limits.min, moved)), number(limits.max, moved)
        ).astype(dtype)

    return graph.compute(shape_of(x), element)


@converts("DequantizeLinear")
def _dequantize_linear(
    graph: OnnxGraph,
    x: Value,
    scale: Value,
    zero: Value = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    dtype = dtype_named(output_dtype) if output_dtype else dtype_of(scale)
    return graph.compute(shape_of(x), dequantizer(graph, x, scale, zero, axis, block_size, dtype))


def dequantizer(
    graph: OnnxGraph, x: Value, scale: Value, zero: Value, axis: int, block: int, dtype: str
) -> Callable[[Coords], Expr]:
    step, offset = (_parameter(graph, y, x, axis, block) for y in (scale, zero))

    def element(at: Coords) -> Expr:
        steps = (i64(graph.load(x, at)) - i64(offset(at))).astype("float32")
        return (steps * step(at).astype("float32")).astype(dtype)

    return element
