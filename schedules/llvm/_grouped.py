"""A scatter as a gather-reduce: sort the updates by destination, and total each run in registers.

Each destination is read and written once, and its total may be wider than it is.
"""

from collections.abc import Callable

import tvm
from tvm import tirx

from topi.spec import is_float
from topi.tir import (
    FALSE,
    Buffer,
    Expr,
    Load,
    all_of,
    distinct,
    dtype_of,
    equal,
    i64,
    position,
    positions,
    rewrite,
    substitute,
    unsigned,
    uses,
    variable,
)

from ..analysis import Axis, Fold, Reduce, Values, loads, size, total_bytes, values_at
from . import _sort
from ._positions import bind_likely_positions
from ._threads import Share, share_out
from ._totals import Totals
from ._updates import Updates
from ._work import MISS_WORK


def applies(updates: Updates) -> Expr:
    """Whether a destination beyond the caches gets more updates than it has rows."""
    if not updates.combines_listed_rows or updates.after:
        return FALSE
    thresholds, table_bytes = updates.context.thresholds, total_bytes(updates.stage.target.source)
    return all_of(
        [
            table_bytes >= thresholds.sorted_table_bytes,
            updates.row_bytes >= thresholds.sorted_row_bytes,
            size(updates.outer) >= updates.row_count,
        ]
    )


def scatter(updates: Updates, has_threads: bool = True) -> None:
    """Rows too many for a sort key go in several windows, which takes over 2**31 of them."""
    context, code, stage = updates.context, updates.context.code, updates.stage
    window = code.let("window", _sort.largest_key(size(updates.outer)))
    windows = tirx.max(tirx.truncdiv(updates.row_count - 1, window), 0) + 1
    with code.loop("window", windows) as number:
        first_row = code.let("first_row", number * window)
        rows = code.let("rows", tirx.min(updates.row_count - first_row, window))

        def key_at(at: Values) -> Expr:
            here = substitute([updates.row_number, stage.guard, stage.value], at)
            row, guard, _ = bind_likely_positions(code, here, context.flag)
            kept = tirx.all(guard, unsigned(row - first_row) < unsigned(rows))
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
        variable("run"),
        variable("member"),
        variable("total", dtype_of(stage.value)),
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
    in_order = is_float(dtype_of(stage.target)) and not stage.is_total
    return Fold.by(stage.combiner, term, reduction, in_order)


def _runs(updates: Updates, items: _sort.Sorted, kept: Expr) -> tuple[Expr, Buffer]:
    """How many runs of equal keys there are, and the ranks that bound them."""
    code = updates.context.code
    bounds = code.array("bounds", tirx.min(items.count, updates.row_count) + 1, "int64", "global")
    runs = code.cell("runs", i64(1))
    code.store(bounds, 0, i64(0))
    with code.between("rank", 1, kept) as rank:
        code.store(bounds, runs[0], rank)
        code.store(runs, 0, runs[0] + i64(items.key(rank) != items.key(rank - 1)))
    code.store(bounds, runs[0], kept)
    return code.let("runs", runs[0]), bounds


def _in_sorted_order(updates: Updates, items: _sort.Sorted, kept: Expr) -> Callable[[Expr], Expr]:
    """From a rank to its update's value.

    The indices in a value are copied in order, so that a prefetch can tell which rows are to come.
    """
    context, code, outer = updates.context, updates.context.code, updates.outer
    value, point = updates.stage.value, variable("point")
    indices = distinct(loads([index.raw for index in positions(value)]))
    copied: list[Expr] = [x for x in indices if any(uses(x, axis.var) for axis in outer)]
    sources = [*substitute(copied, values_at(outer, point)), point]
    copies = [code.array("sorted", items.count, dtype_of(x), "global") for x in sources]

    def copy(share: Share) -> None:
        with code.between("rank", *share.of(code, kept)) as rank:
            at = {point: code.let("point", items.point(rank))}
            for source, array in zip(sources, copies, strict=True):
                code.store(array, rank, substitute(source, at))

    share_out(context, kept * (MISS_WORK if copied else 8), copy)

    def value_at(rank: Expr) -> Expr:
        def from_copy(load: Load) -> Expr:
            return next(
                (y[rank] for x, y in zip(copied, copies, strict=False) if equal(x, load)), load
            )

        own = position(copies[-1][rank], items.count, "fast", "", "")
        return substitute(rewrite(value, tvm.ir.TensorLoad, from_copy), values_at(outer, own))

    return value_at
