"""Samples an image at the points of a grid, as a gather of each point's neighbours."""

from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import Any, NamedTuple

from tvm import tirx

from topi.spec import Dim, is_float, product
from topi.tir import Coords, Expr, any_of, constant, i64, position, ravel_index
from topi.tir import dtype_of as type_of

from ..._kernels import PREFIX, Pattern
from ..._nodes import Node, shape_of
from ._elementwise import cast, wide_type
from ._formulas import is_nan
from ._graph import Graph, dtype_of, pick
from ._layout import reshape

_TAPS = {"nearest": [0], "linear": [0, 1], "cubic": [-1, 0, 1, 2]}
_PADDINGS = ("zeros", "border", "reflection")
_CUBIC_SLOPE = -0.75
# This marks a window's slot that holds no neighbour, and is larger than any real weight.
# A weight of 0 would not do, because the slot's pixel may be infinite.
_UNUSED = 4


class Sampling(NamedTuple):
    mode: str
    padding: str
    align_corners: bool
    rounds_first: bool = False  # whether the nearest pixel is found before a reflection


def grid_sample(graph: Graph, image: Node, grid: Node, how: Sampling) -> Node:
    """Samples `image` at the points of `grid`, whose last axis holds coordinates from -1 to 1.

    A point's first coordinate is for the image's last axis.
    """
    if how.mode not in _TAPS or how.padding not in _PADDINGS:
        raise ValueError(f"unknown mode {how.mode!r} or padding {how.padding!r}")
    (batch, channels, *sizes), dtype = shape_of(image), dtype_of(image)
    counts = shape_of(grid)[1:-1]
    graph.require(i64(product(sizes)) > 0, "the image is empty")
    grid = graph.agree(grid, [batch, *counts, len(sizes)])
    count, area = (graph.simplify(product(x)) for x in (counts, sizes))
    points = reshape(graph, grid, [batch, count, len(sizes)])
    windows = _Windows(graph, cast(graph, points, wide_type(dtype_of(grid))), sizes, how)
    starts, weights = windows.starts(), windows.weights()
    pixels = reshape(graph, image, [batch, channels, area])
    wide = wide_type(dtype if is_float(dtype) else dtype_of(grid))

    def blended(at: Coords, axis: int, offset: Expr) -> Expr:
        """Returns the weighted sum over the window's axes from `axis` on."""
        if axis == len(sizes):
            return graph.load(pixels, [*at[:2], offset])
        terms = []
        for slot in range(len(_TAPS[how.mode])):
            inside = tirx.min(i64(slot), i64(sizes[axis]) - 1) if slot else i64(0)
            step = inside * i64(product(sizes[axis + 1 :]))
            weight = graph.load(weights, [i64(axis), i64(slot), at[0], at[2]])
            term = blended(at, axis + 1, offset + step)
            term = term if how.mode == "nearest" else term.astype(wide) * weight.astype(wide)
            terms.append(tirx.Select(weight.equal(_real(_UNUSED, weight)), _real(0, term), term))
        return reduce(add, terms)

    def element(at: Coords) -> Expr:
        start = graph.load(starts, [at[0], at[2]])
        return blended(at, 0, position(start, area, "fast", "grid_sample", "the image"))

    result = graph.compute(
        [batch, channels, count], element, f"{PREFIX}_grid_sample", Pattern.INJECTIVE
    )
    return reshape(graph, cast(graph, result, dtype), [batch, channels, *counts])


class _Windows:
    """For each point, a window inside the image that holds its neighbours, found by one offset."""

    def __init__(self, graph: Graph, points: Node, sizes: Sequence[Dim], how: Sampling) -> None:
        self._graph, self._sizes, self._how, self._taps = graph, sizes, how, _TAPS[how.mode]
        self._points = shape_of(points)[:2]

        def place(at: Coords) -> Expr:
            return _pixel(
                graph.load(points, [*at[1:], len(sizes) - 1 - at[0]]), pick(at[0], sizes), how
            )

        self._places = graph.compute([len(sizes), *self._points], place, "places", Pattern.OPAQUE)

    def starts(self) -> Node:
        """Returns the offset of each window in the flattened image."""

        def start(at: Coords) -> Expr:
            firsts = []
            for axis, size in enumerate(map(i64, self._sizes)):
                _, first = self._neighbours(self._graph.load(self._places, [i64(axis), *at]), size)
                # The float may have been rounded up, on an axis of many millions.
                firsts.append(tirx.max(tirx.min(i64(first), size - len(self._taps)), 0))
            return ravel_index(firsts, self._sizes)

        return self._graph.compute(self._points, start, "starts", Pattern.OPAQUE)

    def weights(self) -> Node:
        """Returns the weights by axis, slot and point. A slot with no neighbour has `_UNUSED`."""

        def weight(at: Coords) -> Expr:
            x, size = self._graph.load(self._places, [at[0], *at[2:]]), pick(at[0], self._sizes)
            neighbours, first = self._neighbours(x, size)
            here, zero = first + _real(at[1], x), _real(0, x)
            holds = [tirx.all(y.equal(here), here < _real(size, x)) for y in neighbours]
            parts = zip(holds, self._taps, strict=True)
            total = reduce(add, (tirx.Select(y, _weight(x, k, self._how), zero) for y, k in parts))
            unused = _real(_UNUSED, x)
            unused = unused if self._how.mode == "nearest" else tirx.Select(is_nan(x), x, unused)
            return tirx.Select(any_of(holds), total, unused)

        shape = [len(self._sizes), len(self._taps), *self._points]
        return self._graph.compute(shape, weight, "weights", Pattern.OPAQUE)

    def _neighbours(self, x: Expr, size: Expr) -> tuple[list[Expr], Expr]:
        """Returns the coordinates of the neighbours of `x` on one axis, and the window's start."""
        found = [_padded(tirx.floor(x) + tap, size, self._how) for tap in self._taps]
        first = tirx.min(reduce(tirx.min, found), _real(size - len(self._taps), x))
        return found, tirx.Select(is_nan(x), _real(0, x), tirx.max(first, _real(0, x)))


def _real(number: Any, like: Expr) -> Expr:
    dtype = type_of(like)
    return constant(number, dtype) if isinstance(number, int | float) else number.astype(dtype)


def _pixel(x: Expr, length: Expr, how: Sampling) -> Expr:
    """Converts a grid coordinate to pixels. Cubic mode pads each neighbour later, not the point."""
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
    if how.mode == "nearest":
        return _real(1, x)
    beyond = x - tirx.floor(x)
    distance = beyond - tap if tap <= 0 else tap - beyond
    if how.mode == "linear":
        return 1 - distance if tap == 0 else beyond
    return cubic_weight(distance, _CUBIC_SLOPE)


def cubic_weight(distance: Expr, a: float) -> Expr:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return tirx.Select(distance <= 1, near, far)
