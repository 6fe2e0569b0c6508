"""The CPU rule for sums along gathered rows, such as the dot product of two of them."""

from functools import partial
from typing import cast

from tvm import tirx

from topi import tir
from topi.spec import is_float
from topi.tir import Binary, Buffer, Expr, Var, i64

from ..analysis import Fold, Reduce, Step, every, item_bytes, loads, size, split_rows, stride
from ._intrinsics import keep_rolled, shift_down
from ._lanes import add_along, merged_lanes, wide_type
from ._loops import runs, store_at
from ._machine import LINE_BYTES, Context
from ._positions import bind_likely_positions
from ._prefetch import Upcoming, indexed_loads, members_ahead
from ._threads import Share, share_out
from ._work import access_work, beyond_cache, element_work

_NARROWEST_VECTOR = 4


def sum_along_rows(context: Context, step: Step) -> str | None:
    if not isinstance(stage := step.stage, Reduce) or not _sums_rows(stage):
        return None
    fold = Fold.of(stage)
    assert fold
    code, (column,), tables = context.code, stage.over, indexed_loads([stage.value])
    edges, heads = split_rows(stage.axes, [index.raw for index in tir.positions(stage.value)])
    run, element_bytes = edges[-1], max(map(item_bytes, tables))
    row_bytes = size((*heads, column)) * element_bytes
    ahead = code.let("ahead", members_ahead(context.machine, row_bytes, far=tir.TRUE))

    def sweep(share: Share, is_short: bool) -> None:
        with (
            runs(code, edges, share) as (at, first, last),
            code.between("edge", first, last) as edge,
        ):
            later = at | {run.var: tirx.min(edge + ahead, run.extent - 1)}
            here = at | {run.var: edge}
            with code.when(beyond_cache(context, tables) if is_short else tir.FALSE):
                Upcoming.at(code, tables, later, far=True).prefetch(
                    {x.var: i64(0) for x in (*heads, column)}
                )
            upcoming = Upcoming.at(code, [] if is_short else tables, later, far=True)
            term = bind_likely_positions(
                code, tir.substitute(cast(Binary, stage.value).b, here), context.flag
            )
            with every(code, heads) as head:
                total = code.cell("total", tir.substitute(stage.initial, here | head))
                exists, value = _guard_and_value(tir.substitute(term, head), column.var)
                with code.when(exists):
                    _add_row(
                        context,
                        fold,
                        total,
                        value,
                        column.var,
                        column.extent,
                        upcoming.within(head),
                        is_short,
                    )
                store_at(code, stage.target, stage.finish, here | head | {stage.total: total[0]})

    def body(share: Share) -> None:
        is_short = tirx.all(column.extent < _NARROWEST_VECTOR, row_bytes <= LINE_BYTES)
        code.branch(is_short, partial(sweep, share, True), partial(sweep, share, False))

    each = size((*heads, column)) * element_work(stage.value, stage.total)
    share_out(context, size(edges) * (each + access_work(context, tables)), body)
    return "sum along rows"


def _sums_rows(stage: Reduce) -> bool:
    value, raws = stage.value, [index.raw for index in tir.positions(stage.value)]
    if len(stage.over) != 1 or not isinstance(value, tirx.Add) or not is_float(tir.dtype_of(value)):
        return False
    (column,) = stage.over
    steps = [stride(load, column.var) for load in loads(value)]
    return (
        value.a.same_as(stage.total)
        and not tir.uses(value.b, stage.total)
        and any(tir.uses(raws, axis.var) for axis in stage.axes)
        and not any(tir.uses(column.extent, axis.var) for axis in stage.axes)
        and not tir.uses(raws, column.var)
        and bool(indexed_loads([value]))
        and all(tir.is_constant(x, 0) or tir.is_constant(x, 1) for x in steps)
    )


def _guard_and_value(term: Expr, column: Var) -> tuple[Expr, Expr]:
    """Splits `term` into a guard, which can be tested once for the whole row, and its value."""
    if tir.is_call(term, tir.IF_THEN_ELSE):
        condition, value, otherwise = term.args
        if not tir.uses(condition, column) and getattr(otherwise, "value", None) == 0:
            return condition, value
    return tir.TRUE, term


def _add_row(
    context: Context,
    fold: Fold,
    total: Buffer,
    value: Expr,
    column: Var,
    width: Expr,
    upcoming: Upcoming,
    is_short: bool,
) -> None:
    code, dtype = context.code, tir.dtype_of(total)
    if is_short:
        for place in range(_NARROWEST_VECTOR - 1):
            with code.when(width > place):
                code.store(total, 0, total[0] + tir.substitute(value, {column: i64(place)}))
        return
    widest, zero = context.machine.vector_bytes // item_bytes(total), tir.constant(0, dtype)

    def in_vectors(lanes: int) -> None:
        partials = code.array("partial", lanes, dtype)

        def add(start: Expr, skipped: Expr | None = None) -> None:
            upcoming.prefetch({column: start})
            with code.lanes(lanes) as lane:
                term = tir.substitute(value, {column: start + lane})
                if skipped is not None:
                    term = tirx.Select(lane.astype("int32") >= skipped.astype("int32"), term, zero)
                code.store(partials, lane, partials[lane] + term)

        with code.lanes(lanes) as lane:
            code.store(partials, lane, zero)
        with code.loop("vector", shift_down(width, lanes)) as step:
            keep_rolled(code)
            add(step * lanes)
        with code.when((width & (lanes - 1)) != 0):  # the last vector overlaps the one before
            add(width - lanes, -width & (lanes - 1))
        code.store(total, 0, total[0] + merged_lanes(code, fold, partials, lanes))

    def singly() -> None:
        upcoming.prefetch({column: i64(0)})
        with code.loop("column", width) as step:
            keep_rolled(code)
            code.store(total, 0, total[0] + tir.substitute(value, {column: step}))

    def in_blocks() -> None:
        joined = code.cell("joined", total[0].astype(wide_type(fold)))
        add_along(context, fold, joined, value, column, 0, width)
        code.store(total, 0, joined[0].astype(dtype))

    is_long = width > widest * tir.BLOCK_TERMS if fold.has_blocks else tir.FALSE
    sizes = [widest >> shift for shift in range((widest // _NARROWEST_VECTOR).bit_length())]
    code.first_of(
        (is_long, in_blocks),
        *((width >= x, partial(in_vectors, x)) for x in sizes),
        (tir.TRUE, singly),
    )
    upcoming.prefetch({column: tirx.max(width - 1, 0)})  # a row may straddle one more line
