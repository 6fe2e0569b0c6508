"""Branches, loops, sequences and optionals. All but a branch are resolved during import."""

from collections.abc import Sequence
from functools import partial
from itertools import islice, zip_longest
from typing import Any, cast

import numpy as np
from tvm import relax

from topi import tir

from ._bags import RowSequence, as_bags
from ._graph import OnnxGraph
from ._registry import Use, apply, converts
from ._scopes import Subgraph
from ._shapes import pieces, reshaped, stacked
from ._values import (
    Value,
    axis_in,
    constant_ints,
    dtype_of,
    is_constant,
    rank_of,
    replaced,
    shape_of,
)

_MAX_UNROLLED = 32  # each iteration has kernels of its own to compile


@converts("If")
def _if(
    graph: OnnxGraph, condition: Value, then_branch: Subgraph, else_branch: Subgraph
) -> tuple[Value, ...]:
    if is_constant(condition):
        return (then_branch if graph.entry(condition) else else_branch)()
    test = graph.tensor(reshaped(graph, condition, []))
    nesting: list[list[int | None]] = []  # each result's length, where it is a sequence

    def flat(branch: Subgraph) -> list[Value]:
        results = branch()
        nesting.append([len(x) if isinstance(x, list) else None for x in results])
        return [y for x in results for y in (x if isinstance(x, list) else [x])]

    sides = [graph.branch(partial(flat, branch)) for branch in (then_branch, else_branch)]
    if nesting[0] != nesting[1]:
        raise NotImplementedError("the branches give sequences of different lengths")
    types = [_common_type(*pair) for pair in zip(*(x.body.fields for x in sides), strict=True)]
    results = graph.builder.emit(relax.If(test, *sides))
    fields = (graph.builder.emit(relax.TupleGetItem(results, k)) for k in range(len(types)))
    named = (graph.emit(graph.builder.match_cast(*x)) for x in zip(fields, types, strict=True))
    return tuple(next(named) if n is None else list(islice(named, n)) for n in nesting[0])


def _common_type(first: Value, second: Value) -> relax.TensorType:
    if (rank_of(first), dtype_of(first)) != (rank_of(second), dtype_of(second)):
        raise NotImplementedError("the branches give results of different ranks or types")
    pairs = zip(first.ty.shape.values, second.ty.shape.values, strict=True)
    shape = [a if tir.equal(a, b) else tir.variable("length") for a, b in pairs]
    return relax.TensorType(shape, dtype_of(first))


@converts("Loop")
def _loop(
    graph: OnnxGraph, trips: Value, condition: Value, *carried: Value, body: Subgraph
) -> tuple[Value, ...]:
    if (bags := as_bags(graph, trips, condition, carried, body)) is not None:
        return bags
    steps: list[Sequence[Value]] = []
    goes_on = np.array(True) if condition is None else condition
    while True:
        if not is_constant(goes_on) or not (trips is None or is_constant(trips)):
            raise NotImplementedError(
                "the number of turns must be a constant, unless the loop is an embedding bag"
            )
        if not goes_on.item() or (trips is not None and len(steps) >= trips.item()):
            return *carried, *_scanned(graph, steps, len(body.proto.output) - 1 - len(carried))
        if len(steps) == _MAX_UNROLLED:
            raise NotImplementedError(f"a loop of over {_MAX_UNROLLED} turns is not unrolled")
        again, *results = body(np.array(len(steps)), goes_on, *carried)
        goes_on = goes_on if condition is None else again
        carried = tuple(results[: len(carried)])
        steps.append(results[len(carried) :])


@converts("Scan")
def _scan(
    graph: OnnxGraph,
    *inputs: Value,
    use: Use,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Value, ...]:
    if use.opset < 9:
        raise NotImplementedError("the form of opset 8 is not supported")
    carried, scanned = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:]
    sources = list(zip_longest(scanned, scan_input_axes, scan_input_directions, fillvalue=0))
    turns, *others = (shape_of(x)[axis] for x, axis, _ in sources)
    if not isinstance(turns, int) or turns > _MAX_UNROLLED:
        raise NotImplementedError(f"the number of turns must be a constant up to {_MAX_UNROLLED}")
    for length in others:
        graph.require_equal(length, turns)
    steps = []
    for turn in range(turns):
        slices = (
            apply(graph, "Gather", x, np.array(~turn if back else turn), axis=axis)
            for x, axis, back in sources
        )
        results = body(*carried, *slices)
        carried = results[: len(carried)]
        steps.append(results[len(carried) :])
    count = len(body.proto.output) - len(carried)
    return *carried, *_scanned(graph, steps, count, scan_output_axes, scan_output_directions)


def _scanned(
    graph: OnnxGraph,
    steps: Sequence[Sequence[Value]],
    count: int,
    axes: Sequence[int] = (),
    backwards: Sequence[int] = (),
) -> list[Value]:
    if count and not steps:
        raise NotImplementedError("a loop of no turns has results of no known shape")
    columns = zip_longest(zip(*steps, strict=True), axes, backwards, fillvalue=0)
    return [stacked(graph, cast(Any, x)[:: -1 if back else 1], axis) for x, axis, back in columns]


@converts("SequenceEmpty")
def _sequence_empty(graph: OnnxGraph, dtype: int = 1) -> Value:
    return []


@converts("SequenceConstruct")
def _sequence_construct(graph: OnnxGraph, *tensors: Value) -> Value:
    return list(tensors)


@converts("SequenceLength")
def _sequence_length(graph: OnnxGraph, sequence: list[Value]) -> Value:
    return np.array(len(_listed(sequence)))


def _listed(sequence: Value) -> list[Value]:
    if not isinstance(sequence, list):
        raise NotImplementedError("a sequence must have a length that is known during import")
    return sequence


def _position(position: Value, sequence: list[Value], extra: int = 0) -> int:
    (place,), count = constant_ints("a position in a sequence", position), len(_listed(sequence))
    if not -count <= place < count + extra:
        raise ValueError(f"position {place} is out of range for a sequence of {count}")
    return place + count * (place < 0)


@converts("SequenceAt")
def _sequence_at(graph: OnnxGraph, sequence: list[Value], position: Value) -> Value:
    return sequence[_position(position, sequence)]


@converts("SequenceInsert")
def _sequence_insert(
    graph: OnnxGraph, sequence: list[Value], x: Value, position: Value = None
) -> Value:
    place = _position(len(_listed(sequence)) if position is None else position, sequence, extra=1)
    return [*sequence[:place], x, *sequence[place:]]


@converts("SequenceErase")
def _sequence_erase(graph: OnnxGraph, sequence: list[Value], position: Value = None) -> Value:
    return replaced(sequence, _position(-1 if position is None else position, sequence))


@converts("ConcatFromSequence")
def _concat_from_sequence(graph: OnnxGraph, sequence: Value, axis: int, new_axis: int = 0) -> Value:
    if isinstance(sequence, RowSequence) and (axis, new_axis) == (0, 0):
        return sequence.joined
    parts = _listed(sequence)
    return stacked(graph, parts, axis) if new_axis else apply(graph, "Concat", *parts, axis=axis)


@converts("SplitToSequence")
def _split_to_sequence(
    graph: OnnxGraph, x: Value, split: Value = None, axis: int = 0, keepdims: int = 1
) -> Value:
    axis, own = axis_in(axis, rank_of(x)), shape_of(x)
    if split is not None and rank_of(split):
        return pieces(graph, x, axis, graph.entries(split))
    if not isinstance(length := own[axis], int):
        raise NotImplementedError("the number of pieces must be known during import")
    (size,) = [1] if split is None else constant_ints("split", split)
    parts = pieces(graph, x, axis, [min(size, length - k) for k in range(0, length, size)])
    squeezes = split is None and not keepdims
    return [reshaped(graph, part, replaced(own, axis)) for part in parts] if squeezes else parts


@converts("Optional")
def _optional(graph: OnnxGraph, x: Value = None, type: Any = None) -> Value:
    return x


@converts("OptionalHasElement")
def _optional_has_element(graph: OnnxGraph, x: Value = None) -> Value:
    return np.array(x is not None)


@converts("OptionalGetElement")
def _optional_get_element(graph: OnnxGraph, x: Value) -> Value:
    if x is None:
        raise ValueError("the optional is empty")
    return x
