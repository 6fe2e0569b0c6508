"""Finding the rows that a stage reaches through its indices, and requesting them early."""

from tvm import tirx

from topi._code import Code
from topi._expr import Expr, any_of, calls, distinct, i64, is_constant, rewrite_calls, substitute
from topi._modes import POSITION, Position

from .._memory import count, item_bytes, offset_of, stride, total_bytes
from .._stages import Axes, Values, loads
from ._machine import PRIVATE_CACHE_BYTES, Kernel, prefetch, prefetch_row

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
