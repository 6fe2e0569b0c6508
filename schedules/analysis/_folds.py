"""Reductions whose step is associative, so that their terms can be loaded ahead or divided."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import tvm
from tvm import tirx

from topi.tir import (
    Binary,
    Expr,
    calls,
    collect,
    combine,
    dtype_of,
    equal,
    i64,
    identity,
    positions,
    product,
    rewrite,
    substitute,
    uses,
)

from ._accesses import count, offset_of
from ._stages import Axes, Reduce, loads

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
    def by(combiner: str, term: Expr, stage: Reduce, in_order: bool = False) -> "Fold":
        """With a step made from `combiner` and `term`, in place of the stage's own."""
        merge = partial(combine, combiner)
        return Fold(replace(stage, value=merge(stage.total, term)), combiner, merge, term, in_order)

    @staticmethod
    def of(stage: Reduce, in_order: bool = False) -> "Fold | None":
        step: Any = stage.value
        if any(uses([axis.extent for axis in stage.over], axis.var) for axis in stage.over):
            return None
        merges: list[tuple[str, Merge]] = [(name, partial(combine, name)) for name in _COMBINERS]
        # Arithmetic that wraps has its term deep inside.
        terms = [x for x in collect(step, tvm.ir.Expr)[::-1] if x.ty == stage.total.ty]
        if type(step) in _TVM_COMBINERS:
            merges, terms = [(_TVM_COMBINERS[type(step)], type(step))], [step.b]
        elif isinstance(step, tirx.Select):
            terms = [step.true_value]
        for term in terms:
            if dtype_of(term) == dtype_of(stage.total) and not uses(term, stage.total):
                for name, merge in merges:
                    if _is_same_step(merge(stage.total, term), step):
                        return Fold(stage, name, merge, term, in_order)
        return None

    def most_terms(self, columns: Axes) -> Expr:
        """How many terms all rows have at most, if no two of them read the same element."""
        members = [axis.var for axis in self.stage.over]
        for load in loads([*(index.raw for index in positions(self.term)), self.term]):
            offset = offset_of(load)
            if any(uses(offset, var) for var in members) and not positions(offset):
                width = product(axis.extent for axis in columns if uses(offset, axis.var))
                return tirx.truncdiv(count(load.source), tirx.max(width, 1))
        return i64(0)

    def finished(self, finish: Expr, total: Expr) -> Expr:
        """`finish` of a total that may be wider than the stage's. A mean then rounds only once."""
        own, wide = self.stage.total, dtype_of(total)

        def divided(quotient: Binary) -> Expr:
            if not quotient.a.same_as(own) or not isinstance(quotient.b, tirx.Cast):
                return quotient
            return (total / quotient.b.value.astype(wide)).astype(dtype_of(own))

        finish = finish if wide == dtype_of(own) else rewrite(finish, tirx.Div, divided)
        return substitute(finish, {own: total.astype(dtype_of(own))})

    @property
    def identity(self) -> Expr:
        return identity(self.combiner, dtype_of(self.stage.total))

    @property
    def joined_type(self) -> str:
        """That of a total of many blocks. Half types have digits to spare in float32."""
        dtype = dtype_of(self.stage.total)
        is_half = dtype_of(self.stage.target) in ("float16", "bfloat16")
        return "float64" if self.has_blocks and not is_half else dtype

    @property
    def has_blocks(self) -> bool:
        """Whether it sums `BLOCK_TERMS` terms at a time, so that its error does not grow."""
        is_sum = self.combiner == "add" and dtype_of(self.stage.total) == "float32"
        return is_sum and not self.in_order


def _is_same_step(made: Expr, found: Any) -> bool:
    """TVM widens the integers in a test for NaN when it makes a function's indices 64 bits wide."""
    if isinstance(made, tirx.Select) and isinstance(made.false_value, tirx.Select):
        parts = [[x.true_value, x.false_value] for x in (made, found) if isinstance(x, tirx.Select)]
        return (
            len(parts) == 2 and equal(*parts) and bool(calls(found.condition, "tirx.reinterpret"))
        )
    return equal(made, found)
