"""How a scatter combines an update with the destination's current value."""

from dataclasses import dataclass

import numpy as np
from tvm import tirx

from ..spec import accumulator, is_float
from ._code import Code
from ._expr import constant, dtype_of, i64, unsigned
from ._types import Expr, Load
from ._wrapping import wrapping

BLOCK_TERMS = 128  # a float32 sum of this many terms errs by under 1e-5 of their magnitudes


def combine(combiner: str, old: Expr, new: Expr) -> Expr:
    """Returns the result of one scatter step. On a tie, min and max keep `old`."""
    dtype = dtype_of(old)
    if combiner == "update":
        return new
    if combiner == "divide":
        # With a count of 0 or 1 the bits stay as they are, a signalling NaN's too.
        # A Select computes both sides, yet TVM would drop a signed max that its condition implies.
        divisor = tirx.reinterpret("int64", tirx.max(unsigned(new), unsigned(1)))
        return tirx.Select(new > 1, _quotient(old, divisor).astype(dtype), old)
    if dtype == "bool":
        return tirx.Or(old, new) if combiner in ("add", "max") else tirx.And(old, new)
    if combiner in ("add", "mul"):
        exact = tirx.Add if combiner == "add" else tirx.Mul
        return exact(old, new) if is_float(dtype) else wrapping(exact, old, new)
    better = new > old if combiner == "max" else new < old
    if is_float(dtype):
        return tirx.Select(is_nan(new), new, tirx.Select(better, new, old))
    return tirx.Select(better, new, old)


def beats(combiner: str, new: Expr, best: Expr) -> Expr:
    """Whether `new` replaces `best` in an argmax or argmin. The first NaN is never replaced."""
    new, best = (
        x.astype(accumulator(dtype_of(x)) if dtype_of(x) != "bool" else "int8") for x in (new, best)
    )
    better = new > best if combiner == "max" else new < best
    if not is_float(dtype_of(new)):
        return better
    return tirx.any(better, tirx.all(is_nan(new), tirx.Not(is_nan(best))))


def _quotient(total: Expr, count: Expr) -> Expr:
    dtype = dtype_of(total)
    if is_float(dtype):
        return total.astype(accumulator(dtype)) / count.astype(accumulator(dtype))
    return total // count.astype(dtype) if dtype == "uint64" else i64(total) // count


def is_nan(value: Expr) -> Expr:
    """Tests for NaN by the bits: TVM folds `x != x` to false, and does not vectorise `isnan`."""
    if isinstance(value, tirx.FloatImm):  # CUDA C cannot take the bits of a literal
        return constant(np.isnan(value.value), "bool")
    value = value.astype(accumulator(dtype_of(value)))
    limits = np.finfo(dtype_of(value))
    bits = f"int{limits.bits}"
    infinity = tirx.const(((1 << limits.nexp) - 1) << limits.nmant, bits)
    return (tirx.reinterpret(bits, value) & tirx.max_value(bits)) > infinity


def identity(combiner: str, dtype: str) -> Expr:
    if combiner in ("add", "mul") or dtype == "bool":
        return constant(combiner in ("mul", "min"), dtype)
    if is_float(dtype):
        return constant(float("inf" if combiner == "min" else "-inf"), dtype)
    return tirx.max_value(dtype) if combiner == "min" else tirx.min_value(dtype)


def adagrad_rate(
    code: Code, accumulator: Load, squares: Expr, width: int, rate: Expr, eps: Expr
) -> Expr:
    """Adds the mean of a row's `squares` to its accumulator, and returns the row's rate."""
    grown = code.let("grown", accumulator + squares / constant(width, dtype_of(squares)))
    code.store(accumulator.source, list(accumulator.indices), grown)
    return code.let("rate", rate / (tirx.sqrt(grown) + eps))


@dataclass(frozen=True)
class Accumulation:
    """How a total in the type `wide` starts and ends. `reduction` is add, mul or mean."""

    reduction: str
    include_self: bool
    dtype: str

    @property
    def wide(self) -> str:
        return accumulator(self.dtype, self.reduction)

    @property
    def combiner(self) -> str:
        return "add" if self.reduction == "mean" else self.reduction

    def initial(self, old: Expr) -> Expr:
        return old.astype(self.wide) if self.include_self else identity(self.combiner, self.wide)

    def finish(self, total: Expr, updates: Expr) -> Expr:
        if self.reduction == "mean":
            total = combine("divide", total, updates + int(self.include_self))
        return total.astype(self.dtype)
