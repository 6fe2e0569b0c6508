"""The CPU rule for means, and for sums and products that run in a wider type."""

from dataclasses import replace
from functools import partial

from tvm import tirx

from topi.tir import FALSE, TRUE, Expr, Load, dtype_of, i64, variable

from ..analysis import Accumulate, Axis, Map, Scatter, Step, size
from . import _gather, _grouped, _scatter
from ._machine import Context
from ._scatter import PRIVATE_TABLES, Strategy, run_first
from ._updates import Updates

# Up to this ratio, dense scratch is cheaper than a sort and still proportional to the updates.
_MAX_DENSE_ELEMENTS_PER_UPDATE = 4


def accumulate(context: Context, step: Step) -> str | None:
    # If no destination gets more than one update, the ordinary scatter rule handles the stage.
    if not isinstance(step.stage, Accumulate) or len(step.private) == len(step.stage.axes):
        return None
    updates = Updates.of(context, step)
    strategies = (
        PRIVATE_TABLES,
        Strategy("dense totals", _is_dense, _in_dense_totals),
        Strategy("groups", lambda updates: TRUE, partial(_grouped.scatter, has_threads=False)),
    )
    # A min or max becomes an `Accumulate` stage only where private tables apply.
    if step.stage.combiner in ("min", "max"):
        PRIVATE_TABLES.scatter(updates)
    else:
        run_first(updates, strategies)
    return "accumulate rows" if updates.tail else "accumulate elements"


def _is_dense(updates: Updates) -> Expr:
    if updates.tail:
        return FALSE
    return updates.row_count <= size(updates.outer) * _MAX_DENSE_ELEMENTS_PER_UPDATE


def _in_dense_totals(updates: Updates) -> None:
    """Widen every element into scratch, scatter into that, and narrow those that changed."""
    context, stage = updates.context, updates.stage
    assert isinstance(stage, Accumulate)
    element = Axis(variable("element"), updates.row_count)
    target = updates.target_in_row(element.var)

    def fill(into: Load, value: Expr) -> None:
        with context.code.when(element.extent > 0):
            _gather.elementwise(context, Step(Map((element,), into, value), []))

    def scattered(name: str, initial: Expr, value: Expr, combiner: str) -> Load:
        scratch = context.code.array(name, element.extent, dtype_of(value), "global")
        fill(scratch[element.var], initial)
        plain = Scatter(
            stage.axes,
            scratch[updates.row_number],
            value,
            stage.guard,
            combiner,
            is_total=stage.is_total,
        )
        _scatter.apply_all(replace(updates, stage=plain, target_in_row=scratch.__getitem__))
        return scratch[element.var]

    total = scattered("totals", stage.initial(target), stage.value, stage.combiner)
    if stage.averages or not stage.include_self:
        count: Expr = scattered("counts", i64(0), i64(1), "add")
    else:
        bits, old_bits = (tirx.reinterpret("int32", x) for x in (total, stage.initial(target)))
        count = i64(bits != old_bits)
    fill(target, tirx.Select(count > 0, stage.finish(total, count), target))
