"""Index modes and run-time checks.

A definition leaves two marker calls in its expressions: `position` (an index under a mode) and
`require` (a condition that the shapes alone do not settle). Schedules read the markers and choose
where to test them. Left alone, they lower to tests in place, so plain `tvm.compile` is right too.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import tirx
from tvm.ir import StringImm

from ._code import Code
from ._expr import (
    TRUE,
    Dim,
    Expr,
    all_of,
    collect,
    dtype_of,
    i64,
    is_call,
    is_constant,
    unsigned,
    variable,
)

MODES = ("clip", "wrap", "fast", "raise", "fill")
TRUSTED = "trusted"  # `raise` without its check: what `check_indices=False` turns it into
POSITION = "takeput.position"
REQUIRE = "takeput.require"
_MESSAGE_BYTES = 512


@dataclass(frozen=True)
class Failure:
    """A Python exception to raise from a kernel. `template` is a printf format for `numbers`."""

    kind: str
    template: str
    numbers: tuple[Expr, Expr, Expr]

    def record(self, code: Code, numbers: Sequence[Expr]) -> None:
        """Set the calling thread's pending exception, on the host."""
        code.evaluate(self._set(code.let("message", _message_space()), numbers))

    def as_expression(self) -> Expr:
        # A let expression cannot hold a pointer, so it holds the address.
        address = variable("message", "uint64")
        effect = self._set(tirx.reinterpret("handle", address), self.numbers)
        return tirx.Let(address, tirx.reinterpret("uint64", _message_space()), effect)

    def _set(self, message: Expr, quoted: Sequence[Expr]) -> Expr:
        formatted = tirx.call_extern(
            "int32", "snprintf", message, i64(_MESSAGE_BYTES), StringImm(self.template), *quoted
        )
        raised = tirx.call_extern(
            "int32", "TVMFFIErrorSetRaisedFromCStr", StringImm(self.kind), message
        )
        return _then(formatted, raised)


def _message_space() -> Expr:
    return tirx.tvm_stack_alloca("shape", _MESSAGE_BYTES // 8)


def throw() -> Expr:
    """Leave the kernel with the pending exception."""
    return tirx.call_intrin("int32", "tirx.tvm_throw_last_error")


@dataclass(frozen=True)
class Position:
    """The index `raw` into an axis of length `length`, under `mode`."""

    raw: Expr  # int64 or uint64
    length: Expr
    mode: str
    operator: str
    axis: str

    @staticmethod
    def of(call: Expr) -> "Position":
        raw, length, *words = call.args
        return Position(raw, length, *(str(word.value) for word in words))

    def marker(self) -> Expr:
        words = (StringImm(word) for word in (self.mode, self.operator, self.axis))
        return tirx.call_intrin("int64", POSITION, self.raw, self.length, *words)

    def unchecked(self) -> Expr:
        return self.raw if self._signed else tirx.reinterpret("int64", self.raw)

    def inside(self) -> Expr:
        """Whether `unchecked()` is the answer, as it is in every mode for `0 <= raw < length`."""
        return TRUE if self.mode == "fast" else self._below_length(self.raw)

    def resolved(self) -> Expr:
        """The position. Out of range it is -1 under `fill`, and a harmless 0 under `raise`."""
        raw, length = self.unchecked(), self.length
        if self.mode == "fast":
            return raw
        if self.mode == TRUSTED:
            return self._from_end()
        if self.mode == "clip":
            beyond = tirx.Select(raw < 0, i64(0), length - 1) if self._signed else length - 1
            return tirx.Select(self.inside(), raw, beyond)
        if self.mode == "wrap":
            if is_constant(length, 0):
                return i64(0)
            folded = raw % length if self._signed else i64(self.raw % unsigned(length))
            return tirx.if_then_else(self.inside(), raw, folded)
        position = self._from_end()
        return tirx.Select(self._below_length(position), position, i64(-(self.mode == "fill")))

    def guess(self) -> Expr:
        """A cheap position that is right for indices in range, and never off a non-empty axis."""
        return tirx.Select(self._below_length(self.raw), self.unchecked(), i64(0))

    def valid(self) -> Expr:
        if self.mode == "raise":
            return self._below_length(self._from_end())
        return self.length > 0 if self.mode in ("clip", "wrap") else TRUE

    def failure(self) -> Failure:
        index = "%lld" if self._signed else "%llu"
        template = f"{self.operator}: index {index} is out of range for {self.axis} of length %lld"
        return Failure("IndexError", template, (self.unchecked(), self.length, i64(0)))

    @property
    def _signed(self) -> bool:
        return dtype_of(self.raw) == "int64"

    def _from_end(self) -> Expr:
        if not self._signed:
            return self.unchecked()
        return self.raw + ((self.raw >> 63) & self.length)

    def _below_length(self, position: Expr) -> Expr:
        return unsigned(position) < unsigned(self.length)


@dataclass(frozen=True)
class Requirement:
    """`low <= value <= high`, or a ValueError whose `template` quotes the three in turn."""

    value: Expr
    low: Expr
    high: Expr
    template: str

    @staticmethod
    def of(call: Expr) -> "Requirement":
        value, low, high, template = call.args
        return Requirement(value, low, high, str(template.value))

    def marker(self) -> Expr:
        """An expression that is true, or raises."""
        numbers = (self.value, self.low, self.high)
        return tirx.call_intrin("bool", REQUIRE, *numbers, StringImm(self.template))

    def valid(self) -> Expr:
        return tirx.all(self.low <= self.value, self.value <= self.high)

    def failure(self) -> Failure:
        return Failure("ValueError", self.template, (self.value, self.low, self.high))


def position(index: Expr, length: Dim, mode: str, operator: str, axis: str) -> Expr:
    """Where `index` lands on an axis. It is widened before any arithmetic."""
    raw = index if not isinstance(index, int) and dtype_of(index) == "uint64" else i64(index)
    return Position(raw, i64(length), mode, operator, axis).marker()


def lands(coords: Sequence[Expr]) -> Expr:
    """Whether no `fill` index among `coords` is out of range."""
    markers = (x for x in collect(list(coords), tvm.ir.Call) if is_call(x, POSITION))
    return all_of(call >= 0 for call in markers if Position.of(call).mode == "fill")


def _then(effect: Expr, result: Expr) -> Expr:
    return tirx.Let(variable("done", dtype_of(effect)), effect, result)


def _or_raise(check: Position | Requirement, result: Expr) -> Expr:
    raising = _then(check.failure().as_expression(), _then(throw(), result))
    return tirx.if_then_else(check.valid(), result, raising)


def _lower_on_host(call: Expr) -> Expr:
    if call.op.name == REQUIRE:
        return _or_raise(Requirement.of(call), TRUE)
    return _or_raise(Position.of(call), Position.of(call).resolved())


def _lower_on_device(call: Expr) -> Any:
    if call.op.name == POSITION:
        index = Position.of(call)
        if is_constant(index.valid(), 1):
            return index.resolved()
    raise ValueError(
        "a checked index cannot raise from an unscheduled GPU kernel: "
        "compile with relay_ops.build or schedules.apply"
    )


for _name in (POSITION, REQUIRE):
    tvm.ir.register_op_attr(_name, "TCallEffectKind", tirx.CallEffectKind.Pure.value)
    tvm.ir.register_op_attr(_name, "TScriptPrinterName", _name)
    tirx.register_intrin_lowering(_name, "llvm", f=_lower_on_host)
    tirx.register_intrin_lowering(_name, "default", f=_lower_on_device)
