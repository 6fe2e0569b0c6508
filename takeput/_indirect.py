"""Calls that no kernel takes as they stand, restated as calls that one does."""

import math
from collections.abc import Callable, Sequence

from ._holders import NUMPY, Array, Holder, holder_of
from ._operands import DATA, VALUE

Run = Callable[[Sequence[Array], Array | None], Array]
_WIDEST_WORD = 8


def move_words(
    run: Run,
    parts: Sequence[str],
    operands: Sequence[Array],
    out: Array | None,
    allocate: Callable[[], Array],
    in_place: bool,
) -> Array:
    """Move elements of any fixed size as integers, a word at a time, through views."""
    data, holder = operands[0], holder_of(operands[0])
    if out is not None and out.dtype != data.dtype:  # the other byte order
        out[...] = run(operands, None)
        return out
    moved = [part in (DATA, VALUE) for part in parts]
    operands = [
        _for_words(holder, x, data, is_moved) for x, is_moved in zip(operands, moved, strict=True)
    ]
    result = allocate() if out is None else out
    viewed = [result, *(x for x, is_moved in zip(operands, moved, strict=True) if is_moved)]
    steps = (step for x in viewed for step in (holder.address(x), *holder.byte_strides(x)))
    word = math.gcd(_WIDEST_WORD, data.itemsize, *steps)
    if word == data.itemsize and out is None:
        views = [
            holder.view_as(x, f"int{8 * word}") if m else x
            for x, m in zip(operands, moved, strict=True)
        ]
        return run(views, None).view(data.dtype)
    for number in range(data.itemsize // word):

        def words(array: Array, number: int = number) -> Array:
            return holder.view_as(array[..., None], f"int{8 * word}")[..., number]

        views = [words(x) if is_moved else x for x, is_moved in zip(operands, moved, strict=True)]
        run(views, views[0] if in_place else words(result))
    return result


def _for_words(holder: Holder, operand: Array, data: Array, moved: bool) -> Array:
    if holder is NUMPY and moved:
        return operand.astype(data.dtype, copy=False)  # to the data's byte order
    return operand if holder.is_plain(operand) else holder.plain_copy(operand)


def through_copies(run: Run, operands: Sequence[Array], out: Array) -> Array:
    """Arithmetic on byte-swapped or misaligned arrays works on plain copies of them."""
    holder = holder_of(out)
    out[...] = run([x if holder.is_plain(x) else holder.plain_copy(x) for x in operands], None)
    return out
