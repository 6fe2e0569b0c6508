"""Gathers and scatters whose last axis is short, such as the three channels of an image.

The length is known only at run time. So each loop here tests it once, and not for every line.
"""

from collections.abc import Callable, Sequence
from functools import partial

from tvm import tirx

from topi.tir import Expr, Load, any_of, i64, positions, substitute, uses

from ..analysis import Axes, Map, Values, bind_positions, every, item_bytes, size, total_bytes
from ._intrinsics import keep_rolled, shift_down
from ._loops import runs, store_at
from ._machine import Context
from ._positions import bind_likely_positions
from ._prefetch import Upcoming, indexed_loads, rows_ahead
from ._threads import WHOLE, Share
from ._work import beyond_cache

SHORT_LINE = 32  # elements; in a longer line, range-checking the indices in vectors pays off
_TILE_LINES = 64  # this many short lines stay in the first-level cache
_SPARSE_LINE_BYTES = 128


def short_rows(
    context: Context, stage: Map, outer: Axes, tail: Axes, share: Share, limit: int
) -> None:
    """Gathers rows of fewer than `limit` elements, each as two vectors that may overlap."""
    code, run, column = context.code, outer[-1], tail[-1]
    tables, far = indexed_loads([stage.value]), share is not WHOLE
    ahead = rows_ahead(context.machine, size(tail) * item_bytes(stage.target), far)
    ahead = code.let("ahead", ahead * 2 if far else ahead)

    def sweep(at: Values, first: Expr, last: Expr, lanes: int) -> None:
        with code.between("row", first, last) as step:
            keep_rolled(code)
            with code.when(beyond_cache(context, tables)):
                later = at | {run.var: tirx.min(step + ahead, run.extent - 1)}
                upcoming = Upcoming.at(code, tables, later, far)
                with every(code, tail[:-1]) as middle:
                    upcoming.within(middle).prefetch({column.var: i64(0)})
                    upcoming.within(middle).prefetch({column.var: column.extent - 1})
            here = substitute((stage.target, stage.value), at | {run.var: step})
            target, value = bind_likely_positions(code, here, context.flag)
            with every(code, tail[:-1]) as middle:
                for start in (0, column.extent - lanes)[: 1 + (lanes > 1)]:
                    with code.lanes(lanes) as lane:
                        store_at(code, target, value, middle | {column.var: start + lane})

    widths = [limit >> shift for shift in range(1, limit.bit_length())]
    with runs(code, outer, share) as span:
        code.first_of(*((column.extent >= x, partial(sweep, *span, x)) for x in widths))


def short_lines(
    context: Context, axes: Axes, parts: Sequence[Expr], apply: Callable[..., None], share: Share
) -> None:
    """Loops over short, independent lines of single elements.

    In a tile of lines, the long axis becomes the inner loop. `apply` gets `parts` at each point.
    """
    code, (*lead, line, column) = context.code, axes
    is_shared = not uses([index.raw for index in positions(parts)], line.var)
    # Hardware prefetch cannot follow the passes over a tile whose lines lie far apart.
    tables, lines = indexed_loads(parts), size((*lead, line))
    is_sparse = any_of(total_bytes(x.source) >= lines * _SPARSE_LINE_BYTES for x in tables)
    has_places = is_shared and not any(index.drops for index in positions(parts))
    prefetches = has_places and share is not WHOLE and is_sparse

    def sweep(begin: Expr, end: Expr, here: Sequence[Expr], upcoming: Sequence[Load]) -> None:
        with code.between("line", begin, end) as step:
            keep_rolled(code)
            later = {line.var: tirx.min(step + _TILE_LINES, line.extent - 1)}
            Upcoming.at(code, list(upcoming), later).prefetch({})
            apply(*bind_likely_positions(code, substitute(here, {line.var: step}), context.flag))

    with (
        runs(code, (*lead, line), share) as (at, first, last),
        code.loop("tile", shift_down(last - first + (_TILE_LINES - 1), _TILE_LINES)) as tile,
        code.loop("column", column.extent) as place,
    ):
        begin = code.let("begin", first + tile * _TILE_LINES)
        here = substitute((parts, tables), at | {column.var: place})
        parts, upcoming = bind_positions(code, here, context.flag) if is_shared else here
        each = partial(sweep, begin, tirx.min(begin + _TILE_LINES, last), parts)
        code.branch(prefetches, partial(each, upcoming), partial(each, []))
