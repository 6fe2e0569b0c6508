"""The GPU rule for reductions: a thread for each piece of output, which walks its terms in order.

Long reductions are divided by `_parts`, and those along a row of memory by `_teams`.
"""

from functools import partial

from tvm import tirx

from topi import tir
from topi.tir import Code, Expr, Load, i64

from ..analysis import Fold, Reduce, Step, Values, every, loads, size
from . import _atomics, _teams
from ._device import Device, Variant, each_item, each_variant
from ._gather import wide_accesses, write_out
from ._parts import Parts
from ._walk import walk


def reduce(device: Device, step: Step) -> str | None:
    if not isinstance(stage := step.stage, Reduce):
        return None
    fold = Fold.of(stage)
    if fold and not device.row_checks and _teams.suits(fold):
        device.code.branch(
            _teams.fits(fold),
            lambda: _teams.reduce(device, fold),
            lambda: write_reduction(device, stage),
        )
        return "sum along rows"
    write_reduction(device, stage)
    return "gather-reduce rows" if _wide_accesses(stage) else "gather-reduce elements"


def write_reduction(
    device: Device,
    stage: Reduce,
    in_order: bool = False,
    only_where: Expr = tir.TRUE,
    terms: Expr | None = None,
) -> None:
    """Writes the outputs for which `only_where` holds. `terms` bounds the terms of all rows."""
    code, fold = device.code, Fold.of(stage, in_order)
    parts = Parts(device, fold, terms) if fold and not in_order else None
    parts = None if parts and tir.is_constant(parts.are_needed, 0) else parts

    def initial(variant: Variant, at: Values) -> list[Expr]:
        return variant.lane_values(code, stage.initial, at)

    def finish(variant: Variant, at: Values, totals: list[Expr]) -> None:
        held = code.array("held", variant.lanes, tir.dtype_of(stage.target))
        finished = variant.lane_values(
            code, _with_lengths_read_once(code, stage, at), at, stage.total
        )
        for lane, (value, total) in enumerate(zip(finished, totals, strict=True)):
            value = (
                fold.finished(value, total) if fold else tir.substitute(value, {stage.total: total})
            )
            code.store(held, lane, _atomics.rounded(value) if in_order else value)
        write_out(code, variant, tir.substitute(stage.target, at), held, 0)

    def finish_long(variant: Variant, at: Values, totals: list[Expr]) -> None:
        assert fold
        pairs = zip(initial(variant, at), totals, strict=True)
        finish(variant, at, [fold.merge(x.astype(fold.joined_type), y) for x, y in pairs])

    def whole_row(variant: Variant, at: Values, length: Expr) -> None:
        if fold:
            totals = walk(device, fold, variant, at, initial(variant, at), length)
        else:
            totals = code.array("totals", variant.lanes, tir.dtype_of(stage.total))
            for lane, value in enumerate(initial(variant, at)):
                code.store(totals, lane, value)
            with every(code, stage.over, at) as term:
                value = device.bind(tir.substitute(stage.value, term), at)
                for lane, updated in enumerate(variant.lane_values(code, value, at, stage.total)):
                    code.store(totals, lane, tir.substitute(updated, {stage.total: totals[lane]}))
        finish(variant, at, [totals[lane] for lane in range(variant.lanes)])

    def row(variant: Variant, at: Values) -> None:
        with code.when(tir.substitute(only_where, at)):
            length = code.let("length", tir.substitute(size(stage.over), at) if fold else 0)
            code.branch(
                parts.is_long(length) if parts and parts.is_ragged else False,
                lambda: parts.claim(at, length) if parts else None,
                lambda: whole_row(variant, at, length),
            )

    def write(variant: Variant) -> None:
        outputs = variant.total
        if parts:
            parts.allocate(variant)
            if not parts.is_ragged:  # all rows are long, or none is
                outputs = tirx.Select(parts.are_needed, i64(0), outputs)
        with each_item(device, outputs) as item:
            at = variant.values_at(code, item)
            code.branch(
                tir.substitute(tir.all_of(check.valid for check in device.row_checks), at),
                lambda: row(variant, at),
                lambda: None if device.flag is None else code.store(device.flag, 0, i64(1)),
            )
        if parts:
            parts.reduce(variant, finish_long)

    # Each thread has many terms, so 32-bit offsets would save little beside them.
    each_variant(device, stage, _wide_accesses(stage), write, try_narrow=False)


def _wide_accesses(stage: Reduce) -> list[Load]:
    values = [stage.value, stage.initial, stage.finish]
    return wide_accesses(stage, values, [axis.extent for axis in stage.over])


def _with_lengths_read_once(code: Code, stage: Reduce, at: Values) -> Expr:
    """Returns the stage's finish, with each loaded length read once into a cell.

    TVM's simplifier would otherwise take minutes over the nested conditions of a mean.
    """
    finish = stage.finish
    for length in (axis.extent for axis in stage.over):
        if loads(length) and not any(tir.uses(length, axis.var) for axis in stage.over):
            cell = code.cell("length", tir.substitute(length, at))
            finish = tir.rewrite(finish, type(length), partial(_replaced, length, cell[0]))
    return finish


def _replaced(old: Expr, new: Expr, found: Expr) -> Expr:
    return new if tir.equal(found, old) else found
