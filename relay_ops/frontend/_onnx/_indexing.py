"""Converters for ONNX's indexing operators, and for those that compute indices."""

from functools import partial

import numpy as np
from tvm import tirx

from topi import tir
from topi.compute import MAX_AXIS_LENGTH
from topi.tir import Coords, Expr, i64, product

from ... import _operators as ours
from ..._scans import running, top
from .. import _tensors as tensors
from .._tensors import pick, select
from ._elementwise import cast
from ._graph import OnnxGraph
from ._registry import apply, converts
from ._shapes import FIRST, reshaped, strided
from ._values import Value, axis_in, dtype_of, is_constant, rank_of, replaced, shape_of


@converts("Gather", moves=FIRST)
def _gather(graph: OnnxGraph, data: Value, indices: Value, axis: int = 0) -> Value:
    if is_constant(indices) and not indices.ndim:  # a row that is known to exist needs no check
        axis = axis_in(axis, rank_of(data))
        if graph.proves(i64(shape_of(data)[axis]) > max(indices.item(), ~indices.item())):
            return graph.op(ours.index, data, (*[slice(None)] * axis, indices.item()))
    return graph.op(ours.take, data, graph.tensor(indices), axis, "raise")


@converts("GatherElements")
def _gather_elements(graph: OnnxGraph, data: Value, indices: Value, axis: int = 0) -> Value:
    return graph.op(ours.gather_elements, data, graph.tensor(indices), axis)


@converts("GatherND", moves=FIRST)
def _gather_nd(graph: OnnxGraph, data: Value, indices: Value, batch_dims: int = 0) -> Value:
    return graph.op(ours.gather_nd, data, graph.tensor(indices), batch_dims)


@converts("Scatter", "ScatterElements")
def _scatter_elements(
    graph: OnnxGraph,
    data: Value,
    indices: Value,
    updates: Value,
    axis: int = 0,
    reduction: str = "none",
) -> Value:
    operands = graph.tensor(indices), graph.tensor(updates)
    return graph.op(
        ours.scatter_elements, data, *operands, axis, reduction.replace("none", "update")
    )


@converts("ScatterND")
def _scatter_nd(
    graph: OnnxGraph, data: Value, indices: Value, updates: Value, reduction: str = "none"
) -> Value:
    operands = graph.tensor(indices), graph.tensor(updates)
    return graph.op(ours.scatter_nd, data, *operands, reduction.replace("none", "update"))


@converts("TensorScatter")
def _tensor_scatter(
    graph: OnnxGraph,
    cache: Value,
    update: Value,
    starts: Value = None,
    axis: int = -2,
    mode: str = "linear",
) -> Value:
    axis, room = axis_in(axis, rank_of(cache)), shape_of(cache)
    shape = replaced(room, axis, shape_of(update)[axis])
    graph.require_between(shape[axis], 0, room[axis], "the update is longer than the cache")
    update = graph.tensor(graph.agree(update, shape))
    starts = None if starts is None else graph.agree(starts, room[:1])

    def place(at: Coords) -> Expr:
        start = i64(0) if starts is None else graph.load(starts, at[:1])
        check = graph.requirement(start, 0, MAX_AXIS_LENGTH, "a write index is out of range")
        return tir.guarded(check.marker(), start + at[axis], i64(0))

    places, how = graph.compute(shape, place), "wrap" if mode == "circular" else "strict"
    return graph.emit(ours.scatter_elements(graph.tensor(cache), places, update, axis, mode=how))


@converts("ReverseSequence")
def _reverse_sequence(
    graph: OnnxGraph, x: Value, lengths: Value, batch_axis: int = 1, time_axis: int = 0
) -> Value:
    own = shape_of(x)
    if {batch_axis, time_axis} != {0, 1} or len(own) < 2:
        raise ValueError("batch_axis and time_axis must be the first two axes, in either order")
    lengths = graph.agree(lengths, [own[batch_axis]])

    def element(at: Coords) -> Expr:
        length, time = i64(graph.load(lengths, [at[batch_axis]])), at[time_axis]
        check = graph.requirement(length, 0, own[time_axis], "a sequence's length is out of range")
        source = tir.guarded(check.marker(), select(time < length, length - 1 - time, time), time)
        return graph.load(x, replaced(at, time_axis, source))

    return graph.compute(own, element)


@converts("NonZero")
def _non_zero(graph: OnnxGraph, x: Value) -> Value:
    return tensors.nonzero(graph, graph.tensor(cast(graph, x, "bool")), 0)


@converts("Compress")
def _compress(graph: OnnxGraph, x: Value, condition: Value, axis: int | None = None) -> Value:
    if axis is None:
        x, axis = reshaped(graph, x, [product(shape_of(x))]), 0
    return apply(graph, "Gather", x, graph.positions(graph.tensor(condition)), axis=axis)


@converts("TopK")
def _top_k(
    graph: OnnxGraph, x: Value, k: Value, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Value, ...]:
    (count,) = graph.lengths([graph.entry(k)])
    return top(graph.builder, graph.tensor(x), axis_in(axis, rank_of(x)), bool(largest), count)


def _running(combiner: str) -> object:
    def convert(
        graph: OnnxGraph, x: Value, axis: Value, exclusive: int = 0, reverse: int = 0
    ) -> Value:
        def along(axis: int) -> Value:
            length = shape_of(x)[axis]
            order = {axis: (i64(length) - 1, -1, length)} if reverse else {}
            source = graph.tensor(strided(graph, x, order))
            totals = running(graph.builder, source, axis, combiner, dtype_of(x), bool(exclusive))
            return strided(graph, totals, order)

        if is_constant(axis):
            return along(axis_in(graph.entry(axis), rank_of(x)))
        chosen, rank = i64(graph.entry(axis)), rank_of(x)
        graph.require_between(chosen, -rank, rank - 1, "an axis is out of range")
        every = [along(k) for k in range(rank)]
        return graph.compute(
            shape_of(x), lambda at: pick(chosen % rank, [graph.load(y, at) for y in every])
        )

    return convert


converts("CumSum")(_running("add"))
converts("CumProd")(_running("mul"))


@converts("Unique")
def _unique(
    graph: OnnxGraph, x: Value, axis: int | None = None, sorted: int = 1
) -> tuple[Value, ...]:
    """Sorts the slices, and keeps the first of each run of equal ones."""
    if axis is None:
        x, axis = reshaped(graph, x, [product(shape_of(x))]), 0
    axis = axis_in(axis, rank_of(x))

    def gather(values: Value, positions: Value, axis: int = 0) -> Value:
        return apply(graph, "Gather", values, positions, axis=axis)

    def argsort(keys: Value) -> Value:
        return top(graph.builder, keys, 0, False, shape_of(keys)[0])[1]

    length = shape_of(x)[axis]
    order, begins = _runs(graph, reshaped(graph, _sort_keys(graph, x, axis), [length]))
    starts = graph.positions(begins)
    (count,) = shape_of(starts)

    def run_length(at: Coords) -> Expr:
        end = tir.guarded(at[0] + 1 < count, graph.load(starts, [at[0] + 1]), i64(length))
        return end - graph.load(starts, at)

    firsts, counts = gather(order, starts), graph.compute([count], run_length)
    runs = running(graph.builder, begins, 0, "add", "int64")
    inverse = apply(graph, "Sub", gather(runs, argsort(order)), np.array(1))
    if not sorted:
        as_met = argsort(firsts)
        firsts, counts = gather(firsts, as_met), gather(counts, as_met)
        inverse = gather(argsort(as_met), inverse)
    return gather(x, firsts, axis), firsts, inverse, counts


def _runs(graph: OnnxGraph, keys: Value) -> tuple[Value, Value]:
    """Returns the order that sorts each column, and a mask of where runs of equal keys begin."""
    ordered, order = top(graph.builder, graph.tensor(keys), 0, False, shape_of(keys)[0])

    def begins_run(at: Coords) -> Expr:
        before = graph.load(ordered, [tirx.max(at[0] - 1, 0), *at[1:]])
        return select(graph.load(ordered, at).equal(before), at[0].equal(0), tir.TRUE)

    return order, graph.compute(shape_of(keys), begins_run)


def _sort_keys(graph: OnnxGraph, x: Value, axis: int) -> Value:
    """Returns one key for each slice along `axis`, such that the keys sort as the slices do.

    Each round replaces pairs of columns by their combined ranks, until one column is left.
    """
    length, others = shape_of(x)[axis], replaced(shape_of(x), axis)
    if not isinstance(width := tir.static(product(others)), int):
        raise NotImplementedError("the slices along axis must have a static size")
    if not width:
        return graph.compute([length], lambda at: i64(0))

    def element(at: Coords) -> Expr:
        cell = tir.unravel_index(at[1], others)
        return graph.load(x, [*cell[:axis], at[0], *cell[axis:]])

    def pair(ranks: Value, at: Coords) -> Expr:
        last = shape_of(ranks)[1] - 1
        high, low = (graph.load(ranks, [at[0], tirx.min(2 * at[1] + k, last)]) for k in (0, 1))
        return high * (i64(length) + 1) + low

    keys = graph.compute([length, width], element)
    while width > 1:
        (order, begins), width = _runs(graph, keys), (width + 1) // 2
        in_order = running(graph.builder, begins, 0, "add", "int64")
        ranks = apply(graph, "ScatterElements", order, order, in_order)
        keys = graph.compute([length, width], partial(pair, ranks))
    return keys
