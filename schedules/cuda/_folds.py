"""Reductions whose step is associative, so that their terms can be loaded ahead or divided."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import tvm
from tvm import tirx

from topi.tir import (
    BLOCK_TERMS,
    Buffer,
    Expr,
    collect,
    combine,
    constant,
    dtype_of,
    equal,
    identity,
    is_call,
    substitute,
    uses,
)

from ..analysis import Reduce, Values, loads
from . import _atomics
from ._device import Device, Variant, ceiling, read_once

Merge = Callable[[Expr, Expr], Expr]
_COMBINERS = ("add", "mul", "max", "min")
_TVM_COMBINERS: dict[Any, str] = {
    tirx.Add: "add",
    tirx.Mul: "mul",
    tirx.Max: "max",
    tirx.Min: "min",
    tirx.Or: "max",
    tirx.And: "min",
}


@dataclass(frozen=True)
class Fold:
    """A stage whose step is `total = merge(total, term)`."""

    stage: Reduce
    combiner: str
    merge: Merge
    term: Expr
    in_order: bool  # its floats must round as in the plain loop

    @staticmethod
    def of(stage: Reduce, in_order: bool = False) -> "Fold | None":
        step: Any = stage.value
        if any(uses([axis.extent for axis in stage.over], axis.var) for axis in stage.over):
            return None
        merges: list[tuple[str, Merge]] = [(name, partial(combine, name)) for name in _COMBINERS]
        # Integers are cast or reinterpreted, so that they wrap.
        terms = [cast.value for cast in collect(step, tirx.Cast)]
        terms += [x.args[0] for x in collect(step, tvm.ir.Call) if is_call(x, "tirx.reinterpret")]
        if type(step) in _TVM_COMBINERS:
            merges, terms = [(_TVM_COMBINERS[type(step)], type(step))], [step.b]
        elif isinstance(step, tirx.Select):
            terms = [step.true_value]
        for term in terms:
            if dtype_of(term) == dtype_of(stage.total) and not uses(term, stage.total):
                for name, merge in merges:
                    if equal(merge(stage.total, term), step):
                        return Fold(stage, name, merge, term, in_order)
        return None

    @property
    def identity(self) -> Expr:
        return identity(self.combiner, dtype_of(self.stage.total))

    @property
    def joined_type(self) -> str:
        """That of a total of many blocks. Half types have digits to spare in float32."""
        dtype = dtype_of(self.stage.total)
        is_half = dtype_of(self.stage.target) in ("float16", "bfloat16")
        return "float64" if self._has_blocks and not is_half else dtype

    @property
    def _has_blocks(self) -> bool:
        is_sum = self.combiner == "add" and dtype_of(self.stage.total) == "float32"
        return is_sum and not self.in_order

    def walk(
        self,
        device: Device,
        variant: Variant,
        at: Values,
        initial: list[Expr],
        count: Expr,
        member_at: Callable[[Expr], Expr] = lambda step: step,
    ) -> Buffer:
        """Each lane's total of `count` terms, in the joined type."""
        code, stage, lanes = device.code, self.stage, range(variant.lanes)
        over, dtype = Variant(stage.map(lambda x: substitute(x, at)).over), dtype_of(stage.total)
        ahead, wide = device.thresholds.gpu_loads_in_flight, self.joined_type
        totals = code.array("totals", len(lanes), dtype)
        joined = code.array("joined", len(lanes), wide) if self._has_blocks else totals
        for lane in lanes:
            code.store(totals, lane, initial[lane])
            if self._has_blocks:
                code.store(joined, lane, constant(0, wide))

        def close_block() -> None:
            for lane in lanes:
                code.store(joined, lane, joined[lane] + totals[lane].astype(wide))
                code.store(totals, lane, self.identity)

        ends = loads([axis.extent for axis in stage.over])
        is_end = lambda load: any(equal(load, end) for end in ends)  # noqa: E731
        term = read_once(code, self.term, is_end, lambda load: substitute(load, at))
        with code.loop("turn", ceiling(count, ahead)) as turn:
            # Past the end a thread loads the last term again, which keeps the loads branch-free.
            steps = [turn * ahead + k for k in range(ahead)]
            members = [code.let("member", member_at(tirx.min(x, count - 1))) for x in steps]
            places = [over.values_at(code, member) for member in members]
            bound = [device.bind(substitute(term, place), at) for place in places]
            terms = [variant.lane_values(code, each, at) for each in bound]
            for step, values in zip(steps, terms, strict=True):
                for lane, value in enumerate(values):
                    merged = self.merge(totals[lane], value)
                    merged = _atomics.rounded(merged) if self.in_order else merged
                    code.store(totals, lane, tirx.Select(step < count, merged, totals[lane]))
            if self._has_blocks:
                turns = BLOCK_TERMS // ahead
                with code.when(tirx.truncmod(turn, turns).equal(turns - 1)):
                    close_block()
        if self._has_blocks:
            for lane in lanes:
                earlier, last = joined[lane], totals[lane].astype(wide)
                is_alone = earlier.equal(constant(0, wide))  # adding 0.0 would lose a -0.0
                code.store(joined, lane, tirx.Select(is_alone, last, earlier + last))
        return joined
