"""Reductions along axes."""

import operator
from collections.abc import Callable
from functools import partial, reduce

from tvm import relax, tirx

from topi import tir
from topi.spec import accumulator, is_float
from topi.tir import Expr, product

from .. import _tensors as tensors
from .._tensors import select
from ._elementwise import cast, mapped
from ._graph import OnnxGraph
from ._registry import apply, converts
from ._shapes import marked_axes, reshaped, without_axes
from ._values import (
    Value,
    axis_in,
    dtype_of,
    from_entries,
    is_symbolic,
    rank_of,
    replaced,
    shape_of,
)

Reduction = Callable[[OnnxGraph, Value, list[int]], Value]  # reduced axes stay, with length 1
_ON_LENGTHS = {"add": operator.add, "mul": operator.mul, "max": tirx.max, "min": tirx.min}


def combined(combiner: str, graph: OnnxGraph, x: Value, axes: list[int]) -> Value:
    own, dtype = shape_of(x), dtype_of(x)
    shape = [1 if axis in axes else dim for axis, dim in enumerate(own)]
    if not axes:
        return x
    if is_symbolic(x) and len(axes) == len(own) and dtype != "bool":
        return from_entries([graph.simplify(reduce(_ON_LENGTHS[combiner], x.flat))], shape, dtype)
    if combiner == "add" and not tensors.is_empty([own[axis] for axis in axes]):
        return graph.op(relax.op.sum, x, axes, True)
    return tensors.folded(graph, combiner, graph.tensor(x), axes, keep=True)


summed = partial(combined, "add")


def averaged(graph: OnnxGraph, x: Value, axes: list[int]) -> Value:
    if is_float(dtype_of(x)):
        return graph.op(relax.op.mean, x, axes, True) if axes else x
    count = from_entries([tir.static(product(shape_of(x)[axis] for axis in axes))], [])
    return cast(
        graph, apply(graph, "Div", summed(graph, cast(graph, x, "int64"), axes), count), dtype_of(x)
    )


def _sum_of_squares(graph: OnnxGraph, x: Value, axes: list[int]) -> Value:
    return summed(graph, apply(graph, "Mul", x, x), axes)


def _log_sum_exp(graph: OnnxGraph, x: Value, axes: list[int]) -> Value:
    def if_finite(peak: Expr) -> Expr:
        return select(tirx.isfinite(peak), peak, tir.constant(0, dtype_of(x)))

    shift = mapped(graph, if_finite, combined("max", graph, x, axes))
    total = summed(graph, apply(graph, "Exp", apply(graph, "Sub", x, shift)), axes)
    return apply(graph, "Add", apply(graph, "Log", total), shift)


def _in_floats(reduction: Reduction) -> Reduction:
    def widened(graph: OnnxGraph, x: Value, axes: list[int]) -> Value:
        real = accumulator(dtype_of(x)) if is_float(dtype_of(x)) else "float64"
        return cast(graph, reduction(graph, cast(graph, x, real), axes), dtype_of(x))

    return widened


def _reduce(
    reduction: Reduction,
    graph: OnnxGraph,
    x: Value,
    axes: Value = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    own = shape_of(x)
    if axes is None or not graph.entries(axes):
        axes = [] if noop_with_empty_axes else list(range(len(own)))
    marks = marked_axes(graph, axes, len(own))
    kept = [select(mark, 1, dim) for mark, dim in zip(marks, own, strict=True)]
    if all(isinstance(mark, tirx.IntImm) for mark in marks):
        result = reduction(graph, x, [axis for axis, mark in enumerate(marks) if int(mark)])
    else:  # the axes are dynamic: split each into a kept and a reduced axis, one of length 1
        gone = [select(mark, dim, 1) for mark, dim in zip(marks, own, strict=True)]
        x = reshaped(graph, x, [dim for pair in zip(kept, gone, strict=True) for dim in pair])
        result = reduction(graph, x, list(range(1, 2 * len(own), 2)))
    shape = kept if keepdims else without_axes(graph, own, marks, len(graph.entries(axes)))
    if is_symbolic(result):
        return result.reshape([int(graph.simplify(dim)) for dim in shape])
    return reshaped(graph, result, shape)


REDUCTIONS: dict[str, Reduction] = {
    "Sum": summed,
    "Prod": partial(combined, "mul"),
    "Max": partial(combined, "max"),
    "Min": partial(combined, "min"),
    "Mean": averaged,
    "SumSquare": _sum_of_squares,
    "L1": lambda graph, x, axes: summed(graph, apply(graph, "Abs", x), axes),
    "L2": _in_floats(lambda graph, x, axes: apply(graph, "Sqrt", _sum_of_squares(graph, x, axes))),
    "LogSum": _in_floats(lambda graph, x, axes: apply(graph, "Log", summed(graph, x, axes))),
    "LogSumExp": _in_floats(_log_sum_exp),
}
for _name, _reduction in REDUCTIONS.items():
    converts(f"Reduce{_name}")(partial(_reduce, _reduction))


def _arg_extreme(
    combiner: str,
    graph: OnnxGraph,
    x: Value,
    axis: int = 0,
    keepdims: int = 1,
    select_last_index: int = 0,
) -> Value:
    axis, own = axis_in(axis, rank_of(x)), shape_of(x)
    tensors.require_members(graph, x := graph.tensor(x), [axis])
    found = tensors.arg_extreme(graph, combiner, x, axis, bool(select_last_index))
    return reshaped(graph, found, replaced(own, axis, 1)) if keepdims else found


converts("ArgMax")(partial(_arg_extreme, "max"))
converts("ArgMin")(partial(_arg_extreme, "min"))
