"""Positions that are checked ahead of their stage, so that its rule sees plain arithmetic.

These are positions that the loop extents bound, that run over a range loaded from memory, or that
another position or a loop's extent depends on.
"""

from dataclasses import replace
from functools import reduce

import tvm
import tvm_ffi
from tvm import tirx

from topi import tir
from topi.tir import CallExpr, Expr, Position, Requirement, i64

from ._checks import Check, position_check
from ._stages import Axis, S, Stage, change_axes, loads

_RANGE_ERROR = "a reduction's range must not decrease or overrun, but %lld is outside %lld to %lld"
_MODES_WITHOUT_REMAPPING = "raise", "strict", "fast", tir.TRUSTED


def settle(stage: S) -> tuple[S, list[Check]]:
    """Returns the stage without nested positions, and the checks that must precede it."""
    for axis in stage.all_axes():
        if loads(axis.extent) and not tir.calls(axis.extent, tir.REQUIRE):
            stage = _with_checked_range(stage, axis)
    stage, bounded = _without_bounded(stage)
    stage, conditional = _without_finer_conditions(stage)
    bounded += conditional
    extents, found = [axis.extent for axis in stage.all_axes()], tir.positions(stage.parts())
    if not tir.positions([*extents, *(x.marker().args for x in found)]):
        return stage, bounded
    inner = tir.positions([*extents, *(x.raw for x in found)])
    # A bad inner index makes the outer one invalid too. If that one raises, the stage detects both.
    unnoticed = tir.calls([*extents, *(x.raw for x in found if not _can_fail(x))], tir.POSITION)
    checks = []
    for index in inner:
        if check := position_check(stage, _plain(index)):
            is_first = any(tir.equal(index.marker(), x) for x in unnoticed)
            checks.append(made_first(check) if is_first else check)
    stage = change_axes(
        stage, lambda axes: tuple(replace(x, extent=tir.without_checks(x.extent)) for x in axes)
    )
    return stage.map(_outermost_only), bounded + checks


def _without_finer_conditions(stage: S) -> tuple[S, list[Check]]:
    """Checks ahead of the stage each index whose condition varies along more axes than it does.

    A rule binds an index once for its row, where a condition on each element is not known.
    """
    checks: list[Check] = []

    def is_finer(index: Position) -> bool:
        return index.is_in_branch and any(
            tir.uses(index.when, x.var) and not tir.uses(index.raw, x.var) for x in stage.all_axes()
        )

    def harmless(call: CallExpr) -> Expr:
        if not is_finer(index := Position.of(call)):
            return call
        if check := position_check(stage, _plain(index)):
            checks.append(made_first(check))
        return replace(index, when=tir.FALSE).marker()

    if not any(map(is_finer, tir.positions(stage.parts()))):
        return stage, []
    return stage.map(lambda part: tir.rewrite_calls(part, tir.POSITION, harmless)), checks


def made_first(check: Check) -> Check:
    return (
        replace(check, make_first=tir.TRUE, can_fail_midway=False)
        if check.can_fail_midway
        else check
    )


def _can_fail(index: Position) -> bool:
    return index.raises and not tir.is_constant(index.valid(), 1)


def _plain(index: Position) -> Position:
    when = None if index.when is None else tir.without_checks(index.when)
    return replace(index, raw=tir.without_checks(index.raw), when=when)


def _outermost_only(root: Expr) -> Expr:
    def outermost(call: CallExpr) -> Expr:
        if not tir.is_call(call, tir.POSITION):
            return call
        index = Position.of(call)
        plain, inner = (
            _plain(index),
            [_plain(x).valid() for x in tir.positions(index.raw) if _can_fail(x)],
        )
        if not inner or not _can_fail(index):
            return plain.marker()
        spoilt = tirx.max_value(tir.dtype_of(index.raw))
        return replace(plain, raw=tirx.Select(tir.all_of(inner), plain.raw, spoilt)).marker()

    return tvm_ffi.structural_map(root, (tvm.ir.Call, outermost), order="pre")


def _with_checked_range(stage: S, axis: Axis) -> S:
    """Checks the two ends of a loaded range once, instead of checking each iteration."""
    extent = axis.extent
    end, start = (extent.a, extent.b) if isinstance(extent, tirx.Sub) else (extent, i64(0))
    turns = axis.var if tir.is_constant(start, 0) else start + axis.var

    def walks(index: Position) -> bool:
        return (
            index.when is None
            and index.mode in _MODES_WITHOUT_REMAPPING
            and tir.equal(index.raw, turns)
        )

    lengths = tir.distinct(x.length for x in tir.positions(stage.parts()) if walks(x))
    limit = reduce(tirx.min, lengths) if lengths else tirx.max_value("int64")
    lowest = i64(0) if lengths else tirx.min_value("int64")
    fits = (
        Requirement(start, lowest, limit, _RANGE_ERROR),
        Requirement(end, start, limit, _RANGE_ERROR),
    )
    checked = Axis(axis.var, tir.guarded(tir.all_of(x.marker() for x in fits), extent, i64(0)))
    stage = change_axes(
        stage, lambda axes: tuple(checked if x.var.same_as(axis.var) else x for x in axes)
    )
    return stage.map(
        lambda part: tir.rewrite_calls(
            part, tir.POSITION, lambda x: turns if walks(Position.of(x)) else x
        )
    )


def _without_bounded(stage: S) -> tuple[S, list[Check]]:
    """Replaces positions that the loop extents bound with plain indices, and returns their checks.

    `x[i + j]` is in range if its last iteration is. Only otherwise is every iteration checked.
    """
    checks: list[Check] = []

    def plain(call: CallExpr) -> Expr:
        index = Position.of(call)
        if (
            index.mode not in _MODES_WITHOUT_REMAPPING
            or index.is_in_branch
            or (top := _largest(stage, index.raw)) is None
        ):
            return call
        if check := position_check(stage, index):
            checks.append(replace(check, make_first=top >= index.length, can_fail_midway=False))
        return index.raw

    if not any(_largest(stage, x.raw) is not None for x in tir.positions(stage.parts())):
        return stage, []
    return stage.map(lambda part: tir.rewrite_calls(part, tir.POSITION, plain)), checks


def _largest(stage: Stage, index: Expr) -> Expr | None:
    """A bound on an index that is made from loop variables, and is never negative."""
    if isinstance(index, tirx.IntImm):
        return index if int(index) >= 0 and str(index.ty.dtype) == "int64" else None
    if isinstance(index, tirx.Var):
        extents = (x.extent for x in stage.all_axes() if x.var.same_as(index))
        return next((extent - 1 for extent in extents if not loads(extent)), None)
    if not isinstance(index, tirx.Add | tirx.Mul | tirx.FloorDiv | tirx.FloorMod):
        return None
    first, second = _largest(stage, index.a), _largest(stage, index.b)
    if first is None or second is None:
        return None
    if isinstance(index, tirx.Add | tirx.Mul):
        return first + second if isinstance(index, tirx.Add) else first * second
    if not isinstance(index.b, tirx.IntImm):
        return None
    return first // second if isinstance(index, tirx.FloorDiv) else tirx.min(first, second - 1)
