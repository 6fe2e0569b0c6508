"""The indexer: what `a[key]` selects, by NumPy's rules, for reads and writes alike."""

import numbers
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from ._expr import Dim, Expr, all_of, i64, simplify, unravel_index
from ._plan import Access, Coords
from ._rule import (
    Operand,
    Rule,
    is_integer,
    is_operand,
    is_symbolic_integer,
    shape_of,
    static,
    stretch,
)

# Larger slice bounds act as this one on a symbolic axis, so that offsets cannot overflow.
MAX_AXIS_LENGTH = 2**40


@dataclass(frozen=True, eq=False)
class Listed:
    """A boolean mask as the flat positions of its true elements."""

    positions: Operand
    mask_shape: tuple[Dim, ...]


def parts_of(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def is_mask(part: Any) -> bool:
    return is_operand(part) and str(part.dtype) == "bool"


def has_mask(key: Any) -> bool:
    return any(map(is_mask, parts_of(key)))


def axes_taken(part: Any) -> int:
    if isinstance(part, Listed):
        return len(part.mask_shape)
    return 0 if part is None or part is ... else len(part.shape) if is_mask(part) else 1


def place(rule: Rule, key: Any, rank: int) -> list[tuple[Any, int]]:
    """Each part of `key` with the first axis that it takes, and a full slice for every other axis.

    `...` stays in the list, as it separates arrays even where it stands for no axis.
    """
    parts = parts_of(key)
    ellipses, taken = sum(part is ... for part in parts), sum(map(axes_taken, parts))
    if ellipses > 1:
        raise rule.error(IndexError, f"a key holds at most one '...', not {ellipses}")
    if taken > rank:
        raise rule.error(IndexError, f"the key indexes {taken} axes of an array of rank {rank}")
    placed: list[tuple[Any, int]] = []
    axis = 0
    for part in parts if ellipses else (*parts, ...):
        placed.append((_checked(rule, part), axis))
        if part is ...:
            placed += [(slice(None), axis + skipped) for skipped in range(rank - taken)]
        axis += rank - taken if part is ... else axes_taken(part)
    return placed


def span(part: slice, length: Dim) -> tuple[Dim, Dim, Dim]:
    """The start, step and count of a slice on an axis of `length`."""
    if all(isinstance(x, int | None) for x in (part.start, part.stop, part.step, length)):
        taken = range(*part.indices(length))
        return taken.start, taken.step if len(taken) > 1 else 1, len(taken)
    step = max(-MAX_AXIS_LENGTH, min(part.step or 1, MAX_AXIS_LENGTH))
    low, high = (i64(0), i64(length)) if step > 0 else (i64(-1), i64(length) - 1)

    def clamp(bound: Dim, default: Expr) -> Expr:
        if not isinstance(bound, int):
            return default if bound is None else clamp_bound(i64(bound), length, low, high)
        if abs(bound) >= MAX_AXIS_LENGTH:
            return high if bound > 0 else low
        if bound < 0:
            return tirx.max(i64(length) + bound, low)
        return low if bound == 0 and step > 0 else tirx.min(i64(bound), high)

    start = clamp(part.start, low if step > 0 else high)
    stop = clamp(part.stop, high if step > 0 else low)
    first, last = (start, stop) if step > 0 else (stop, start)
    distance = last - first if first is low or last is high else tirx.max(last - first, 0)
    count = (distance + (abs(step) - 1)) // abs(step)
    return static(simplify(start)), step, static(simplify(count))


def clamp_bound(bound: Expr, length: Dim, low: Expr, high: Expr) -> Expr:
    return tirx.min(tirx.max(tirx.Select(bound < 0, bound + i64(length), bound), low), high)


def select(rule: Rule, a: Operand, key: Any, mask_as_condition: bool = False) -> Access:
    """The selection `a[key]`.

    A mask gives a length that no shape tells, so callers list its positions first. A write of one
    value need not: with `mask_as_condition`, it visits the mask's axes and skips what is false.
    """
    shape = rule.shape("a", a)
    placed = place(rule, key, len(shape))
    masks = [(part, axis) for part, axis in placed if is_mask(part)]
    arrays = [part for part, _ in placed if is_operand(part) or isinstance(part, Listed)]
    if masks and not (mask_as_condition and len(arrays) == 1):
        message = "a boolean mask cannot stand beside another array in this key"
        if not mask_as_condition:
            message = "a boolean mask gives a run-time length; use relay_ops.index or takeput.index"
        raise rule.error(TypeError, message)
    for part, axis in placed:
        _check_against_axes(rule, part, axis, shape)

    listed = [_positions(part) for part in arrays if not is_mask(part)]
    shapes = [shape_of(part) for part in listed]
    block = rule.broadcast(shapes, f"the index arrays {shapes} do not broadcast") if listed else ()
    # With an array in the key, integers count as arrays. Apart, they all move to the front.
    advanced = [k for k, (part, _) in enumerate(placed) if _is_advanced(part)] if listed else [0]
    block_at = advanced[0] if advanced[-1] - advanced[0] < len(advanced) else 0

    selection: list[Dim] = []
    slices: dict[int, tuple[int, Dim, Dim]] = {}  # source axis -> selection axis, start, step
    for k, (part, axis) in enumerate(placed):
        if k == block_at:
            block_axes = slice(len(selection), len(selection) + len(block))
            selection += block
        if part is None:
            selection.append(1)
        elif isinstance(part, slice) or is_mask(part):
            for sliced in range(axis, axis + axes_taken(part)):
                start, step, count = span(slice(None) if is_mask(part) else part, shape[sliced])
                slices[sliced] = len(selection), start, step
                selection.append(count)

    def locate(coords: Coords) -> Coords:
        source = {axis: i64(at) + coords[k] * i64(step) for axis, (k, at, step) in slices.items()}
        for part, axis in placed:
            if not _is_advanced(part):
                continue
            index = _positions(part)
            if is_operand(index):
                index = index(*stretch(coords[block_axes], shape_of(index)))
            if isinstance(part, Listed):
                covered = shape[axis : axis + axes_taken(part)]
                source.update(enumerate(unravel_index(rule.listed(index, covered), covered), axis))
            elif isinstance(index, int) and isinstance(shape[axis], int):
                source[axis] = i64(index % shape[axis])
            else:
                source[axis] = rule.position(index, shape[axis], axis)
        return [source[axis] for axis in range(len(shape))]

    def only_where(coords: Coords) -> Expr:
        source = locate(coords) if masks else ()
        return all_of(mask(*source[axis : axis + len(mask.shape)]) for mask, axis in masks)

    return Access(rule, tuple(selection), locate, only_where)


def check_integer(rule: Rule, index: int, axis: int, length: Dim) -> None:
    limit = length if isinstance(length, int) else 2**63
    if not -limit <= index < limit:
        message = f"index {index} is out of range for axis {axis} of length {length}"
        raise rule.error(IndexError, message)


def _check_against_axes(rule: Rule, part: Any, axis: int, shape: tuple[Dim, ...]) -> None:
    if isinstance(part, int):
        check_integer(rule, part, axis, shape[axis])
    elif isinstance(part, Listed) or is_mask(part):
        given = part.mask_shape if isinstance(part, Listed) else shape_of(part)
        covered = shape[axis : axis + len(given)]
        try:
            rule.same_shapes(given, covered, f"a mask of shape {given} covers axes of {covered}")
        except ValueError as error:
            raise IndexError(str(error)) from None  # as in NumPy


def _positions(part: Any) -> Any:
    return part.positions if isinstance(part, Listed) else part


def _is_advanced(part: Any) -> bool:
    return not (part is None or part is ... or isinstance(part, slice) or is_mask(part))


def _checked(rule: Rule, part: Any) -> Any:
    if part is None or part is ... or isinstance(part, Listed) or is_mask(part):
        return part
    if is_operand(part):
        if not is_integer(part.dtype):
            message = f"an array in a key must be integer or boolean, not {part.dtype}"
            raise rule.error(TypeError, message)
        return part
    if not isinstance(part, slice):
        return _scalar(rule, part, "a key holds integers, slices, None, ... and arrays")
    start, stop = (
        None if bound is None else _scalar(rule, bound, "a slice's bounds are integers")
        for bound in (part.start, part.stop)
    )
    step = None if part.step is None else rule.integer("a slice's step", part.step)
    if step == 0:
        raise rule.error(ValueError, "a slice's step cannot be 0")
    return slice(start, stop, step)


def _scalar(rule: Rule, value: Any, expected: str) -> Dim:
    if is_symbolic_integer(value):
        return static(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise rule.error(TypeError, f"{expected}, not {value!r}")
    return int(value)
