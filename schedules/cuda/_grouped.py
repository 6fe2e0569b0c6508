"""The GPU rules that sort by destination: scatters in a fixed order, and grouping."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import cast

from tvm import tirx

from topi import tir
from topi.spec import accumulator, is_float
from topi.tir import Expr, i64

from .. import analysis
from ..analysis import Accumulate, Axes, Axis, Group, Reduce, Scatter, Stage, Step, Values, Winners
from ._device import Device, each_item
from ._reduce import write_reduction
from ._scatter import needs_sort
from ._sort import SortedItems, sort_by_key


class Sorts:
    """A cache of a function's sorts, so that stages with the same keys share one."""

    def __init__(self) -> None:
        self._made: list[tuple[list[Expr], SortedItems]] = []

    def by(self, device: Device, axes: Axes, key: Expr, limit: Expr, stage: Stage) -> SortedItems:
        only_if = tirx.all(device.is_live, stage.only_if)
        form = analysis.comparable(axes, [key, limit, only_if])
        if found := [made for other, made in self._made if tir.equal(form, other)]:
            return found[0]

        def key_at(at: Values) -> Expr:
            return tir.substitute(device.bind(key, at), at)

        self._made.append((form, sort_by_key(device, axes, key_at, limit, only_if)))
        return self._made[-1][1]

    def forget_what_changes(self, stage: Stage) -> None:
        written = stage.written()
        self._made = [
            x for x in self._made if not any(tir.uses(x[0], buffer) for buffer in written)
        ]


@dataclass(frozen=True)
class Runs:
    """A scatter's updates, sorted by destination. Each run of them is a row of a reduction."""

    reduction: Reduce
    row: Expr  # the number of a run's destination
    point: Expr  # a member's place among the updates
    has_members: Expr
    members: Expr  # the number of members in all runs


@contextmanager
def sorted_runs(device: Device, step: Step) -> Iterator[Runs]:
    """Sorts a scatter's updates and yields their runs. The body runs only if the stage has work."""
    stage, (outer, tail) = step.stage, analysis.scatter_rows(step)
    assert isinstance(stage, Scatter) and step.rows and step.target_in_row
    row, rows = step.rows
    updates = device.sorts.by(device, outer, tir.guarded(stage.guard, row, rows), rows, stage)
    with device.if_it_has_work(stage):
        count, bounds = updates.runs(device)
        run, member = tir.variable("run"), tir.variable("member")
        start, length = bounds[run], bounds[run + 1] - bounds[run]
        target = step.target_in_row(updates.key(start))
        term = tir.substitute(stage.value, analysis.values_at(outer, updates.point(start + member)))
        wide = stage if isinstance(stage, Accumulate) else None
        initial = wide.initial(target) if wide else target
        total = tir.variable("total", tir.dtype_of(initial))
        reduction = Reduce(
            (Axis(run, count), *tail),
            target,
            tir.combine(stage.combiner, total, term),
            (Axis(member, length),),
            total,
            initial,
            wide.finish(total, length) if wide else total,
        )
        yield Runs(
            reduction, updates.key(start), updates.point(start + member), length > 0, updates.count
        )


def scatter_in_order(device: Device, step: Step) -> str | None:
    if not isinstance(stage := step.stage, Scatter):
        return None
    with sorted_runs(device, step) as runs:
        write_reduction(
            device, runs.reduction, stage.rounds_in_order, runs.has_members, runs.members
        )
    return "scatter by sorting"


def with_fills_merged(steps: list[Step], deterministic: bool) -> list[Step]:
    """Drops the stage that fills a scatter's destinations first, where the scatter is sorted."""
    merged = steps[:1]
    for step in steps[1:]:
        both = analysis.without_fill(merged[-1], step)
        if both and needs_sort(cast(Scatter, step.stage), deterministic):
            merged[-1] = both
        else:
            merged.append(step)
    return merged


def first_winners(device: Device, step: Step) -> str | None:
    """The rule for an argmax or argmin. It finds each run's extreme, then where it first occurs."""
    if not isinstance(stage := step.stage, Winners):
        return None
    as_positions = replace(stage, value=stage.axes[0].var, combiner="min")
    with sorted_runs(device, replace(step, stage=as_positions)) as runs:
        firsts, ((run,), dtype) = runs.reduction, (runs.reduction.axes, tir.dtype_of(stage.value))
        wide, member = accumulator(dtype), runs.point
        value = tir.substitute(stage.value, {stage.axes[0].var: member}).astype(wide)
        peak, total = (
            device.code.array("peaks", run.extent, wide, "global")[run.var],
            tir.variable("total", wide),
        )
        step_to_peak, start = (
            tir.combine(stage.combiner, total, value),
            tir.identity(stage.combiner, wide),
        )
        peaks = Reduce(firsts.axes, peak, step_to_peak, firsts.over, total, start, total)
        wins = tirx.any(value.equal(peak), tir.is_nan(value) if is_float(dtype) else tir.FALSE)
        nobody = tir.identity("min", "int64")
        candidate = tir.combine("min", firsts.total, tirx.Select(wins, member, nobody))
        for reduction in peaks, replace(firsts, value=candidate, initial=nobody):
            write_reduction(device, reduction, only_where=runs.has_members, terms=runs.members)
    return "first winners"


def group(device: Device, step: Step) -> str | None:
    if not isinstance(stage := step.stage, Group):
        return None
    code, offsets = device.code, stage.offsets
    ids = device.sorts.by(device, stage.axes, stage.key, stage.count, stage)
    with each_item(device, ids.count) as rank:
        code.store(
            stage.order.source,
            analysis.offset_of(stage.order) + rank,
            ids.point(ids.first(code) + rank),
        )
    if offsets is not None:
        with each_item(device, tirx.Select(ids.count > 0, stage.count + 1, i64(0))) as segment:
            first = ids.first(code)
            start = ids.lower_bound(code, first, segment) - first
            code.store(offsets.source, analysis.offset_of(offsets) + segment, start)
    return "group"
