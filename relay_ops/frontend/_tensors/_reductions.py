"""Reductions. Sums and means accumulate in a wide type, as in PyTorch."""

from collections.abc import Sequence

from tvm import relax, te

from topi.compute import reducer
from topi.spec import accumulator, is_float, product
from topi.tir import Expr, i64, identity

from ..._kernels import Pattern
from ..._nodes import Node, shape_of
from ._elementwise import apply, cast, full, scalar, wide_type
from ._graph import Graph, dtype_of
from ._layout import is_empty

# A running float32 sum of this many terms can be wrong in its fifth digit.
_MAX_FLOAT32_TERMS = 4096


def _total(graph: Graph, kind: str, a: Node, axes: Sequence[int]) -> Node:
    shape, dtype = shape_of(a), wide_type(dtype_of(a))
    if is_empty(shape):
        kept = [dim for axis, dim in enumerate(shape) if axis not in axes]
        return full(graph, kept, int(kind == "prod"), dtype)
    count = product(shape[axis] for axis in axes)
    if kind == "sum" and is_float(dtype):
        dtype = dtype if isinstance(count, int) and count <= _MAX_FLOAT32_TERMS else "float64"
    wide = cast(graph, a, dtype)
    return graph.emit(getattr(relax.op, kind)(wide, list(axes))) if axes else wide


def reduce(graph: Graph, kind: str, a: Node, axes: Sequence[int]) -> Node:
    """Returns the "sum" or the "prod" over `axes`, in the type of `a`."""
    return cast(graph, _total(graph, kind, a, axes), dtype_of(a))


def mean(graph: Graph, a: Node, axes: Sequence[int]) -> Node:
    total = _total(graph, "sum", a, axes)
    count = scalar(graph, product(shape_of(a)[axis] for axis in axes), dtype_of(total))
    return cast(graph, apply(graph, "divide", total, count), dtype_of(a))


def folded(graph: Graph, combiner: str, a: Node, axes: Sequence[int], keep: bool = False) -> Node:
    """Reduces `axes` by "max", "min", "mul" or "add". NaN propagates, and integers wrap.

    With `keep`, the axes stay with length 1. TVM's own max and min skip NaN, and start from a
    finite float.
    """
    own, dtype = shape_of(a), dtype_of(a)
    shape = [1 if k in axes else dim for k, dim in enumerate(own) if keep or k not in axes]
    if not axes:
        return a
    if is_empty([own[axis] for axis in axes]):
        return graph.compute(shape, lambda at: identity(combiner, dtype))
    wide = cast(graph, a, accumulator(dtype))
    over = {axis: te.reduce_axis((i64(0), i64(own[axis]))) for axis in axes}

    def total(*at: Expr) -> Expr:
        rest = iter(x for k, x in enumerate(at) if not (keep and k in axes))
        source = [over[k].var if k in axes else next(rest) for k in range(len(own))]
        return reducer(combiner)(graph.load(wide, source), list(over.values()))

    result = graph.kernel(te.compute(list(map(i64, shape)), total, combiner), Pattern.REDUCTION)
    return cast(graph, result, dtype)


def require_members(graph: Graph, a: Node, axes: Sequence[int]) -> None:
    for axis in axes:
        graph.require(i64(shape_of(a)[axis]) > 0, "an empty axis has no maximum or minimum")
