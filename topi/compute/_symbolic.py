"""Checks on TIR lengths. Those that cannot be decided at compile time are left to the kernel."""

from collections.abc import Callable, Sequence
from typing import Any

import tvm
from tvm import te, tirx

from ..spec import MAX_ELEMENTS, Call, Checks, Dim, Operator, Tensor, is_integer
from ..tir import Expr, Requirement, all_of, i64, simplify, static

# Larger slice bounds act as this one on a symbolic axis, so that offsets cannot overflow.
MAX_AXIS_LENGTH = 2**40


class SymbolicChecks(Checks):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._pending: list[Requirement] = []

    def holds(self) -> Expr:
        """Returns an expression that makes the run-time checks, and is true if they pass."""
        return all_of(requirement.marker() for requirement in self._pending)

    def as_length(self, value: Any) -> Dim | None:
        if tvm.ir.is_prim_expr(value):
            return static(i64(value)) if is_integer(value.ty.dtype) else None
        return super().as_length(value)

    def length(self, name: str, value: Any) -> Dim:
        length = super().length(name, value)
        self.at_most(length, MAX_ELEMENTS, f"{name} is out of range")
        return length

    def require(self, value: Dim, low: Dim, high: Dim, message: str, kind: type[Exception]) -> None:
        if all(isinstance(number, int) for number in (value, low, high)):
            return super().require(value, low, high, message, kind)
        exact, excess = low is high, static(simplify(i64(value) - i64(high)))
        if isinstance(excess, int):
            if excess > 0 or (exact and excess):
                raise self.error(kind, message)
            return
        numbers = "%lld, not %lld" if exact else "%lld is outside %lld to %lld"
        template = f"{self.name}: {message.replace('%', '%%')} ({numbers})"
        self._pending.append(Requirement(i64(value), i64(low), i64(high), template))

    def span(self, part: slice, length: Dim) -> tuple[Dim, int, Dim]:
        if all(isinstance(x, int | None) for x in (part.start, part.stop, length)):
            return super().span(part, length)
        step = max(-MAX_AXIS_LENGTH, min(part.step or 1, MAX_AXIS_LENGTH))
        low, high = (i64(0), i64(length)) if step > 0 else (i64(-1), i64(length) - 1)

        def clamp(bound: Dim | None, default: Expr) -> Expr:
            if not isinstance(bound, int):
                return default if bound is None else clamp_bound(i64(bound), length, low, high)
            if abs(bound) >= MAX_AXIS_LENGTH:
                return high if bound > 0 else low
            if bound < 0:
                return tirx.max(i64(length) + bound, low)
            return low if bound == 0 and step > 0 else tirx.min(i64(bound), high)

        start = clamp(part.start, low if step > 0 else high)
        stop = clamp(part.stop, high if step > 0 else low)
        first, last = (start, stop) if step > 0 else (stop, start)
        distance = last - first if first is low or last is high else tirx.max(last - first, 0)
        count = (distance + (abs(step) - 1)) // abs(step)
        return static(simplify(start)), step, static(simplify(count))


def clamp_bound(bound: Expr, length: Dim, low: Expr, high: Expr) -> Expr:
    return tirx.min(tirx.max(tirx.Select(bound < 0, bound + i64(length), bound), low), high)


def described(value: Any) -> Any:
    if not isinstance(value, te.Tensor):
        return value
    return Tensor(tuple(static(i64(dim)) for dim in value.shape), str(value.dtype), value)


def checked_call(
    operator: Operator,
    operands: Sequence[Any],
    attributes: Sequence[Any],
    describe: Callable[[Any], Any] = described,
) -> Call:
    return operator.check(SymbolicChecks(operator.name), list(map(describe, operands)), attributes)
