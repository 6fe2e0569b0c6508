"""Sampling, resizing and non-maximum suppression, which compute the indices that they read."""

from collections.abc import Callable
from typing import Any

from tvm import tirx

from topi import tir
from topi.compute import suppress_overlaps
from topi.spec import Dim, is_float
from topi.tir import Coords, Expr, i64

from ..._kernels import emit_helper
from ..._scans import top
from .. import _tensors as tensors
from .._tensors import pick, select
from ._elementwise import cast, wide
from ._graph import OnnxGraph
from ._registry import Use, converts
from ._values import Value, axis_in, dtype_of, replaced, shape_of


def _real(number: Any) -> Expr:
    """Casts to float32, as ONNX Runtime and PyTorch do for coordinates, so ties round alike."""
    return (
        tir.constant(number, "float32")
        if isinstance(number, int | float)
        else wide(number).astype("float32")
    )


_NEAREST: dict[str, Callable[[Expr], Expr]] = {
    "round_prefer_floor": lambda x: tirx.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: tirx.floor(x + 0.5),
    "floor": tirx.floor,
    "ceil": tirx.ceil,
}


def _source(how: str, at: Expr, scale: Expr, old: Expr, new: Expr, roi: list[Expr]) -> Expr:
    """Returns the coordinate on the input's axis of the output sample `at`."""
    centred, spread = (at + 0.5) / scale - 0.5, tirx.max(new - 1, _real(1))
    if how == "tf_crop_and_resize":
        inside = roi[0] * (old - 1) + at * (roi[1] - roi[0]) * (old - 1) / spread
        return select(new > 1, inside, (roi[0] + roi[1]) * (old - 1) / 2)
    return {
        "half_pixel": centred,
        "half_pixel_symmetric": centred + old / 2 * (1 - new / (scale * old)),
        "pytorch_half_pixel": select(new > 1, centred, _real(0)),
        "align_corners": at * (old - 1) / spread,
        "asymmetric": at / scale,
        "tf_half_pixel_for_nn": (at + 0.5) / scale,
    }[how]


@converts("GridSample")
def _grid_sample(
    graph: OnnxGraph,
    x: Value,
    grid: Value,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Value:
    how = tensors.Sampling(mode.removeprefix("bi"), padding_mode, bool(align_corners), True)
    return tensors.grid_sample(graph, graph.tensor(x), graph.tensor(grid), how)


@converts("Resize", "Upsample")
def _resize(
    graph: OnnxGraph,
    x: Value,
    *inputs: Value,
    use: Use,
    scales: Value = None,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    own, dtype, how = shape_of(x), dtype_of(x), coordinate_transformation_mode
    if antialias or keep_aspect_ratio_policy != "stretch":
        raise NotImplementedError("antialias and keep_aspect_ratio_policy are not supported")
    if mode == "cubic" and not is_float(dtype):
        raise NotImplementedError("cubic interpolation of integers is not supported")
    if mode == "linear" and not is_float(dtype):  # ONNX Runtime truncates the float result
        x = cast(graph, x, "float32")
    if use.opset < 11:
        inputs, how, nearest_mode = (None, *(inputs or [scales])), "asymmetric", "floor"
    roi, factors, sizes = (
        [] if y is None else graph.entries(y) for y in [*inputs, None, None, None][:3]
    )
    listed = [axis_in(axis, len(own)) for axis in axes or range(len(own))]
    if not sizes:
        sizes = [
            own[k] if f == 1 and isinstance(f, float) else i64(tirx.floor(_real(own[k]) * _real(f)))
            for k, f in zip(listed, factors, strict=True)
        ]
    crops = how == "tf_crop_and_resize"
    places: list[tuple[Callable[[Coords], Expr], Expr]] = []
    for k, (axis, size) in enumerate(zip(listed, graph.lengths(sizes), strict=True)):
        is_unscaled = graph.same(size, own[axis]) and (
            not factors or (isinstance(factors[k], float) and factors[k] == 1)
        )
        if is_unscaled and not crops:
            continue
        if use.opset < 11 and mode == "nearest" and not graph.proves(i64(size) >= i64(own[axis])):
            graph.require_between(
                own[axis], 0, size, "shrinking by nearest is undefined before opset 11"
            )
        old, new = _real(own[axis]), _real(size)
        graph.require_between(tirx.min(i64(size), 1), 0, own[axis], "an empty axis cannot grow")
        scale = _real(factors[k]) if factors else new / old
        window = [_real(y) for y in roi[k :: len(listed)]]

        def place(at: Coords, axis: int = axis, rest: Any = (scale, old, new, window)) -> Expr:
            return _source(how, _real(at[axis]), *rest)

        places.append((place, old))
        x = _sampled(
            graph, x, axis, size, place, mode, nearest_mode, cubic_coeff_a, exclude_outside
        )
    x = cast(graph, x, dtype)
    if not crops:
        return x
    fill = tir.constant(extrapolation_value, dtype)

    def cropped(at: Coords) -> Expr:
        outside = (tirx.any(place(at) < 0, place(at) > old - 1) for place, old in places)
        return select(tir.any_of(outside), fill, graph.load(x, at))

    return graph.compute(shape_of(x), cropped)


def _sampled(
    graph: OnnxGraph,
    x: Value,
    axis: int,
    size: Dim,
    place: Callable[[Coords], Expr],
    mode: str,
    nearest_mode: str,
    a: float,
    exclude_outside: int,
) -> Value:
    last = i64(shape_of(x)[axis]) - 1

    def element(at: Coords) -> Expr:
        def sample(k: Expr) -> Expr:
            return graph.load(x, replaced(at, axis, tirx.max(tirx.min(i64(k), last), 0)))

        if mode == "nearest":
            return sample(_NEAREST[nearest_mode](place(at)))
        taps = [tirx.floor(place(at)) + k for k in (range(-1, 3) if mode == "cubic" else range(2))]
        distances = [tirx.abs(place(at) - tap) for tap in taps]
        weights = [tensors.cubic_weight(d, a) if mode == "cubic" else 1 - d for d in distances]
        if exclude_outside:
            weights = [
                select(tirx.all(k >= 0, k <= _real(last)), w, _real(0))
                for k, w in zip(taps, weights, strict=True)
            ]
        total: Any = sum(wide(sample(k)) * w for k, w in zip(taps, weights, strict=True))
        return (total / sum(weights) if exclude_outside else total).astype(dtype_of(x))

    return graph.compute(replaced(shape_of(x), axis, size), element)


@converts("NonMaxSuppression")
def _non_max_suppression(
    graph: OnnxGraph,
    boxes: Value,
    scores: Value,
    most: Value = None,
    overlap: Value = None,
    least: Value = None,
    center_point_box: int = 0,
) -> Value:
    batch, _, count = shape = shape_of(scores)
    boxes = graph.agree(boxes, [batch, count, 4])
    best, order = top(graph.builder, graph.tensor(scores), 2, True, count)

    def corner(at: Coords) -> Expr:
        """Returns a coordinate of a box: 0 and 1 are its lower corner, and 2 and 3 its upper."""
        first, second = (graph.load(boxes, [*at[:2], at[2] % 2 + k]) for k in (0, 2))
        if center_point_box:
            return select(at[2] < 2, first - second / 2, first + second / 2)
        return select(at[2] < 2, tirx.min(first, second), tirx.max(first, second))

    def is_eligible(at: Coords) -> Expr:
        return tir.TRUE if least is None else graph.load(best, at) > _real(graph.entry(least))

    limits = (
        graph.compute([], lambda at: i64(0 if most is None else graph.entry(most))),
        graph.compute([], lambda at: _real(0 if overlap is None else graph.entry(overlap))),
    )
    operands = graph.compute([batch, count, 4], corner), order, graph.compute(shape, is_eligible)
    kept = graph.positions(emit_helper(graph.builder, suppress_overlaps, *operands, *limits))

    def row(at: Coords) -> Expr:
        place = tir.unravel_index(graph.load(kept, at[:1]), shape)
        return pick(at[1], [*place[:2], graph.load(order, place)])

    return graph.compute([*shape_of(kept), 3], row)
