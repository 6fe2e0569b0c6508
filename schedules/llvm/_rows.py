"""Rows on their way through memory: requested early, and streamed out."""

from tvm import tirx

from topi._code import Buffer, Code
from topi._expr import (
    Expr,
    any_of,
    calls,
    distinct,
    dtype_of,
    i64,
    is_constant,
    rewrite_calls,
    substitute,
)
from topi._modes import POSITION, Position

from .._memory import count, item_bytes, offset_of, stride, total_bytes
from .._stages import Axes, Axis, Values, loads
from ._machine import (
    PRIVATE_CACHE_BYTES,
    STREAM_UNIT_BYTES,
    Kernel,
    prefetch,
    prefetch_row,
    shift_down,
    stream,
)

_STREAM_AHEAD_BYTES = 2048  # the hardware follows a stream poorly between random accesses


def indexed_loads(root: list[Expr]) -> list[Expr]:
    return distinct(load for load in loads(root) if calls(list(load.indices), POSITION))


def beyond_cache(accesses: list[Expr]) -> Expr:
    return any_of(total_bytes(load.source) > PRIVATE_CACHE_BYTES for load in accesses)


def prefetch_rows(code: Code, accesses: list[Expr], tail: Axes, at: Values) -> None:
    """Request the rows that `accesses` will touch at the point `at`, if their table is far."""
    start = at | {axis.var: i64(0) for axis in tail}
    for load in accesses:
        first = rewrite_calls(substitute(load, start), POSITION, lambda x: Position.of(x).guess())
        with code.when(beyond_cache([load])):
            if tail and is_constant(stride(load, tail[-1].var), 1):
                prefetch_row(code, first, tail[-1].extent)
            else:
                prefetch(code, first)


def prefetch_streams(kernel: Kernel, root: list[Expr], var: Expr, at: Expr) -> None:
    """Request what lies ahead in the arrays that `root` reads in order along `var`."""
    for load in distinct(loads(root)):
        in_order = not calls(load, POSITION) and is_constant(stride(load, var), 1)
        if in_order and kernel.memory.is_compact(load.source):
            ahead = substitute(offset_of(load), {var: at}) + _STREAM_AHEAD_BYTES // item_bytes(load)
            prefetch(kernel.code, load.source[tirx.min(ahead, count(load.source) - 1)])


def stream_row(code: Code, target: Expr, value: Expr, column: Axis) -> None:
    """Write a row around the caches. Its address and its length are whole streaming units."""
    unit = STREAM_UNIT_BYTES // item_bytes(target)
    with code.loop("unit", shift_down(column.extent, unit)) as step:
        staged = code.array("staged", unit, dtype_of(target))
        with code.lanes(unit) as lane:
            code.store(staged, lane, substitute(value, {column.var: step * unit + lane}))
        stream_staged(code, substitute(target, {column.var: step * unit}), staged)


def stream_staged(code: Code, first: Expr, staged: Buffer) -> None:
    for piece in range(0, int(count(staged)), STREAM_UNIT_BYTES // item_bytes(staged)):
        stream(code, first.source[offset_of(first) + piece], staged[piece])
