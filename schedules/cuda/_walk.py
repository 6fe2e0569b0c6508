"""One GPU thread's pass over the terms of a reduction."""

from collections.abc import Callable

from tvm import tirx

from topi.tir import BLOCK_TERMS, Buffer, Expr, constant, dtype_of, equal, substitute

from ..analysis import Fold, Values, loads
from . import _atomics
from ._device import Device, Variant, ceiling, read_once


def walk(
    device: Device,
    fold: Fold,
    variant: Variant,
    at: Values,
    initial: list[Expr],
    count: Expr,
    member_at: Callable[[Expr], Expr] = lambda step: step,
) -> Buffer:
    """Returns an array of each lane's total of `count` terms, in `fold.joined_type`."""
    code, stage, lanes = device.code, fold.stage, range(variant.lanes)
    over, dtype = Variant(stage.map(lambda x: substitute(x, at)).over), dtype_of(stage.total)
    ahead, wide = device.thresholds.gpu_loads_in_flight, fold.joined_type
    totals = code.array("totals", len(lanes), dtype)
    joined = code.array("joined", len(lanes), wide) if fold.has_blocks else totals
    for lane in lanes:
        code.store(totals, lane, initial[lane])
        if fold.has_blocks:
            code.store(joined, lane, constant(0, wide))

    def close_block() -> None:
        for lane in lanes:
            code.store(joined, lane, joined[lane] + totals[lane].astype(wide))
            code.store(totals, lane, fold.identity)

    ends = loads([axis.extent for axis in stage.over])
    is_end = lambda load: any(equal(load, end) for end in ends)  # noqa: E731
    term = read_once(code, fold.term, is_end, lambda load: substitute(load, at))
    with code.loop("turn", ceiling(count, ahead)) as turn:
        # Past the end a thread loads the last term again, which keeps the loads branch-free.
        steps = [turn * ahead + k for k in range(ahead)]
        members = [code.let("member", member_at(tirx.min(x, count - 1))) for x in steps]
        places = [over.values_at(code, member) for member in members]
        bound = [device.bind(substitute(term, place), at) for place in places]
        terms = [variant.lane_values(code, each, at) for each in bound]
        for step, values in zip(steps, terms, strict=True):
            for lane, value in enumerate(values):
                merged = fold.merge(totals[lane], value)
                merged = _atomics.rounded(merged) if fold.in_order else merged
                code.store(totals, lane, tirx.Select(step < count, merged, totals[lane]))
        if fold.has_blocks:
            turns = BLOCK_TERMS // ahead
            with code.when(tirx.truncmod(turn, turns).equal(turns - 1)):
                close_block()
    if fold.has_blocks:
        for lane in lanes:
            earlier, last = joined[lane], totals[lane].astype(wide)
            is_alone = earlier.equal(constant(0, wide))  # adding 0.0 would lose a -0.0
            code.store(joined, lane, tirx.Select(is_alone, last, earlier + last))
    return joined
