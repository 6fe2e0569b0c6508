"""The GPU rules for scatters that give each update a thread."""

from typing import cast

from tvm import tirx

from topi.spec import is_float
from topi.tir import Expr, Load, dtype_of, i64, ravel_index, substitute, uses

from .. import analysis
from ..analysis import Accumulate, Axes, Scatter, Step, Values
from . import _atomics, _private
from ._device import WIDE_BYTES, Device, Variant, each_item, each_variant, wide_loads


def without_conflicts(device: Device, step: Step) -> str | None:
    """The rule for plain stores, where no two updates collide or those that do are equal."""
    if not isinstance(stage := step.stage, Scatter) or isinstance(stage, Accumulate):
        return None
    shared = [axis.var for axis in stage.axes if axis not in step.private]
    same_value = stage.combiner == "update" and not any(uses(stage.value, var) for var in shared)
    if shared and not same_value and stage.combiner != "divide":  # a mean divides each row once
        return None
    _plain(device, stage, analysis.scatter_rows(step)[1], stage.guard)
    return "scatter"


def needs_sort(stage: Scatter, deterministic: bool) -> bool:
    """Whether the updates of `stage` must be sorted, because atomics cannot combine them."""
    in_fixed_order = (deterministic or stage.is_total) and is_float(dtype_of(stage.target))
    return in_fixed_order or isinstance(stage, Accumulate) or not _atomics.supports(stage.target)


def by_atomics(device: Device, step: Step) -> str | None:
    if not isinstance(stage := step.stage, Scatter) or needs_sort(stage, device.deterministic):
        return None
    code, tail = device.code, analysis.scatter_rows(step)[1]
    has_lanes = (stage.combiner, dtype_of(stage.target)) == ("add", "float32")
    wide = _wide_accesses(stage, tail) if has_lanes else []

    def write(variant: Variant) -> None:
        with each_item(device, variant.total) as item:
            at = variant.values_at(code, item)
            target, value, guard = _bound(device, stage, stage.guard, at)
            with code.when(variant.addressed(guard)):
                target, values = variant.addressed(target), variant.lane_values(code, value, at)
                if has_lanes:
                    _atomics.add_float32(code, target, values)
                else:
                    _atomics.apply(code, stage.combiner, target, *values)

    code.branch(
        _private.pay(device, stage),
        lambda: _private.add(device, stage),
        lambda: each_variant(device, stage, wide, write),
    )
    return "scatter by atomics"


def _bound(device: Device, stage: Scatter, guard: Expr, at: Values) -> tuple[Load, Expr, Expr]:
    """Returns the target, value and guard at `at`. In the value, only positions are bound."""
    target, value, guard = device.bind([stage.target, stage.value, guard], at)
    return cast(Load, substitute(target, at)), value, substitute(guard, at)


def _wide_accesses(stage: Scatter, tail: Axes) -> list[Load]:
    lanes = WIDE_BYTES // analysis.item_bytes(stage.target)
    target = wide_loads(stage.target, tail[-1].var, lanes) if tail else []
    return target and target + wide_loads(stage.value, tail[-1].var, lanes)


def _plain(device: Device, stage: Scatter, tail: Axes, chosen: Expr) -> None:
    """Write without atomics, where `chosen` holds."""
    code, wide = device.code, _wide_accesses(stage, tail) if stage.combiner == "update" else []

    def write(variant: Variant) -> None:
        with each_item(device, variant.total) as item:
            at = variant.values_at(code, item)
            target, value, guard = _bound(device, stage, chosen, at)
            with code.when(guard):
                values = variant.lane_values(code, value, at)
                if variant.lanes == 1:
                    variant.store(
                        code, target, _atomics.exact_step(stage.combiner, target, values[0])
                    )
                    return
                held = code.array("held", variant.lanes, dtype_of(target))
                for lane, each in enumerate(values):
                    code.store(held, lane, each)
                variant.move(code, target, held, 0, reading=False)

    each_variant(device, stage, wide, write)


def by_claims(device: Device, step: Step) -> str | None:
    """The rule for replacing writes. Updates claim rows by an atomic max, and the last writes."""
    if not isinstance(stage := step.stage, Scatter) or stage.combiner != "update" or not step.rows:
        return None
    code, (outer, tail), (row, rows) = device.code, analysis.scatter_rows(step), step.rows
    claims = code.array("claims", rows, "int64", "global")
    turn = ravel_index([axis.var for axis in outer], [axis.extent for axis in outer])
    # Only the rows that are written are reset, so the cost does not grow with the destination.
    for combiner, value in (("update", i64(-1)), ("max", turn)):
        with each_item(device, analysis.size(outer)) as item:
            at = Variant(outer).values_at(code, item)
            number, guard = substitute(device.bind([row, stage.guard], at), at)
            with code.when(guard):
                if combiner == "update":
                    code.store(claims, number, value)
                else:
                    _atomics.apply(code, combiner, claims[number], substitute(value, at))
    _plain(device, stage, tail, tirx.if_then_else(stage.guard, claims[row].equal(turn), False))
    return "scatter by claims"
