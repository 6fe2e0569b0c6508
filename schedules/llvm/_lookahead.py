"""The rows that later members of a bag will read, for prefetching."""

from collections.abc import Callable
from dataclasses import replace

import tvm
from tvm import tirx

from topi import tir
from topi.tir import CallExpr, Expr, Load, Position

from ..analysis import Reduce, Values, count, loads, offset_of, stride
from ._intrinsics import likely
from ._machine import Context
from ._prefetch import Upcoming, indexed_loads


def later_members(context: Context, stage: Reduce, at: Values, ahead: Expr) -> Upcoming:
    """Returns the accesses of the member `ahead` places later, in the next bag if possible."""
    if not stage.over:
        return Upcoming(context.code, [])
    member = stage.over[-1].var

    def later(load: Load) -> Expr:
        if _is_contiguous(context, load, member):
            return load.source[tirx.min(offset_of(load) + ahead, count(load.source) - 1)]
        return tir.substitute(load, {member: tirx.min(member + ahead, stage.over[-1].extent - 1)})

    def later_position(call: CallExpr) -> Expr:
        index = Position.of(call)
        return replace(index, raw=tir.rewrite(index.raw, tvm.ir.TensorLoad, later)).marker()

    tables = [
        tir.rewrite_calls(x, tir.POSITION, later_position) for x in indexed_loads([stage.value])
    ]
    return Upcoming.at(context.code, tables, at)


def unclamped_members(
    context: Context, stage: Reduce, last: Expr, furthest: Expr
) -> tuple[Expr, Callable[[Values, Expr], Upcoming]] | None:
    """Returns a condition and a cheaper `later_members`, or None if the stage's form has none.

    The condition is that the members before `last` can look `furthest` ahead in the index array. It
    is tested once per bag, and an index out of range only skips its prefetch. Clamping each later
    index and its address would take a tenth of a cached row's time.
    """
    tables, indices = indexed_loads([stage.value]), tir.positions(stage.value)
    if not len(indices) == len(stage.over) == 1:
        return None
    (index,), (member,) = indices, stage.over
    found = loads(index.raw)
    if len(found) != 1 or not _is_contiguous(context, load := found[0], member.var):
        return None
    end = tir.substitute(offset_of(load), {member.var: last})
    has_room = tir.guarded(last > 0, end + furthest <= count(load.source), tir.FALSE)

    def upcoming(at: Values, ahead: Expr) -> Upcoming:
        later = Position.of(
            tir.substitute(index.marker(), at | {member.var: at[member.var] + ahead})
        )
        later = replace(later, raw=context.code.let("later", later.raw))
        rows = tir.rewrite_calls(
            tir.substitute(tables, at), tir.POSITION, lambda _: later.unchecked()
        )
        return Upcoming(context.code, list(rows), likely(later.inside()))

    return has_room, upcoming


def _is_contiguous(context: Context, load: Load, member: Expr) -> bool:
    return context.memory.is_compact(load.source) and tir.is_constant(stride(load, member), 1)
