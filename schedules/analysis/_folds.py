"""Reductions whose step is associative, so that their terms can be loaded ahead or divided."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import tvm
from tvm import tirx

from topi import tir
from topi.tir import Binary, Expr, i64, identity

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
    in_order: bool  # if true, floats must round as in the sequential loop

    @staticmethod
    def by(combiner: str, term: Expr, stage: Reduce, in_order: bool = False) -> "Fold":
        """Returns a fold of `stage` whose step is replaced by `combine(combiner, total, term)`."""
        merge = partial(tir.combine, combiner)
        return Fold(replace(stage, value=merge(stage.total, term)), combiner, merge, term, in_order)

    @staticmethod
    def of(stage: Reduce, in_order: bool = False) -> "Fold | None":
        step: Any = stage.value
        if any(tir.uses([axis.extent for axis in stage.over], axis.var) for axis in stage.over):
            return None
        merges: list[tuple[str, Merge]] = [
            (name, partial(tir.combine, name)) for name in _COMBINERS
        ]
        # Wrapping integer arithmetic nests the term deeply, so every subexpression is tried.
        terms = [x for x in tir.collect(step, tvm.ir.Expr)[::-1] if x.ty == stage.total.ty]
        if type(step) in _TVM_COMBINERS:
            merges, terms = [(_TVM_COMBINERS[type(step)], type(step))], [step.b]
        elif isinstance(step, tirx.Select):
            terms = [step.true_value]
        for term in terms:
            if tir.dtype_of(term) == tir.dtype_of(stage.total) and not tir.uses(term, stage.total):
                for name, merge in merges:
                    if _is_same_step(merge(stage.total, term), step):
                        return Fold(stage, name, merge, term, in_order)
        return None

    def most_terms(self, columns: Axes) -> Expr:
        """How many terms all rows have at most, if no two of them read the same element."""
        members = [axis.var for axis in self.stage.over]
        for load in loads([*(index.raw for index in tir.positions(self.term)), self.term]):
            offset = offset_of(load)
            if any(tir.uses(offset, var) for var in members) and not tir.positions(offset):
                width = tir.product(axis.extent for axis in columns if tir.uses(offset, axis.var))
                return tirx.truncdiv(count(load.source), tirx.max(width, 1))
        return i64(0)

    def finished(self, finish: Expr, total: Expr) -> Expr:
        """Applies `finish` to a total that may be wider than the stage's, so a mean rounds once."""
        own, wide = self.stage.total, tir.dtype_of(total)

        def divided(quotient: Binary) -> Expr:
            if not quotient.a.same_as(own) or not isinstance(quotient.b, tirx.Cast):
                return quotient
            return (total / quotient.b.value.astype(wide)).astype(tir.dtype_of(own))

        finish = finish if wide == tir.dtype_of(own) else tir.rewrite(finish, tirx.Div, divided)
        return tir.substitute(finish, {own: total.astype(tir.dtype_of(own))})

    @property
    def identity(self) -> Expr:
        return identity(self.combiner, tir.dtype_of(self.stage.total))

    @property
    def joined_type(self) -> str:
        """The type in which block sums are added. For half types, float32 is precise enough."""
        dtype = tir.dtype_of(self.stage.total)
        is_half = tir.dtype_of(self.stage.target) in ("float16", "bfloat16")
        return "float64" if self.has_blocks and not is_half else dtype

    @property
    def has_blocks(self) -> bool:
        """Whether it sums `BLOCK_TERMS` terms at a time, so that its error does not grow."""
        is_sum = self.combiner == "add" and tir.dtype_of(self.stage.total) == "float32"
        return is_sum and not self.in_order


def _is_same_step(made: Expr, found: Any) -> bool:
    """Whether two reduction steps are equal, apart from the integer width of a test for NaN.

    TVM widens the integers in that test when it makes a function's indices 64 bits wide.
    """
    if isinstance(made, tirx.Select) and isinstance(made.false_value, tirx.Select):
        parts = [[x.true_value, x.false_value] for x in (made, found) if isinstance(x, tirx.Select)]
        return (
            len(parts) == 2
            and tir.equal(*parts)
            and bool(tir.calls(found.condition, "tirx.reinterpret"))
        )
    return tir.equal(made, found)
