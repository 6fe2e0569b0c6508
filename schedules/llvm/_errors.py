"""Raising from a CPU kernel.

An assertion inside a parallel loop can be lost, so threads only set a flag. The calling thread
then finds the first offender, which is the same one at any thread count.
"""

from tvm import tirx

from topi.tir import FALSE, Buffer, Code, Expr, i64, positions, substitute

from ..analysis import Check, Scatter, Stage, count, loads, size, total_bytes
from ._loops import runs
from ._machine import Context
from ._positions import holds_along
from ._threads import Share, share_out

_INDEX_WORK = 8


def scan(context: Context, check: Check) -> None:
    """Set the flag if `check` fails anywhere: all threads, and no branch per index."""
    code = context.code
    if not check.axes or any(loads(axis.extent) for axis in check.axes):
        code.store(context.flag, 0, i64(1))  # leaves it to `report`
        return

    def body(share: Share) -> None:
        with runs(code, check.axes, share) as (at, first, last):
            holds = holds_along(code, substitute(check.valid, at), check.axes[-1], first, last)
            with code.when(tirx.Not(holds)):
                code.store(context.flag, 0, i64(1))

    with code.when(size(check.axes) > 0):
        share_out(context, size(check.axes) * _INDEX_WORK, body)


def cheaper_to_undo(context: Context, stage: Stage) -> Expr:
    """Whether saving a scatter's whole destination costs less than reading its indices twice."""
    if not isinstance(stage, Scatter) or not context.memory.is_compact(stage.target.source):
        return FALSE
    destination, *others = stage.written()
    if others:
        return FALSE
    indices = [load.source for index in positions(stage.target) for load in loads(index.raw)]
    many = sum(map(count, indices), i64(0)) >= total_bytes(destination)
    return tirx.all(total_bytes(destination) <= context.thresholds.private_cache_bytes, many)


def copy(code: Code, source: Buffer, target: Buffer, length: Expr) -> None:
    with code.loop("element", length) as step:
        code.store(target, step, source[step])
