"""Raising a Python exception from a kernel's host code."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx
from tvm.ir import StringImm

from ._code import Code
from ._expr import dtype_of, i64, variable
from ._types import Expr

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
        return _set_error(StringImm(self.kind), StringImm(self.template), quoted, message)


def raise_formatted(code: Code, kind: Expr, template: Expr, numbers: Sequence[Expr]) -> None:
    """Raise a failure that is known only at run time, by the addresses of its two strings."""
    code.evaluate(_set_error(kind, template, numbers, code.let("message", _message_space())))
    code.evaluate(throw())


def _set_error(kind: Expr, template: Expr, numbers: Sequence[Expr], message: Expr) -> Expr:
    formatted = tirx.call_extern(
        "int32", "snprintf", message, i64(_MESSAGE_BYTES), template, *numbers
    )
    return then(formatted, tirx.call_extern("int32", "TVMFFIErrorSetRaisedFromCStr", kind, message))


def _message_space() -> Expr:
    return tirx.tvm_stack_alloca("shape", _MESSAGE_BYTES // 8)


def throw() -> Expr:
    """Leave the kernel with the pending exception."""
    return tirx.call_intrin("int32", "tirx.tvm_throw_last_error")


def then(effect: Expr, result: Expr) -> Expr:
    """Returns an expression that evaluates `effect` and then gives `result`."""
    return tirx.Let(variable("done", dtype_of(effect)), effect, result)
