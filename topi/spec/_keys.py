"""Keys: what `a[key]` selects, by NumPy's rules, for reads and writes alike.

A key is encoded as a form and a list of arguments. The form is the key as Python writes it, with
`_` for each argument: `a[i, 2:n]` has the form `_,_:_:`. `[_]` takes two arguments: a boolean mask,
and the flat positions of its true elements. Saved modules hold forms, so the syntax may only grow.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ._access import Access, Coordinate, Lookup, Selection, Selector, Stride, Unravel, aligned
from ._checks import Checks
from ._tensors import Dim, Shape, Tensor, is_integer

_WORDS = {"None": None, "...": ...}
_LISTED = "[_]"


class BroadcastError(IndexError, ValueError):
    """The arrays of a key do not broadcast: an IndexError in NumPy, a ValueError elsewhere here."""


@dataclass(frozen=True, eq=False)
class Listed:
    """A boolean mask, with the flat positions of its true elements."""

    mask: Any
    positions: Any


def parts_of(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def encode_key(key: Any) -> tuple[str, list[Any]]:
    """The form and the arguments of `key`."""
    words, arguments = [], []
    for part in parts_of(key):
        if part is None or part is ...:
            words.append("None" if part is None else "...")
        elif isinstance(part, slice):
            bounds = (part.start, part.stop, part.step)
            words.append(":".join("" if bound is None else "_" for bound in bounds))
            arguments += [_within_int64(bound) for bound in bounds if bound is not None]
        else:
            words.append(_LISTED if isinstance(part, Listed) else "_")
            arguments += [part.mask, part.positions] if isinstance(part, Listed) else [part]
    return ",".join(words), arguments


def decode_key(form: str, arguments: Sequence[Any]) -> tuple[Any, ...]:
    rest = iter(arguments)

    def part(word: str) -> Any:
        if word in _WORDS:
            return _WORDS[word]
        if word == _LISTED:
            return Listed(next(rest), next(rest))
        bounds = [next(rest) if x == "_" else int(x) if x else None for x in word.split(":")]
        return slice(*bounds) if ":" in word else bounds[0]

    return tuple(part(word) for word in form.split(",") if word)


def is_mask(part: Any) -> bool:
    return isinstance(part, Tensor) and part.dtype == "bool"


def axes_taken(part: Any) -> int:
    if isinstance(part, Listed):
        return len(part.mask.shape)
    return 0 if part is None or part is ... else len(part.shape) if is_mask(part) else 1


def place(check: Checks, key: Any, rank: int) -> list[tuple[Any, int]]:
    """Pairs each part of `key` with its first axis, and adds a full slice for each other axis.

    `...` stays in the list, as it separates arrays even where it stands for no axis.
    """
    parts = parts_of(key)
    ellipses, taken = sum(part is ... for part in parts), sum(map(axes_taken, parts))
    if ellipses > 1:
        raise check.error(IndexError, f"a key holds at most one '...', not {ellipses}")
    if taken > rank:
        raise check.error(IndexError, f"the key indexes {taken} axes of an array of rank {rank}")
    placed: list[tuple[Any, int]] = []
    axis = 0
    for part in parts if ellipses else (*parts, ...):
        placed.append((_checked(check, part), axis))
        if part is ...:
            placed += [(slice(None), axis + skipped) for skipped in range(rank - taken)]
        axis += rank - taken if part is ... else axes_taken(part)
    return placed


def keyed(
    check: Checks,
    a: Tensor,
    form: str,
    arguments: Sequence[Any],
    mode: str,
    mask_as_condition: bool = False,
) -> Selection:
    """Returns the selection `a[key]`.

    A mask's count is known only at run time, so callers list its positions first. A write of one
    value need not: with `mask_as_condition`, it visits the mask's axes and skips false elements.
    """
    shape = check.shape("a", a)
    placed = place(check, decode_key(form, arguments), len(shape))
    arrays = [part for part, _ in placed if isinstance(part, Tensor | Listed)]
    if any(map(is_mask, arrays)) and not (mask_as_condition and len(arrays) == 1):
        message = "a boolean mask cannot stand beside another array in this key"
        if not mask_as_condition:
            message = "a boolean mask gives a run-time length; use relay_ops.index or takeput.index"
        raise check.error(TypeError, message)
    for part, axis in placed:
        _check_against_axes(check, part, axis, shape)

    shapes = [_positions(part).shape for part in arrays if not is_mask(part)]
    block = check.broadcast(shapes, f"the index arrays {shapes} do not broadcast", BroadcastError)
    # With an array in the key, integers count as arrays. Unless these advanced indices are
    # adjacent, their axes move to the front.
    advanced = [k for k, (part, _) in enumerate(placed) if _is_advanced(part)] if shapes else [0]
    block_at = advanced[0] if advanced[-1] - advanced[0] < len(advanced) else 0

    selection: list[Dim] = []
    coordinates: list[Coordinate] = []
    masks = []
    for k, (part, axis) in enumerate(placed):
        if k == block_at:
            block_axes = range(len(selection), len(selection) + len(block))
            selection += block
        if part is None:
            selection.append(1)
        elif isinstance(part, slice):
            is_whole = part.start is part.stop is None and part.step in (None, 1)
            start, step, count = (0, 1, shape[axis]) if is_whole else check.span(part, shape[axis])
            coordinates.append(Stride(len(selection), start, step, is_whole))
            selection.append(count)
        elif is_mask(part):
            steps = tuple(map(Stride, range(len(selection), len(selection) + len(part.shape))))
            masks.append(Access(part, steps))
            coordinates += steps
            selection += shape[axis : axis + len(steps)]
        elif part is not ...:
            coordinates.append(_indexed(part, axis, shape, block_axes, mode))
    access = Access(a, tuple(coordinates))
    return Selection(
        tuple(selection), access, mode, Selector("keyed", (form,)), tuple(arguments), tuple(masks)
    )


def check_integer(check: Checks, index: int, axis: int, length: object) -> None:
    limit = length if isinstance(length, int) else 2**63
    if not -limit <= index < limit:
        message = f"index {index} is out of range for axis {axis} of length {length}"
        raise check.error(IndexError, message)


def _indexed(part: Any, axis: int, shape: Shape, block_axes: range, mode: str) -> Coordinate:
    if isinstance(part, Listed):  # our own kernel found these positions, so they need no check
        lookup = Lookup(aligned(part.positions, block_axes), "fast", "a mask")
        return Unravel(lookup, axes_taken(part))
    if isinstance(part, int) and isinstance(length := shape[axis], int):
        return Stride(None, part % length)
    index = aligned(part, block_axes) if isinstance(part, Tensor) else part
    return Lookup(index, mode, f"axis {axis}")


def _check_against_axes(check: Checks, part: Any, axis: int, shape: Shape) -> None:
    if isinstance(part, int):
        check_integer(check, part, axis, shape[axis])
    elif isinstance(part, Listed) or is_mask(part):
        given = (part.mask if isinstance(part, Listed) else part).shape
        covered = shape[axis : axis + len(given)]
        message = f"a mask of shape {given} covers axes of {covered}"
        check.same_shapes(given, covered, message, IndexError)  # as in NumPy


def _positions(part: Tensor | Listed) -> Tensor:
    return part.positions if isinstance(part, Listed) else part


def _is_advanced(part: Any) -> bool:
    return not (part is None or part is ... or isinstance(part, slice) or is_mask(part))


def _within_int64(bound: Any) -> Any:
    return max(-(2**63), min(bound, 2**63 - 1)) if type(bound) is int else bound


def _checked(check: Checks, part: Any) -> Any:
    if part is None or part is ... or isinstance(part, Listed) or is_mask(part):
        return part
    if isinstance(part, Tensor):
        if not is_integer(part.dtype):
            message = f"an array in a key must be integer or boolean, not {part.dtype}"
            raise check.error(TypeError, message)
        return part
    if not isinstance(part, slice):
        return _scalar(check, part, "a key holds integers, slices, None, ... and arrays")
    start, stop = (
        None if bound is None else _scalar(check, bound, "a slice's bounds are integers")
        for bound in (part.start, part.stop)
    )
    step = None if part.step is None else check.integer("a slice's step", part.step)
    if step == 0:
        raise check.error(ValueError, "a slice's step cannot be 0")
    return slice(start, stop, step)


def _scalar(check: Checks, value: Any, expected: str) -> Dim:
    if (number := check.as_length(value)) is None:
        raise check.error(TypeError, f"{expected}, not {value!r}")
    return number
