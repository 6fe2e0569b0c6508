"""Samples an image at the points of a grid, as a gather of each point's neighbours."""

from collections.abc import Sequence
from functools import reduce
from itertools import product as combinations
from operator import add, mul
from typing import Any, NamedTuple

from tvm import te, tirx

from topi.spec import is_float, product
from topi.tir import Coords, Expr, all_of, constant, i64, position, ravel_index
from topi.tir import dtype_of as type_of

from ..._kernels import Pattern
from ..._nodes import Node, shape_of
from ._elementwise import cast, wide_type
from ._formulas import is_nan
from ._graph import Graph, dtype_of
from ._layout import reshape

_TAPS = {"nearest": [0], "linear": [0, 1], "cubic": [-1, 0, 1, 2]}
_PADDINGS = ("zeros", "border", "reflection")
_CUBIC_SLOPE = -0.75


class Sampling(NamedTuple):
    mode: str
    padding: str
    align_corners: bool
    rounds_first: bool = False  # whether the nearest pixel is found before a reflection


def grid_sample(graph: Graph, image: Node, grid: Node, how: Sampling) -> Node:
    """`grid` holds coordinates from -1 to 1 along its last axis, the image's last axis first."""
    if how.mode not in _TAPS or how.padding not in _PADDINGS:
        raise ValueError(f"unknown mode {how.mode!r} or padding {how.padding!r}")
    (batch, channels, *sizes), dtype = shape_of(image), dtype_of(image)
    counts = shape_of(grid)[1:-1]
    graph.require(i64(product(sizes)) > 0, "the image is empty")
    grid = graph.agree(grid, [batch, *counts, len(sizes)])
    real = wide_type(dtype_of(grid))
    count, area = (graph.simplify(product(x)) for x in (counts, sizes))
    points = cast(graph, reshape(graph, grid, [batch, count, len(sizes)]), real)
    # Narrow offsets fill a vector as the pixels do.
    narrow = "int32" if isinstance(area, int) and area < 2**31 else "int64"
    taps = list(combinations(_TAPS[how.mode], repeat=len(sizes)))

    def place(at: Coords, given: te.Tensor, lengths: Coords) -> Expr:
        pick = [tirx.Select(at[0].equal(k), i64(n), i64(0)) for k, n in enumerate(lengths[::-1])]
        return _pixel(given(at[1], at[2], at[0]), reduce(add, pick), how)

    shape = [len(sizes), batch, count]
    places = graph.compute("place", shape, place, points, sizes, pattern=Pattern.OPAQUE)

    def offset(at: Coords, found: te.Tensor, lengths: Coords, tap: Sequence[int]) -> Expr:
        """In the flattened image, or -1 for a zero."""
        first = [tirx.floor(found(len(tap) - 1 - k, *at)) for k in range(len(tap))]
        moved = [_padded(x + int(k), n, how) for x, k, n in zip(first, tap, lengths, strict=True)]
        pairs = list(zip(moved, lengths, strict=True))
        inside = all_of(tirx.all(x >= 0, x < _real(n, x), tirx.Not(is_nan(x))) for x, n in pairs)
        whole = [tirx.min(i64(tirx.Select(inside, x, _real(0, x))), i64(n) - 1) for x, n in pairs]
        return tirx.Select(inside, ravel_index(whole, lengths), i64(-1)).astype(narrow)

    def weight(at: Coords, found: te.Tensor, tap: Sequence[int]) -> Expr:
        along = (found(len(tap) - 1 - k, *at) for k in range(len(tap)))
        return reduce(mul, (_weight(x, int(k), how) for x, k in zip(along, tap, strict=True)))

    def pixel(at: Coords, pixels: te.Tensor, offsets: te.Tensor) -> Expr:
        flat = offsets(at[0], at[2])
        inside = position(tirx.max(flat, 0), pixels.shape[2], "fast", "grid_sample", "the image")
        return tirx.Select(flat >= 0, pixels(*at[:2], inside), constant(0, dtype))

    def blend(at: Coords, pixels: te.Tensor, *tables: te.Tensor) -> Expr:
        values = [pixel(at, pixels, offsets) for offsets in tables[: len(taps)]]
        if how.mode == "nearest":
            return values[0]
        wide = wide_type(dtype) if is_float(dtype) else real
        pairs = zip(values, tables[len(taps) :], strict=True)
        return reduce(add, (x.astype(wide) * y(at[0], at[2]).astype(wide) for x, y in pairs))

    def table(name: str, value: Any, *arguments: Any) -> Node:
        return graph.compute(name, shape[1:], value, places, *arguments, pattern=Pattern.OPAQUE)

    tables = [table("offset", offset, sizes, tap) for tap in taps]
    tables += [table("weight", weight, tap) for tap in taps if how.mode != "nearest"]
    flat, shape = reshape(graph, image, [batch, channels, area]), [batch, channels, count]
    result = graph.compute("grid_sample", shape, blend, flat, *tables, pattern=Pattern.INJECTIVE)
    return reshape(graph, cast(graph, result, dtype), [batch, channels, *counts])


def _real(number: Any, like: Expr) -> Expr:
    dtype = type_of(like)
    return constant(number, dtype) if isinstance(number, int | float) else number.astype(dtype)


def _pixel(x: Expr, length: Expr, how: Sampling) -> Expr:
    """A grid's coordinate in pixels. The neighbours of a cubic sample are each padded alone."""
    size = _real(length, x)
    x = (x + 1) * ((size - 1) / 2) if how.align_corners else (x + 1) * (size / 2) - 0.5
    if how.mode == "nearest" and how.rounds_first:
        return tirx.nearbyint(x)
    x = x if how.mode == "cubic" else _padded(x, length, how)
    return tirx.nearbyint(x) if how.mode == "nearest" else x


def _padded(x: Expr, length: Expr, how: Sampling) -> Expr:
    if how.padding == "zeros":
        return x
    last, zero = _real(length, x) - 1, _real(0, x)
    if how.padding == "reflection":
        low, span = (zero, last) if how.align_corners else (zero - 0.5, last + 1)
        distance, period = tirx.abs(x - low), tirx.max(2 * span, _real(1, x))
        rest = distance - tirx.floor(distance / period) * period
        x = tirx.min(rest, period - rest) + low
    return tirx.Select(is_nan(x), zero, tirx.min(tirx.max(x, zero), last))


def _weight(x: Expr, tap: int, how: Sampling) -> Expr:
    beyond = x - tirx.floor(x)
    distance = beyond - tap if tap <= 0 else tap - beyond
    if how.mode == "linear":
        return 1 - distance if tap == 0 else beyond
    return cubic_weight(distance, _CUBIC_SLOPE)


def cubic_weight(distance: Expr, a: float) -> Expr:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return tirx.Select(distance <= 1, near, far)
