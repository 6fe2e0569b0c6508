"""A scatter as a gather-reduce: sort the updates by destination, and total each run in registers.

Each destination is read and written once, and its total may be wider than it is.
"""

from collections.abc import Callable
from dataclasses import replace

import tvm
from tvm import tirx

from topi import tir
from topi.tir import Buffer, Expr, Position, i64

from .. import analysis
from ..analysis import Axis, Fold, Reduce, Values
from . import _sort
from ._intrinsics import capped, keep_rolled
from ._positions import bind_likely_positions
from ._prefetch import Upcoming
from ._threads import Share, share_out
from ._totals import Totals
from ._updates import Updates
from ._work import MISS_WORK

_COPIES_AHEAD = 48
_WEIGHT_TYPES = "float32", "float64"


def applies(updates: Updates) -> Expr:
    """Whether the destination is large, with wide rows, and has at least one update per row."""
    if not updates.combines_listed_rows or updates.after:
        return tir.FALSE
    thresholds, table_bytes = (
        updates.context.thresholds,
        analysis.total_bytes(updates.stage.target.source),
    )
    return tir.all_of(
        [
            table_bytes >= thresholds.sorted_table_bytes,
            updates.row_bytes >= thresholds.sorted_row_bytes,
            analysis.size(updates.outer) >= updates.row_count,
        ]
    )


def scatter(updates: Updates, has_threads: bool = True) -> None:
    """Sorts the updates by destination row, and totals each run.

    If row numbers do not fit a sort key, which takes over 2**31 rows, it works in several windows.
    """
    context, code, stage = updates.context, updates.context.code, updates.stage
    window = code.let("window", _sort.largest_key(analysis.size(updates.outer)))
    windows = tirx.max(tirx.truncdiv(updates.row_count - 1, window), 0) + 1
    with code.loop("window", windows) as number:
        first_row = code.let("first_row", number * window)
        rows = code.let("rows", tirx.min(updates.row_count - first_row, window))

        def key_at(at: Values) -> Expr:
            here = tir.substitute([updates.row_number, stage.guard, stage.value], at)
            row, guard, _ = bind_likely_positions(code, here, context.flag)
            kept = tirx.all(guard, tir.unsigned(row - first_row) < tir.unsigned(rows))
            return tirx.Select(kept, row - first_row, rows)

        items = _sort.sort_by_key(context, updates.outer, key_at, rows)
        kept = items.lower_bound(rows)  # the updates that are dropped come after these
        with code.when(kept > 0):
            totals = Totals.of(context, _reduction(updates, items, kept, first_row))
            assert totals
            totals.run(has_threads)


def _reduction(updates: Updates, items: _sort.Sorted, kept: Expr, first_row: Expr) -> Fold:
    stage, (runs, bounds) = updates.stage, _runs(updates, items, kept)
    run, member, total = (
        tir.variable("run"),
        tir.variable("member"),
        tir.variable("total", tir.dtype_of(stage.value)),
    )
    start, length = bounds[run], bounds[run + 1] - bounds[run]
    target = updates.target_in_row(first_row + items.key(start))
    term = _in_sorted_order(updates, items, kept)(start + member)
    reduction = Reduce(
        (Axis(run, runs), *updates.tail),
        target,
        total,
        (Axis(member, length),),
        total,
        updates.initial(target),
        updates.finish(total, length),
    )
    return Fold.by(stage.combiner, term, reduction, stage.rounds_in_order)


def _runs(updates: Updates, items: _sort.Sorted, kept: Expr) -> tuple[Expr, Buffer]:
    """Returns the number of runs of equal keys, and an array of the ranks that bound them."""
    code = updates.context.code
    bounds = code.array("bounds", capped(updates.row_count, items.count) + 1, "int64", "global")
    runs = code.cell("runs", i64(1))
    code.store(bounds, 0, i64(0))
    with code.between("rank", 1, kept) as rank:
        code.store(bounds, runs[0], rank)
        code.store(runs, 0, runs[0] + i64(items.key(rank) != items.key(rank - 1)))
    code.store(bounds, runs[0], kept)
    return code.let("runs", runs[0]), bounds


def _in_sorted_order(updates: Updates, items: _sort.Sorted, kept: Expr) -> Callable[[Expr], Expr]:
    """Returns a function from a rank in the sorted order to that update's value.

    Each update's indices and weights are copied in sorted order, so that a prefetch can tell which
    rows come next.
    """
    context, code, outer = updates.context, updates.context.code, updates.outer
    value, point, place = updates.stage.value, tir.variable("point"), tir.variable("place")
    sources: list[Expr] = []
    copies: list[Buffer] = []

    def copy_of(source: Expr) -> Expr:
        if not any(tir.uses(source, axis.var) for axis in outer):
            return source
        sources.append(tir.substitute(source, analysis.values_at(outer, point)))
        copies.append(code.array("sorted", items.count, tir.dtype_of(source), "global"))
        return copies[-1][place]

    def copied(index: Position) -> Expr:
        when = tir.FALSE if index.is_in_branch else index.when  # the sort has tested it
        return replace(index, raw=copy_of(index.raw), when=when).marker()

    value = analysis.replace_positions(value, copied)
    if updates.tail and not tir.calls(value, tir.IF_THEN_ELSE):  # a branch may guard a load
        weights = [x for x in updates.scalars if tir.dtype_of(x) in _WEIGHT_TYPES]
        is_weight = lambda load: any(tir.equal(load, x) for x in weights)  # noqa: E731
        value = tir.rewrite(value, tvm.ir.TensorLoad, lambda x: copy_of(x) if is_weight(x) else x)
    # The update's own row is marked as an indexed access, so that it is prefetched.
    own = tir.position(items.point(place), items.count, "fast", "", "")
    value = tir.substitute(value, analysis.values_at(outer, own))

    def copy(share: Share) -> None:
        with code.between("rank", *share.of(code, kept)) as rank:
            keep_rolled(code)
            later = code.let("later", items.point(tirx.min(rank + _COPIES_AHEAD, kept - 1)))
            Upcoming(code, analysis.loads(sources)).prefetch({point: later})
            at = {point: code.let("point", items.point(rank))}
            for source, array in zip(sources, copies, strict=True):
                code.store(array, rank, tir.substitute(source, at))

    if sources:
        share_out(context, kept * MISS_WORK, copy)
    return lambda rank: tir.substitute(value, {place: rank})
