"""Operators that make tensors or rearrange them. Their lengths may be numbers, symbols or data."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tvm import relax, tirx

from topi import spec, tir
from topi.compute import MAX_AXIS_LENGTH
from topi.spec import Dim, is_float, is_one
from topi.tir import Coords, Expr, any_of, i64, product

from .. import _tensors as tensors
from .._tensors import pick, select
from ._elementwise import wide
from ._graph import OnnxGraph
from ._registry import Use, apply, converts
from ._values import (
    Value,
    axis_in,
    dtype_named,
    dtype_of,
    from_entries,
    rank_of,
    replaced,
    shape_of,
)

FIRST = slice(1)


@converts("Constant")
def _constant(
    graph: OnnxGraph,
    value: Value = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
) -> Value:
    for given in value_int, value_ints:
        value = value if given is None else np.array(given, np.int64)
    for real in value_float, value_floats:
        value = value if real is None else np.array(real, np.float32)
    if value is None:
        raise ValueError("it has no value")
    return value


@converts("Identity")
def _identity(graph: OnnxGraph, x: Value) -> Value:
    return x


@converts("Shape")
def _shape(graph: OnnxGraph, x: Value, start: int = 0, end: int | None = None) -> Value:
    return from_entries(shape_of(x)[start:end], [-1])


@converts("Size")
def _size(graph: OnnxGraph, x: Value) -> Value:
    return from_entries([graph.simplify(product(shape_of(x)))], [])


def reshaped(graph: OnnxGraph, x: Value, shape: Sequence[Dim]) -> Value:
    return tensors.reshape(graph, graph.tensor(x), graph.lengths(shape))


@converts("Reshape", moves=FIRST)
def _reshape(graph: OnnxGraph, x: Value, shape: Value, allowzero: int = 0) -> Value:
    own, wanted = shape_of(x), [i64(dim) for dim in graph.entries(shape)]
    for axis, (dim, old) in enumerate(zip(wanted, own, strict=False)):
        # A 0 copies the input's length, unless it is a symbolic length that is 0 at run time.
        if not allowzero and (tir.is_constant(dim, 0) or not graph.proves(dim >= 0)):
            wanted[axis] = i64(graph.simplify(select(dim.equal(0), old, dim)))
    is_open = [tir.constant(False, "bool") if graph.proves(x >= 0) else x.equal(-1) for x in wanted]
    given = [select(unknown, 1, dim) for unknown, dim in zip(is_open, wanted, strict=True)]
    rest = _quotient(graph, own, given) if not tir.is_constant(any_of(is_open), 0) else 0
    return reshaped(
        graph,
        x,
        [select(k, rest, n) for k, n in zip(is_open, wanted, strict=True)],
    )


def _quotient(graph: OnnxGraph, above: Sequence[Dim], below: Sequence[Dim]) -> Dim:
    """Returns the product of `above` over that of `below`, with common factors cancelled."""

    def factors(dim: Any) -> list[Expr]:
        return factors(dim.a) + factors(dim.b) if isinstance(dim, tirx.Mul) else [i64(dim)]

    left, divisors = [x for dim in above for x in factors(dim)], []
    for factor in (x for dim in below for x in factors(dim)):
        twin = next((k for k, x in enumerate(left) if graph.same(x, factor)), None)
        if twin is None:
            divisors.append(factor)
        else:
            del left[twin]
    return graph.simplify(product(left) // tirx.max(product(divisors), 1))


def marked_axes(graph: OnnxGraph, axes: Value, rank: int) -> list[Expr]:
    """Returns a condition for each axis, which holds if `axes` lists it."""
    listed = [i64(axis) for axis in graph.entries(axes)]
    for axis in listed:
        graph.require_between(axis, -rank, rank - 1, "an axis is out of range")
    return [any_of((x % rank).equal(axis) for x in listed) for axis in range(rank)]


def _count(marks: Sequence[Expr]) -> Expr:
    return sum(map(i64, marks), i64(0))


def without_axes(
    graph: OnnxGraph, shape: Sequence[Dim], marks: Sequence[Expr], count: int
) -> list[Dim]:
    graph.require_between(_count(marks), count, count, "an axis is listed twice")
    kept: list[Dim] = [i64(1)] * (len(shape) - count)
    for axis, (dim, mark) in enumerate(zip(shape, marks, strict=True)):
        place = select(mark, -1, axis - _count(marks[:axis]))
        kept = [select(place.equal(k), dim, old) for k, old in enumerate(kept)]
    return kept


@converts("Squeeze", moves=FIRST)
def _squeeze(graph: OnnxGraph, x: Value, axes: Value = None) -> Value:
    own = shape_of(x)
    if axes is None:
        axes = [axis for axis, dim in enumerate(own) if is_one(dim)]
        for dim in own:
            if not is_one(dim):
                problem = "without axes, a dynamic length of 1 would change the rank"
                graph.require_between(i64(i64(dim).equal(1)), 0, 0, problem)
    marks = marked_axes(graph, axes, len(own))
    x = graph.agree(x, graph.lengths([select(m, 1, n) for m, n in zip(marks, own, strict=True)]))
    return reshaped(graph, x, without_axes(graph, own, marks, len(graph.entries(axes))))


@converts("Unsqueeze", moves=FIRST)
def _unsqueeze(graph: OnnxGraph, x: Value, axes: Value) -> Value:
    own, count = shape_of(x), len(graph.entries(axes))
    marks = marked_axes(graph, axes, len(own) + count)
    graph.require_between(_count(marks), count, count, "an axis is listed twice")
    kept = [pick(axis - _count(marks[:axis]), [*own, 1]) for axis in range(len(marks))]
    return reshaped(graph, x, [select(m, 1, n) for m, n in zip(marks, kept, strict=True)])


@converts("Flatten", moves=FIRST)
def _flatten(graph: OnnxGraph, x: Value, axis: int = 1) -> Value:
    own = shape_of(x)
    axis = axis if axis == len(own) else axis_in(axis, len(own))
    return reshaped(graph, x, [product(own[:axis]), product(own[axis:])])


@converts("Transpose", moves=FIRST)
def _transpose(graph: OnnxGraph, x: Value, perm: list[int] | None = None) -> Value:
    return graph.op(relax.op.permute_dims, x, perm) if rank_of(x) else x


@converts("Expand", moves=FIRST)
def _expand(graph: OnnxGraph, x: Value, shape: Value) -> Value:
    own, wanted = shape_of(x), graph.entries(shape)
    for back in range(-min(len(own), len(wanted)), 0):
        if not graph.is_plain(wanted[back]) and not is_one(own[back]):  # it may be 1 at run time
            wanted[back] = select(wanted[back].equal(1), own[back], wanted[back])
    shape = graph.lengths(graph.broadcast([wanted, own]))
    is_same = len(own) == len(shape) and all(map(graph.same, own, shape))
    return x if is_same else graph.compute(shape, graph.reader(x, shape))


@converts("ConstantOfShape")
def _constant_of_shape(graph: OnnxGraph, shape: Value, value: Value = None) -> Value:
    fill = np.zeros((), np.float32) if value is None else value.reshape(())
    return graph.compute(graph.lengths(graph.entries(shape)), lambda at: graph.load(fill, []))


@converts("Tile", moves=FIRST)
def _tile(graph: OnnxGraph, x: Value, repeats: Value) -> Value:
    pairs = list(zip(shape_of(x), graph.entries(repeats), strict=True))

    def source(coord: Expr, dim: Dim, times: Dim) -> Expr:
        return coord if is_one(times) else coord % tirx.max(i64(dim), 1)

    return graph.compute(
        graph.lengths([i64(dim) * i64(times) for dim, times in pairs]),
        lambda at: graph.load(x, [source(k, *pair) for k, pair in zip(at, pairs, strict=True)]),
    )


@converts("Concat", moves=slice(None))
def _concat(graph: OnnxGraph, *inputs: Value, axis: int) -> Value:
    return tensors.concat(graph, list(map(graph.tensor, inputs)), axis_in(axis, rank_of(inputs[0])))


def strided(graph: OnnxGraph, x: Value, spans: Mapping[int, tuple[Dim, Dim, Dim]]) -> Value:
    """Returns a strided slice of `x`. `spans` maps an axis to its start, step and count."""
    own = shape_of(x)
    whole = [spans.get(axis, (0, 1, dim)) for axis, dim in enumerate(own)]
    shape = graph.lengths([count for *_, count in whole])
    if all(
        graph.same(a, 0) and graph.same(b, 1) and graph.same(c, n)
        for (a, b, c), n in zip(whole, own, strict=True)
    ):
        return x
    return graph.compute(
        shape,
        lambda at: graph.load(
            x, [i64(a) + k * i64(b) for k, (a, b, _) in zip(at, whole, strict=True)]
        ),
    )


@converts("Slice", moves=FIRST)
def _slice(
    graph: OnnxGraph, x: Value, starts: Value, ends: Value, axes: Value = None, steps: Value = None
) -> Value:
    own, count = shape_of(x), len(graph.entries(starts))
    listed = [i64(k) for k in (range(count) if axes is None else graph.entries(axes))]
    columns = [
        graph.entries(bound) for bound in (starts, ends, [1] * count if steps is None else steps)
    ]
    if any(len(column) != count for column in (listed, *columns)):
        raise ValueError("starts, ends, axes and steps differ in length")
    marks = marked_axes(graph, list(range(count)) if axes is None else axes, len(own))
    graph.require_between(_count(marks), count, count, "an axis is listed twice")
    spans = {}
    for axis, dim in enumerate(own):
        if not tir.is_constant(marks[axis], 0):
            bounds = [i64(0), i64(dim), i64(1)]
            for target, *given in zip(listed, *columns, strict=True):
                here = (target % len(own)).equal(axis)
                bounds = [
                    select(here, _clamped_bound(graph, new), old)
                    for new, old in zip(given, bounds, strict=True)
                ]
            spans[axis] = _span(graph, i64(dim), *bounds)
    return strided(graph, x, spans)


def _clamped_bound(graph: OnnxGraph, bound: Dim) -> Expr:
    """Clamps a slice's bound, unless it is made of lengths, so that sums cannot overflow."""
    if not isinstance(bound, int) and graph.is_plain(bound):
        return i64(bound)
    return tirx.max(tirx.min(i64(bound), MAX_AXIS_LENGTH), -MAX_AXIS_LENGTH)


def _span(
    graph: OnnxGraph, length: Expr, start: Expr, end: Expr, step: Expr
) -> tuple[Dim, Dim, Dim]:
    graph.require_between(tirx.abs(step), 1, MAX_AXIS_LENGTH, "a step cannot be 0")
    back = i64(step < 0)

    def clamped(bound: Expr, low: Expr) -> Expr:
        if tir.is_constant(bound, MAX_AXIS_LENGTH):
            return length - back
        counted = i64(graph.simplify(select(bound < 0, bound + length, bound)))
        return i64(graph.simplify(tirx.min(tirx.max(counted, low), length - back)))

    # Going backwards from before the beginning, ONNX takes the first element; NumPy takes none.
    first = clamped(start, i64(0))
    distance = (clamped(end, -back) - first) * (1 - 2 * back)
    stride = tirx.max(tirx.abs(step), 1)
    return first, graph.simplify(step), tirx.max((distance + stride - 1) // stride, 0)


@converts("Split", moves=FIRST)
def _split(
    graph: OnnxGraph,
    x: Value,
    split: Value = None,
    axis: int = 0,
    num_outputs: int = 0,
    *,
    use: Use,
) -> tuple[Value, ...]:
    axis = axis_in(axis, rank_of(x))
    length = i64(shape_of(x)[axis])
    if split is None:
        share = (length + use.outputs - 1) // use.outputs
        sizes = [share] * (use.outputs - 1)
        sizes.append(length - share * len(sizes) if num_outputs else share)
    else:
        sizes = [i64(size) for size in graph.entries(split)]
    return tuple(pieces(graph, x, axis, sizes))


def pieces(graph: OnnxGraph, x: Value, axis: int, sizes: Sequence[Dim]) -> list[Value]:
    sizes, length = graph.lengths(sizes), shape_of(x)[axis]
    graph.require_between(sum(map(i64, sizes), i64(0)), length, length, "the sizes do not add up")
    starts = [sum(map(i64, sizes[:k]), i64(0)) for k in range(len(sizes))]
    return [strided(graph, x, {axis: (a, 1, n)}) for a, n in zip(starts, sizes, strict=True)]


@converts("Pad")
def _pad(
    graph: OnnxGraph,
    x: Value,
    pads: Value,
    value: Value = None,
    axes: Value = None,
    mode: str = "constant",
) -> Value:
    own, amounts = [i64(dim) for dim in shape_of(x)], [i64(n) for n in graph.entries(pads)]
    axes = list(range(len(own))) if axes is None else axes
    listed, _ = [i64(k) for k in graph.entries(axes)], marked_axes(graph, axes, len(own))
    if len(amounts) != 2 * len(listed):
        raise ValueError(f"{len(amounts)} pads were given for {len(listed)} axes")
    before, after = (
        [
            sum(
                (
                    select((k % len(own)).equal(axis), n, 0)
                    for k, n in zip(listed, side, strict=True)
                ),
                i64(0),
            )
            for axis in range(len(own))
        ]
        for side in (amounts[: len(listed)], amounts[len(listed) :])
    )
    shape = graph.lengths([a + n + b for a, n, b in zip(before, own, after, strict=True)])
    padded = [
        k for k in range(len(own)) if not (graph.same(before[k], 0) and graph.same(after[k], 0))
    ]
    fill: Value = (
        np.array(value or 0, dtype_of(x)) if value is None or isinstance(value, float) else value
    )
    if mode == "constant":
        return graph.compute(
            shape, tensors.padded(graph, x, list(zip(before, after, strict=True)), fill)
        )
    # A negative amount crops first, and the other side is then padded from what is left.
    first = [tirx.max(-a, 0) for a in before]
    left = [n - low + tirx.min(b, 0) for n, low, b in zip(own, first, after, strict=True)]
    for axis in padded:
        graph.require_between(left[axis], 1, MAX_AXIS_LENGTH, "there is nothing to pad from")

    def element(at: Coords) -> Expr:
        source = [k - a for k, a in zip(at, before, strict=True)]
        for k in padded:
            source[k] = first[k] + _PAD_MODES[mode](source[k] - first[k], tirx.max(left[k], 1))
        return graph.load(x, source)

    return graph.compute(shape, element)


def _reflected(coord: Expr, length: Expr) -> Expr:
    return length - 1 - tirx.abs(coord % tirx.max(2 * length - 2, 1) - (length - 1))


_PAD_MODES = {
    "edge": lambda coord, length: tirx.max(tirx.min(coord, length - 1), 0),
    "wrap": lambda coord, length: coord % length,
    "reflect": _reflected,
}


@converts("Range")
def _range(
    graph: OnnxGraph, start: Value, limit: Value, delta: Value, stash_type: int = 1
) -> Value:
    dtype = dtype_of(start)
    exact = "float64" if is_float(dtype) else "int64"
    first, last, step = (
        tir.constant(x, exact) if isinstance(x, int | float) else wide(x).astype(exact)
        for x in map(graph.entry, (start, limit, delta))
    )
    graph.require_between(i64(step != 0), 1, 1, "delta cannot be 0")
    step = select(step.equal(0), tir.constant(1, exact), step)
    if is_float(dtype):
        count = i64(tirx.ceil((last - first) / step))
    else:
        count = last - first if graph.same(step, 1) else -((first - last) // step)
    shape = graph.lengths([tirx.max(count, 0)])
    narrow = spec.accumulator(dtype)
    return graph.compute(
        shape, lambda at: (first + at[0].astype(exact) * step).astype(narrow).astype(dtype)
    )


@converts("Trilu")
def _trilu(graph: OnnxGraph, x: Value, k: Value = None, upper: int = 1) -> Value:
    diagonal, zero = i64(0 if k is None else graph.entry(k)), tir.constant(0, dtype_of(x))

    def element(at: Coords) -> Expr:
        offset = at[-1] - at[-2]
        return select(offset >= diagonal if upper else offset <= diagonal, graph.load(x, at), zero)

    return graph.compute(shape_of(x), element)


@converts("EyeLike")
def _eye_like(graph: OnnxGraph, x: Value, dtype: int = 0, k: int = 0) -> Value:
    wanted = dtype_named(dtype) if dtype else dtype_of(x)
    return graph.compute(shape_of(x), lambda at: i64((at[1] - at[0]).equal(k)).astype(wanted))


@converts("OneHot")
def _one_hot(
    graph: OnnxGraph, indices: Value, depth: Value, values: Value, axis: int = -1, *, use: Use
) -> Value:
    axis, own, count = axis_in(axis, rank_of(indices) + 1), shape_of(indices), graph.entry(depth)
    (count,) = graph.lengths([int(count) if isinstance(count, float) else count])
    values = graph.agree(values, [2])

    def element(at: Coords) -> Expr:
        index = i64(graph.load(indices, replaced(at, axis)))
        counted = select(index < 0, index + count, index) if use.opset >= 11 else index
        return select(counted.equal(at[axis]), *(graph.load(values, [i64(k)]) for k in (1, 0)))

    return graph.compute([*own[:axis], count, *own[axis:]], element)


def stacked(graph: OnnxGraph, parts: Sequence[Value], axis: int) -> Value:
    lifted = [apply(graph, "Unsqueeze", x, np.array([axis])) for x in parts]
    return apply(graph, "Concat", *lifted, axis=axis)
