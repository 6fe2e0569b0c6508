"""Functions that only move elements."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import relax

from topi.spec import Dim, product
from topi.tir import Coords, Expr, all_of, guarded, i64, is_constant, unravel_index

from ..._kernels import Pattern
from ..._nodes import Node, shape_of
from ._elementwise import full, scalar
from ._graph import Element, Graph, dtype_of, pick


def _has(graph: Graph, a: Node, shape: Sequence[Dim]) -> bool:
    return a.ty.ndim == len(shape) and all(map(graph.same, shape_of(a), shape))


def is_empty(shape: Sequence[Dim]) -> bool:
    return any(is_constant(dim, 0) for dim in shape)


def reshape(graph: Graph, a: Node, shape: Sequence[Dim]) -> Node:
    if _has(graph, a, shape):
        return a
    problem = "the new shape holds another number of elements ({}, not {})"
    graph.require_equal(product(shape), product(shape_of(a)), problem)
    if is_empty(shape):
        return full(graph, shape, 0, dtype_of(a))
    return graph.emit(relax.op.reshape(a, relax.ShapeExpr([i64(dim) for dim in shape])))


def permute(graph: Graph, a: Node, axes: Sequence[int]) -> Node:
    order = [axis % a.ty.ndim for axis in axes]
    return a if order == sorted(order) else graph.emit(relax.op.permute_dims(a, order))


def broadcast_to(graph: Graph, a: Node, shape: Sequence[Dim]) -> Node:
    fitted = graph.fit(a, shape)
    if _has(graph, fitted, shape):
        return fitted
    return graph.emit(relax.op.broadcast_to(fitted, [i64(dim) for dim in shape]))


def concat(graph: Graph, parts: Sequence[Node], axis: int) -> Node:
    kept = [x for x in parts if not is_constant(shape_of(x)[axis], 0)] or parts[:1]
    columns = zip(*map(shape_of, kept), strict=True)
    common = [min(dims, key=lambda dim: not isinstance(dim, int)) for dims in columns]
    agreed = [
        graph.agree(x, [*common[:axis], shape_of(x)[axis], *common[axis + 1 :]]) for x in kept
    ]
    return graph.emit(relax.op.concat(agreed, axis)) if len(kept) > 1 else kept[0]


def remap(
    graph: Graph, name: str, a: Node, shape: Sequence[Dim], source: Callable[[Coords], Coords]
) -> Node:
    """Returns the elements of `a` at `source(coords)`, which must be in bounds."""
    return graph.compute(shape, lambda at: graph.load(a, source(at)), name, Pattern.INJECTIVE)


def pad(graph: Graph, a: Node, widths: Sequence[tuple[Dim, Dim]], number: Any) -> Node:
    """Pads each axis of `a` on both sides with `number`. A negative width crops."""
    if all(is_constant(width, 0) for pair in widths for width in pair):
        return a
    own = shape_of(a)
    shape = [graph.simplify(dim + x + y) for dim, (x, y) in zip(own, widths, strict=True)]
    if is_empty(own):
        return full(graph, shape, number, dtype_of(a))
    fill = scalar(graph, number, dtype_of(a))
    return graph.compute(shape, padded(graph, a, widths, fill), "pad", Pattern.INJECTIVE)


def padded(graph: Graph, a: Node, widths: Sequence[tuple[Dim, Dim]], fill: Node) -> Element:
    """Returns a function that reads `a` as if it were padded with the one element of `fill`."""
    own = graph.shape_of(a)
    axes = [k for k, pair in enumerate(widths) if not all(graph.same(x, 0) for x in pair)]

    def element(at: Coords) -> Expr:
        source = [coord - i64(start) for coord, (start, _) in zip(at, widths, strict=True)]
        inside = all_of(x for k in axes for x in (source[k] >= 0, source[k] < i64(own[k])))
        outside = graph.load(fill, [i64(0)] * len(graph.shape_of(fill)))
        return guarded(inside, graph.load(a, source), outside)

    return element


def nonzero(graph: Graph, mask: Node, axis: int) -> Node:
    """Returns the coordinates of a mask's true elements: a row each if `axis` is 1, or a column."""
    flat, own = graph.positions(mask), shape_of(mask)

    def coordinate(at: Coords) -> Expr:
        return pick(at[axis], unravel_index(graph.load(flat, [at[1 - axis]]), own) or [0])

    shape = [*shape_of(flat), len(own)]
    return graph.compute(shape if axis else shape[::-1], coordinate, "nonzero", Pattern.INJECTIVE)


def windows(graph: Graph, a: Node, axis: int, size: Dim, step: Dim, dilation: int = 1) -> Node:
    """Returns the sliding windows along `axis`. Each window lies along a new last axis."""
    shape, span = list(shape_of(a)), (size - 1) * dilation + 1
    problem = "a window of {} does not fit an axis of length {}"
    graph.require(i64(span) <= i64(shape[axis]), problem, span, shape[axis])
    shape[axis] = graph.simplify((i64(shape[axis]) - span) // step + 1)

    def source(coords: Coords) -> Coords:
        *place, offset = coords
        place[axis] = place[axis] * i64(step) + offset * dilation
        return place

    return remap(graph, "windows", a, [*shape, size], source)
