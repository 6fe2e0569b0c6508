"""Parallel scatters in which every thread reads all the indices, and keeps its own destinations."""

from tvm import tirx

from topi.tir import Expr, Load, dtype_of, i64, positions, substitute, unsigned

from ..analysis import (
    Values,
    address,
    all_inside,
    copy_element,
    element_at,
    every,
    item_bytes,
    offset_of,
    unchecked,
)
from ._intrinsics import choose, keep_rolled, prefetch, shift_down
from ._positions import INDEX_BLOCK, bind_likely_positions, holds_in_block
from ._prefetch import Upcoming, indexed_loads, prefetch_streams, rows_ahead
from ._threads import SHARES, Share, threads
from ._updates import Updates

# Indices are filtered in batches, small enough to finish while earlier misses are in flight.
_BATCH = 128
_RING = 256  # the queue holds a batch, and the updates still pending from the one before
# Rows get owners in granules. At this size threads share few cache lines, and one thread seldom
# gets all the busy rows.
_GRANULE_BYTES = 1024
# Each thread owns one part of every stripe of elements. Long parts stay clear of each other's
# hardware prefetch, and a skew does no harm where every thread handles every update.
_STRIPE_BYTES = 512 << 10
_GOLDEN_RATIO = 0x9E3779B9  # over 2**32; it spreads neighbouring granules evenly
_DELAY = 128  # updates between an element's prefetch and its turn, other threads' included


def scatter(updates: Updates) -> None:
    filters = updates.tail or updates.after or positions(updates.stage.value)
    with threads(updates.context.code) as share:
        (_filter if filters else _redirect)(updates, share)


def _filter(updates: Updates, share: Share) -> None:
    """Queue this thread's updates, and apply each some turns after prefetching what it touches."""
    code, stage, (*lead, run) = updates.context.code, updates.stage, updates.outer
    ahead = code.let("ahead", rows_ahead(updates.context.machine, updates.row_bytes, far=True))
    touched = updates.sources + indexed_loads([stage.target])
    with every(code, tuple(lead)) as at:
        queue, queued = code.array("queue", _RING, "int64"), code.cell("queued", i64(0))
        done = code.cell("done", i64(0))

        def point(turn: Expr) -> Values:
            return at | {run.var: code.let("update", queue[turn & (_RING - 1)])}

        with code.loop("batch", shift_down(run.extent + (_BATCH - 1), _BATCH)) as batch:
            end = code.let("end", tirx.min((batch + 1) * _BATCH, run.extent))
            with code.between("update", batch * _BATCH, end) as step:
                # An index that `fill` drops has no address, and any one thread may drop it.
                start = substitute(updates.row_start(stage.target), at | {run.var: step})
                owner = _share_of(bind_likely_positions(code, start), item_bytes(stage.target))
                mine = unsigned(owner - share.first) < unsigned(share.last - share.first)
                code.store(queue, queued[0] & (_RING - 1), step)
                code.store(queued, 0, queued[0] + i64(mine))
            total = code.let("total", queued[0])
            with code.repeat_while(done[0] < total - ahead * i64(end < run.extent)):
                turn = code.let("turn", done[0])
                upcoming = Upcoming.at(
                    code, touched, point(tirx.min(turn + ahead, total - 1)), far=True
                )
                updates.apply(*updates.bound(point(turn)), upcoming)
                code.store(done, 0, turn + 1)


def _redirect(updates: Updates, share: Share) -> None:
    """Applies element updates after a delay, sending those of other threads to a spare cell.

    With no branch and no batches, destinations are prefetched at a steady rate.
    """
    context, stage, (*lead, run) = updates.context, updates.stage, updates.outer
    code, dtype = context.code, dtype_of(stage.target)
    spare, places = code.array("spare", INDEX_BLOCK, dtype), code.array("places", _DELAY, "int64")
    values, nothing = code.array("values", _DELAY, dtype_of(stage.value)), _zero(stage.value)
    with code.loop("slot", _DELAY) as slot:
        keep_rolled(code)
        code.store(spare, slot & (INDEX_BLOCK - 1), _zero(stage.target))
        code.store(places, slot, address(spare[slot & (INDEX_BLOCK - 1)]))
        code.store(values, slot, nothing)
    oldest = code.cell("oldest", i64(0))

    def apply_oldest() -> Expr:
        slots = code.let("slots", oldest[0])
        with code.unrolled("lane", INDEX_BLOCK) as lane:
            cell, held = element_at(code, places[slots + lane], dtype), code.array("held", 1, dtype)
            copy_element(code, held[0], cell[0])
            code.store(held, 0, updates.combined(held[0], values[slots + lane]))
            copy_element(code, cell[0], held[0])
        code.store(oldest, 0, (slots + INDEX_BLOCK) & (_DELAY - 1))
        return slots

    def delay(slots: Expr, lane: Expr, target: Load, value: Expr, guard: Expr) -> None:
        mine = tirx.all(guard, _owns_stripe(share, target))
        place = code.let("place", choose(mine, address(target), address(spare[lane])))
        code.store(places, slots + lane, place)
        code.store(values, slots + lane, tirx.if_then_else(guard, value, nothing))
        prefetch(code, element_at(code, place, dtype)[0], far=True)

    with (
        every(code, tuple(lead)) as at,
        code.loop("block", shift_down(run.extent + (INDEX_BLOCK - 1), INDEX_BLOCK)) as block,
    ):
        # The first block is the short one.
        first = code.let("first", block * INDEX_BLOCK - (-run.extent & (INDEX_BLOCK - 1)))
        slots = apply_oldest()
        parts = substitute(updates.parts, at)
        prefetch_streams(context, parts, run.var, first)

        def in_range() -> None:
            with code.unrolled("lane", INDEX_BLOCK) as lane:
                delay(slots, lane, *unchecked(substitute(parts, {run.var: first + lane})))

        def checked() -> None:
            with code.loop("lane", INDEX_BLOCK) as lane:
                keep_rolled(code)
                step = code.let("update", tirx.max(first + lane, 0))
                target, value, guard = updates.bound(at | {run.var: step})
                delay(slots, lane, target, value, tirx.all(guard, first + lane >= 0))

        ready = holds_in_block(all_inside(parts), run.var, first, INDEX_BLOCK)
        code.branch(tirx.if_then_else(first >= 0, ready, False), in_range, checked)
    with code.loop("drain", _DELAY // INDEX_BLOCK):
        keep_rolled(code)
        apply_oldest()


def _share_of(offset: Expr, element_bytes: int) -> Expr:
    """Returns the share that owns a destination, by a hash to balance sorted or skewed indices."""
    granule = shift_down(offset, _GRANULE_BYTES // element_bytes)
    fraction = (granule & ((1 << 31) - 1)) * i64(_GOLDEN_RATIO)  # masked so as not to overflow
    return shift_down(fraction, (1 << 32) // SHARES) & (SHARES - 1)


def _owns_stripe(share: Share, target: Load) -> Expr:
    """Whether `target` is in this thread's part of each stripe of the destination."""
    stripe = _STRIPE_BYTES // item_bytes(target)
    first, last = (edge * (stripe // SHARES) for edge in (share.first, share.last))
    return (offset_of(target) - first) & (stripe - 1) < last - first


def _zero(like: Expr) -> Expr:
    return tirx.const(0, dtype_of(like))
