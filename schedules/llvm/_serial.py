"""Applies a scatter's updates one after another, on one thread."""

from dataclasses import replace

from tvm import tirx

from topi import tir
from topi.tir import Code, Expr, Load, Position, Var, i64

from .. import analysis
from ..analysis import Axes, Axis, Values
from ._positions import INDEX_BLOCK
from ._prefetch import Upcoming, has_own_line, indexed_loads, prefetch_next_line, prefetch_streams
from ._updates import Updates
from ._work import beyond_cache

_ELEMENTS_AHEAD = 64


def every_in_order(updates: Updates, axes: Axes, given: Values) -> None:
    code = updates.context.code
    if not axes:
        updates.apply(*updates.bound(given))
        return
    with analysis.every(code, axes[:-1]) as lead:
        in_order(updates, i64(0), axes[-1].extent, given | lead)


def in_order(updates: Updates, first: Expr, last: Expr, at: Values | None = None) -> None:
    """Applies the updates from `first` to `last` along the last axis of `updates.outer`."""
    code, run, at = updates.context.code, updates.outer[-1], at or {}
    done = first if updates.tail else _unrolled_elements(updates, run, at, first, last)
    with code.between("update", done, last) as step:
        updates.apply(*updates.bound(at | {run.var: step}))


def _unrolled_elements(updates: Updates, run: Axis, at: Values, first: Expr, last: Expr) -> Expr:
    """Apply updates for as long as their indices are in range. Returns where it stopped.

    Checking each index just before its update is 3% faster than checking a block of them first.
    """
    code, parts = updates.context.code, tir.substitute(updates.parts, at)
    done, going = code.cell("done", first), code.cell("going", tir.TRUE)

    def from_lane(
        start: Expr, lanes: list[tuple[Load, Expr]], values: list[Expr], lane: int
    ) -> None:
        target, guard = lanes[lane]
        here = target, values[lane], guard

        def go_on() -> None:
            updates.apply(*analysis.unchecked(here))
            code.store(done, 0, start + (lane + 1))
            if lane + 1 < INDEX_BLOCK:
                from_lane(start, lanes, values, lane + 1)

        code.branch(analysis.all_inside(here), go_on, lambda: code.store(going, 0, tir.FALSE))

    with code.repeat_while(tirx.all(going[0], done[0] + INDEX_BLOCK <= last)):
        start = code.let("start", done[0])
        prefetch_streams(updates.context, [*parts, *updates.streams], run.var, start)
        _prefetch_targets(updates, run, at, start)
        lanes = _block_of_places(code, (parts[0], parts[2]), run.var, start)
        from_lane(start, lanes, _block_of_values(code, parts[1], run.var, start), 0)
    return code.let("done", done[0])


def _prefetch_targets(updates: Updates, run: Axis, at: Values, start: Expr) -> None:
    """Prefetches later destinations, or the next slice if each line writes to a small slice."""
    context, code = updates.context, updates.context.code
    targets, lead = indexed_loads([updates.stage.target]), updates.outer[:-1]

    def later_elements() -> None:
        later = code.let("later", tirx.min(start + _ELEMENTS_AHEAD, run.extent - INDEX_BLOCK))
        with code.unrolled("lane", INDEX_BLOCK) as lane:
            Upcoming.at(code, targets, at | {run.var: later + lane}, far=True).prefetch({})

    def next_slice() -> None:
        prefetch_next_line(code, targets[0], lead[-1], at | {run.var: start}, start, 1)

    has_small_slices = tir.FALSE
    if lead and lead[-1] in updates.private and targets and has_own_line(targets[0], lead[-1]):
        (index,) = tir.positions(targets[0])
        slice_bytes = index.length * analysis.item_bytes(targets[0])
        has_small_slices = slice_bytes <= context.thresholds.private_cache_bytes
    with code.when(beyond_cache(context, targets)):
        code.branch(has_small_slices, next_slice, later_elements)


def _block_of_places(
    code: Code, parts: tuple[Load, Expr], var: Var, start: Expr
) -> list[tuple[Load, Expr]]:
    """Returns each target and guard of a block. Indices that need arithmetic use vectors."""
    place = tir.variable("place")

    def staged(index: Position) -> Expr:
        if not tir.has_formula(index.raw) or any(
            analysis.loads(list(x.indices)) for x in analysis.loads(index.raw)
        ):
            return index.marker()
        indices = code.array("indices", INDEX_BLOCK, tir.dtype_of(index.raw))
        with code.lanes(INDEX_BLOCK) as lane:
            code.store(indices, lane, tir.substitute(index.raw, {var: start + lane}))
        return replace(index, raw=indices[place]).marker()

    parts = analysis.replace_positions(parts, staged)
    return [tir.substitute(parts, {var: start + k, place: i64(k)}) for k in range(INDEX_BLOCK)]


def _block_of_values(code: Code, value: Expr, var: Var, start: Expr) -> list[Expr]:
    """Returns the values of a block of updates.

    float16 is widened as one vector: on x86, each scalar conversion waits for the one before.
    """
    if (
        tir.positions(value)
        or tir.dtype_of(value) != "float32"
        or "float16" not in map(tir.dtype_of, analysis.loads(value))
    ):
        return [tir.substitute(value, {var: start + lane}) for lane in range(INDEX_BLOCK)]
    widened = code.array("widened", INDEX_BLOCK, "float32")
    with code.lanes(INDEX_BLOCK) as step:
        code.store(widened, step, tir.substitute(value, {var: start + step}))
    return [widened[lane] for lane in range(INDEX_BLOCK)]
