"""A parallel scatter for rows whose indices come sorted, as a graph's edges often do.

Each thread takes a range of the updates, cut where the destination changes.
"""

from tvm import tirx

from topi.tir import FALSE, Expr, i64, substitute

from ..analysis import Values
from ._intrinsics import keep_rolled
from ._positions import bind_likely_positions
from ._prefetch import Upcoming, indexed_loads, rows_ahead
from ._threads import Share, in_chunks
from ._updates import Updates


def applies(updates: Updates) -> Expr:
    """Whether the destinations are sorted. The scan stops at the first one out of order."""
    if not updates.combines_listed_rows:
        return FALSE
    code, length = updates.context.code, updates.outer[0].extent
    cursor, last = code.cell("cursor", i64(0)), code.cell("last", _destination(updates, i64(0)))
    stop = code.cell("stop", length)
    with code.repeat_while(cursor[0] < stop[0]):
        keep_rolled(code)
        step = code.let("update", cursor[0])
        here = _destination(updates, step)
        with code.when(here < last[0]):
            code.store(stop, 0, i64(0))
        code.store(last, 0, here)
        code.store(cursor, 0, step + 1)
    return stop[0] > 0


def scatter(updates: Updates) -> None:
    code, stage, (run,) = updates.context.code, updates.stage, updates.outer
    ahead = code.let("ahead", rows_ahead(updates.context.machine, updates.row_bytes))
    touched = indexed_loads([stage.target, stage.value])

    def body(share: Share) -> None:
        begin, end = share.of(code, run.extent)
        begin = _next_change(updates, begin, end)
        with code.when(begin < end):
            end = _next_change(updates, end, run.extent)
            with code.between("update", begin, end) as step:
                later: Values = {run.var: tirx.min(step + ahead, end - 1)}
                upcoming = Upcoming.at(code, touched, later)
                updates.apply(*updates.bound({run.var: step}), upcoming)

    in_chunks(code, body)


def _next_change(updates: Updates, first: Expr, last: Expr) -> Expr:
    """Returns the first update from `first` on that starts a new destination, or else `last`."""
    code = updates.context.code
    cursor = code.cell("cursor", first)
    stop = code.cell("stop", tirx.Select(first > 0, last, first))
    previous = _destination(updates, tirx.max(first - 1, 0))
    with code.repeat_while(cursor[0] < stop[0]):
        step = code.let("update", cursor[0])
        code.branch(
            _destination(updates, step).equal(previous),
            lambda: code.store(cursor, 0, step + 1),
            lambda: code.store(stop, 0, step),
        )
    return code.let("change", cursor[0])


def _destination(updates: Updates, step: Expr) -> Expr:
    code = updates.context.code
    start = substitute(updates.row_start(updates.stage.target), {updates.outer[0].var: step})
    return code.let("destination", bind_likely_positions(code, start))
