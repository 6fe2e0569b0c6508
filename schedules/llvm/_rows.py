"""Finding the rows that a stage reaches through its indices, and requesting them early."""

from topi._code import Code
from topi._expr import Expr, any_of, calls, distinct, i64, is_constant, rewrite_calls, substitute
from topi._modes import POSITION, Position

from .._memory import stride, total_bytes
from .._stages import Axes, Values, loads
from ._machine import PRIVATE_CACHE_BYTES, prefetch, prefetch_row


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
