"""Keeps a float32 total accurate while it is summed in its destination.

Each destination counts its updates. After every block of them, it moves what it holds to a float64
row of its own, which it gets from a pool when it first needs one. At the end they are added back.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from tvm import tirx

from topi import tir
from topi.tir import Expr, Load, i64

from ..analysis import Values, bind_values, count, offset_of, size, stride
from ._intrinsics import bit_length, capped, keep_rolled, likely, shift_down
from ._updates import Updates

# The low bits of a destination's state count its updates. The bits above hold its slot.
_COUNT_BITS = tir.BLOCK_TERMS.bit_length() - 1
_STATES_PER_TERM = 4
_MAX_STATE_SHIFT = 5  # up to this, rows whose states share a cache line have one owner


def is_needed(updates: Updates) -> bool:
    stage = updates.stage
    is_sum = stage.combiner == "add" and tir.dtype_of(stage.target) == "float32"
    return stage.is_total and is_sum and len(updates.private) < len(stage.axes)


def pays(updates: Updates) -> Expr:
    """Whether the counters to clear are few, compared with the elements that are added."""
    destination = updates.stage.target.source
    if not updates.context.memory.is_compact(destination):
        return tir.FALSE
    return (
        count(destination) >> _state_shift(updates) <= size(updates.stage.axes) * _STATES_PER_TERM
    )


@contextmanager
def spilling(updates: Updates) -> Iterator[Updates]:
    """Yields `updates` with spilling added, and adds the spilt totals back afterwards.

    All the updates of a row must be made by one thread.
    """
    code, target, tail = updates.context.code, updates.stage.target, updates.tail
    destination, width = target.source, code.let("width", size(tail))
    slots = code.let("slots", shift_down(size(updates.outer), tir.BLOCK_TERMS))
    shift = code.let("shift", _state_shift(updates))
    rows = capped(count(destination) >> shift, size(updates.stage.axes) * _STATES_PER_TERM)
    states = code.array("states", rows + 1, "int64", "global")
    spilt = code.array("spilt", slots * width, "float64", "global")
    starts = code.array("starts", slots, "int64", "global")  # each slot's destination offset
    claimed = code.cell("claimed", i64(0))
    with code.loop("row", count(states)) as row:
        code.store(states, row, i64(0))

    def element(start: Expr, row: Load, at: Values) -> Expr:
        return start + tir.substitute(offset_of(row), at) - updates.row_start(row)

    def after(row: Load) -> None:
        start = code.let("start", updates.row_start(row))
        state = code.let("state", states[start >> shift] + 1)
        code.store(states, start >> shift, state)
        with code.when(tirx.Not(likely((state & (tir.BLOCK_TERMS - 1)) != 0))):
            slot = code.cell("slot", (state >> _COUNT_BITS) - 2)  # the count has carried into it
            is_new = code.let("is_new", slot[0] < 0)
            with code.when(is_new):
                claim = "takeput_claim", tirx.address_of(claimed[0]), i64(1)
                code.store(slot, 0, tirx.call_extern("int64", *claim))
                code.store(starts, slot[0], start)
            code.store(states, start >> shift, slot[0] + 1 << _COUNT_BITS)
            with code.loop("column", width) as column:
                place = code.let("place", element(start, row, bind_values(code, tail, column)))
                own = slot[0] * width + column
                earlier = tirx.if_then_else(is_new, tir.constant(0, "float64"), spilt[own])
                code.store(spilt, own, earlier + destination[place].astype("float64"))
                code.store(destination, place, tir.constant(0, "float32"))

    yield replace(updates, after=after)
    first_row = updates.target_in_row(i64(0))
    with code.loop("slot", claimed[0]) as slot, code.loop("column", width) as column:
        keep_rolled(code)
        place = code.let("place", element(starts[slot], first_row, bind_values(code, tail, column)))
        total = spilt[slot * width + column] + destination[place].astype("float64")
        code.store(destination, place, total.astype("float32"))


def _state_shift(updates: Updates) -> Expr:
    """Returns the right shift from a row's offset to the index of its state.

    Dense rows start at least a width apart, so a shift numbers them without a division.
    """
    return tir.guarded(
        _has_dense_rows(updates),
        tirx.min(bit_length(size(updates.tail)) - 1, _MAX_STATE_SHIFT),
        i64(0),
    )


def _has_dense_rows(updates: Updates) -> Expr:
    tail, axes = updates.tail, updates.stage.axes
    steps = [stride(updates.stage.target, axis.var) for axis in tail]
    if any(tir.uses(steps, axis.var) for axis in axes):
        return tir.FALSE
    return tir.all_of(step.equal(size(tail[k + 1 :])) for k, step in enumerate(steps))
