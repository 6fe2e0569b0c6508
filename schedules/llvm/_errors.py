"""Raising from a CPU kernel.

An assertion inside a parallel loop can be lost, so threads only set a flag. The calling thread
then finds the first offender, which is the same one at any thread count.
"""

from dataclasses import replace

import tvm
from tvm import tirx

from topi import tir
from topi.tir import Buffer, Expr, i64

from ..analysis import (
    Axes,
    Axis,
    Check,
    Scatter,
    Stage,
    count,
    loads,
    size,
    stride,
    total_bytes,
)
from ._loops import runs, store_at
from ._machine import Context
from ._positions import holds_along
from ._threads import Share, share_out

_INDEX_WORK = 8


def scan_ahead(context: Context, checks: list[Check]) -> list[Check]:
    """Scans in one loop the checks that always precede their stage, such as those on offsets.

    Returns the checks that were scanned. They all hold unless the flag is set.
    """
    ready = [x for x in checks if tir.is_constant(x.make_first, 1) and _can_scan(x)]
    # A load whose address is itself loaded may be safe only after an earlier check.
    ready = [x for x in ready if not any(loads(list(y.indices)) for y in loads(x.valid))]
    together = [x for x in ready if x.axes == ready[0].axes]
    if together:
        scan(context, replace(together[0], valid=tir.all_of(x.valid for x in together)))
    return together


def _can_scan(check: Check) -> bool:
    return bool(check.axes) and not any(loads(axis.extent) for axis in check.axes)


def scan(context: Context, check: Check) -> None:
    """Sets the flag if `check` fails anywhere, using all threads and no branch per index."""
    code = context.code
    if not _can_scan(check):
        code.store(context.flag, 0, i64(1))  # `report` then makes the check
        return

    axes, valid = _as_one_run(check.axes, check.valid)

    def body(share: Share) -> None:
        with runs(code, axes, share) as (at, first, last):
            holds = holds_along(code, tir.substitute(valid, at), axes[-1], first, last)
            with code.when(tirx.Not(holds)):
                code.store(context.flag, 0, i64(1))

    with code.when(size(check.axes) > 0):
        share_out(context, size(check.axes) * _INDEX_WORK, body)


def _as_one_run(axes: Axes, valid: Expr) -> tuple[Axes, Expr]:
    """Merges the last axes while they are contiguous, because a short run is slow to test."""
    if len(axes) < 2:
        return axes, valid
    *lead, outer, inner = axes
    apart = tir.rewrite(valid, tvm.ir.TensorLoad, lambda load: tirx.Var("loaded", load.ty))
    if (
        tir.uses(apart, outer.var)
        or tir.uses(apart, inner.var)
        or tir.uses(inner.extent, outer.var)
    ):
        return axes, valid
    for load in loads(valid):
        step = stride(load, inner.var)
        gap = tir.simplify(stride(load, outer.var) - step * inner.extent)
        if not isinstance(step, tirx.IntImm) or not tir.is_constant(gap, 0):
            return axes, valid
    joined = Axis(inner.var, outer.extent * inner.extent)
    return _as_one_run((*lead, joined), tir.substitute(valid, {outer.var: i64(0)}))


def cheaper_to_undo(context: Context, stage: Stage) -> Expr:
    """Whether saving a scatter's whole destination costs less than reading its indices twice."""
    if not isinstance(stage, Scatter):
        return tir.FALSE
    destination, *others = stage.written()
    if others:
        return tir.FALSE
    indices = [load.source for index in tir.positions(stage.target) for load in loads(index.raw)]
    many = sum(map(count, indices), i64(0)) >= total_bytes(destination)
    return tirx.all(total_bytes(destination) <= context.thresholds.private_cache_bytes, many)


def copy(context: Context, source: Buffer, target: Buffer, length: Expr) -> None:
    with context.code.loop("element", length) as step:
        old, new = (context.memory.element(x, step) for x in (target, source))
        store_at(context.code, old, new, {})
