"""Softmaxes and normalisations."""

from functools import partial
from typing import Any

import numpy as np
from tvm import relax, tirx

from topi import tir
from topi.spec import accumulator
from topi.tir import Expr, i64

from .._tensors import select
from ._elementwise import cast, mapped, wide
from ._graph import OnnxGraph
from ._reductions import REDUCTIONS, averaged, combined, summed
from ._registry import Use, apply, converts
from ._shapes import reshaped
from ._values import Value, axis_in, dtype_of, rank_of, shape_of


def _normalised(
    normalise: Any, graph: OnnxGraph, x: Value, axis: int | None = None, *, use: Use
) -> Value:
    if use.opset < 13:  # these opsets normalise over every axis from `axis` on
        rows = apply(graph, "Flatten", x, axis=1 if axis is None else axis)
        return reshaped(graph, _normalised(normalise, graph, rows, use=Use()), shape_of(x))
    axis = axis_in(-1 if axis is None else axis, rank_of(x))
    return cast(
        graph, normalise(graph, cast(graph, x, accumulator(dtype_of(x))), axis), dtype_of(x)
    )


def _log_softmax(graph: OnnxGraph, x: Value, axis: int) -> Value:
    """Leaves the largest term out of the sum and uses log1p, so results near 0 stay precise."""
    zero, one = (tir.constant(k, dtype_of(x)) for k in (0, 1))
    shifted = apply(graph, "Sub", x, combined("max", graph, x, [axis]))
    others, ties = (
        summed(graph, mapped(graph, term, shifted), [axis])
        for term in (
            lambda y: select(y.equal(zero), zero, tirx.exp(y)),
            lambda y: select(y.equal(zero), one, zero),
        )
    )
    total = mapped(graph, lambda a, b: a + (b - one), others, ties)
    return apply(graph, "Sub", shifted, apply(graph, "Log1p", total))


def _hardmax(graph: OnnxGraph, x: Value, axis: int) -> Value:
    winner = graph.reader(apply(graph, "ArgMax", x, axis=axis), shape_of(x))
    return graph.compute(
        shape_of(x), lambda at: i64(winner(at).equal(at[axis])).astype(dtype_of(x))
    )


for _name, _normalise in {
    "Softmax": lambda graph, x, axis: graph.op(relax.op.nn.softmax, x, axis),
    "LogSoftmax": _log_softmax,
    "Hardmax": _hardmax,
}.items():
    converts(_name)(partial(_normalised, _normalise))


@converts("LayerNormalization")
def _layer_normalization(
    graph: OnnxGraph,
    x: Value,
    scale: Value,
    bias: Value = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Value, ...]:
    mean, variance = _moments(graph, x, list(range(axis_in(axis, rank_of(x)), rank_of(x))))
    result, inverse = _standardised(graph, x, mean, variance, epsilon, scale, bias)
    return result, cast(graph, mean, "float32"), cast(graph, inverse, "float32")


def _moments(graph: OnnxGraph, x: Value, axes: list[int]) -> tuple[Value, Value]:
    """Returns the mean, and the variance computed from the deviations.

    ONNX's own function subtracts two large means, which loses precision.
    """
    x = cast(graph, x, accumulator(dtype_of(x)))
    mean = averaged(graph, x, axes)
    return mean, averaged(graph, mapped(graph, lambda a, b: (a - b) * (a - b), x, mean), axes)


def _standardised(
    graph: OnnxGraph,
    x: Value,
    mean: Value,
    variance: Value,
    epsilon: float,
    scale: Value,
    bias: Value,
) -> tuple[Value, Value]:
    """Returns `x` normalised, scaled and shifted, and the inverse of the standard deviation."""
    real = accumulator(dtype_of(x))
    inverse = mapped(
        graph, lambda v: 1 / tirx.sqrt(v.astype(real) + tir.constant(epsilon, real)), variance
    )

    def finish(*operands: Expr) -> Expr:
        value, mean, inverse, scale, *bias = (y.astype(real) for y in operands)
        return sum(bias, (value - mean) * inverse * scale).astype(dtype_of(x))

    terms = [x, mean, inverse, scale] + ([] if bias is None else [bias])
    return mapped(graph, finish, *terms), inverse


def _by_channel(graph: OnnxGraph, x: Value, *vectors: Value) -> list[Value]:
    shape = np.array([-1] + [1] * (rank_of(x) - 2))
    return [apply(graph, "Reshape", vector, shape) for vector in vectors]


@converts("InstanceNormalization")
def _instance_normalization(
    graph: OnnxGraph, x: Value, scale: Value, bias: Value, epsilon: float = 1e-5
) -> Value:
    moments = _moments(graph, x, list(range(2, rank_of(x))))
    return _standardised(graph, x, *moments, epsilon, *_by_channel(graph, x, scale, bias))[0]


@converts("BatchNormalization")
def _batch_normalization(
    graph: OnnxGraph,
    x: Value,
    *vectors: Value,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
    is_test: int = 1,
) -> Value:
    if not (spatial and is_test):
        raise NotImplementedError("only statistics by channel are supported")
    scale, bias, *kept = _by_channel(graph, x, *vectors)
    if not training_mode:
        return _standardised(graph, x, kept[0], kept[1], epsilon, scale, bias)[0]
    mean, variance = _moments(graph, x, [0, *range(2, rank_of(x))])

    def blend(old: Expr, new: Expr) -> Expr:
        return (wide(old) * momentum + new * (1 - momentum)).astype(tir.dtype_of(old))

    blended = (mapped(graph, blend, *pair) for pair in zip(kept, (mean, variance), strict=True))
    result, _ = _standardised(graph, x, mean, variance, epsilon, scale, bias)
    return result, *(reshaped(graph, y, shape_of(x)[1:2]) for y in blended)


@converts("LpNormalization")
def _lp_normalization(graph: OnnxGraph, x: Value, axis: int = -1, p: int = 2) -> Value:
    norm = REDUCTIONS[f"L{p}"](graph, x, [axis_in(axis, rank_of(x))])
    return mapped(
        graph, lambda a, n: select(n.equal(tir.constant(0, dtype_of(x))), n, a / n), x, norm
    )
