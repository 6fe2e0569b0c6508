"""The loop shapes that the CPU rules share: runs along an axis, and vectors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from tvm import tirx

from topi.tir import Code, Expr, Load, i64, substitute, uses

from ..analysis import Axes, Values, bind_values, item_bytes, loads, offset_of, size
from ._intrinsics import shift_down
from ._machine import LINE_BYTES, Machine
from ._threads import WHOLE, Share


@contextmanager
def points(code: Code, axes: Axes, share: Share) -> Iterator[Values]:
    with code.between("point", *share.of(code, size(axes))) as point:
        yield bind_values(code, axes, point)


@contextmanager
def runs(code: Code, axes: Axes, share: Share) -> Iterator[tuple[Values, Expr, Expr]]:
    """Loops over a share of non-empty `axes`, in runs along the last axis.

    Yields the values of the other axes, and the start and end of the run.
    """
    begin, end = share.of(code, size(axes))
    *lead, run = axes
    if not lead:
        yield {}, begin, end
        return
    length = code.let("length", run.extent)
    first_line, last_line = i64(0), size(tuple(lead))
    if share is not WHOLE:
        first_line, last_line = (
            tirx.truncdiv(begin, length),
            tirx.truncdiv(end + length - 1, length),
        )
    with code.between("line", code.let("line", first_line), last_line) as line:
        values = bind_values(code, tuple(lead), line)
        if share is WHOLE:
            yield values, i64(0), length
        else:
            first = code.let("first", tirx.max(begin - line * length, 0))
            yield values, first, code.let("last", tirx.min(end - line * length, length))


def store_at(code: Code, target: Load, value: Expr, at: Values) -> None:
    code.store(target.source, substitute(offset_of(target), at), substitute(value, at))


def lane_count(machine: Machine, root: list[Expr], var: Expr) -> int:
    """Returns how many elements fit a vector, for the widest load that depends on `var`."""
    sizes = [item_bytes(load) for load in loads(root) if uses(load, var)]
    return machine.vector_bytes // max(sizes, default=4)


def elements_per_line(machine: Machine, root: list[Expr], var: Expr) -> int:
    """As `lane_count`, for a cache line."""
    return lane_count(machine, root, var) * LINE_BYTES // machine.vector_bytes


def vectors(
    code: Code, first: Expr, last: Expr, lanes: int, write: Callable[[Expr], None], overlap: bool
) -> None:
    """Call `write` for each position of a range, `lanes` at a time, and then in narrower vectors.

    Where writing twice is harmless, `overlap` covers the rest with vectors that overlap.
    """
    count = code.let("count", last - first)
    narrower = [lanes >> shift for shift in range(1, lanes.bit_length())]

    def vector(start: Expr, width: int) -> None:
        with code.lanes(width) as lane:
            write(start + lane)

    def whole(number: Expr) -> None:
        with code.loop("vector", number) as step:
            vector(first + step * lanes, lanes)

    def long() -> None:
        whole(shift_down(count - 1, lanes))
        vector(last - lanes, lanes)

    def both_ends(width: int) -> None:
        vector(first, width)
        if width > 1:
            vector(last - width, width)

    if overlap:
        short = ((count >= width, partial(both_ends, width)) for width in narrower)
        code.first_of((count >= lanes, long), *short)
        return
    whole(shift_down(count, lanes))
    for width in narrower:
        with code.when((count & width) != 0):
            vector(first + (count & -2 * width), width)
