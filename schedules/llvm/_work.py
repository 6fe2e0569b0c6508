"""Estimates of work, which decide whether threads pay. The unit is a byte streamed from cache."""

import tvm
from tvm import tirx

from topi.tir import FORMULA, Expr, Load, any_of, collect, i64, is_call, positions

from ..analysis import Reduce, count, item_bytes, loads, size, total_bytes
from ._machine import Context

ELEMENT_WORK = 12  # one indexed access
MISS_WORK = 64  # one indexed access to a table beyond the private cache
CALL_WORK = 64  # one call of exp, erf or the like


def element_work(value: Expr, target: Expr) -> int:
    costly = [
        x
        for x in collect(value, tvm.ir.Call)
        if str(x.ty.dtype).startswith("float") and not is_call(x, FORMULA)
    ]
    return item_bytes(target) * max(len(loads(value)) // 2, 1) + CALL_WORK * len(costly)


def beyond_cache(context: Context, accesses: list[Load]) -> Expr:
    cache = context.thresholds.private_cache_bytes
    return any_of(total_bytes(load.source) > cache for load in accesses)


def access_work(context: Context, tables: list[Load]) -> Expr:
    far = beyond_cache(context, tables)
    if isinstance(far, tirx.IntImm):
        return i64(MISS_WORK if int(far) else ELEMENT_WORK)
    return tirx.Select(far, i64(MISS_WORK), i64(ELEMENT_WORK))


def reduction_work(stage: Reduce) -> Expr:
    indices = [load.source for index in positions(stage.value) for load in loads(index.raw)]
    each = element_work(stage.value, stage.total)
    if any(loads(axis.extent) for axis in stage.over):
        # Ragged bags hold, between them, about as many members as there are indices.
        members = size(stage.axes[:-1]) + sum(map(count, indices), i64(0))
        return members * (size(stage.axes[-1:]) * each + MISS_WORK)
    return size(stage.axes) * (size(stage.over) + 1) * each
