"""Helpers for the vector forms of `exp`, `log`, `sin` and the like."""

from collections.abc import Sequence

from tvm import tirx

from topi.tir import CallExpr, Expr, Var, constant, dtype_of, has_emulated_type, variable


class Bindings:
    """Names the values that an expression uses more than once."""

    def __init__(self) -> None:
        self._bound: list[tuple[Var, Expr]] = []

    def __call__(self, name: str, value: Expr) -> Expr:
        self._bound.append((variable(name, dtype_of(value)), value))
        return self._bound[-1][0]

    def around(self, result: Expr) -> Expr:
        for var, value in reversed(self._bound):
            result = tirx.Let(var, value, result)
        return result


def is_plain_float32(call: CallExpr) -> bool:
    return dtype_of(call) == "float32" and not has_emulated_type(call)


def polynomial(coefficients: Sequence[float], x: Expr) -> Expr:
    """Evaluates a polynomial by Horner's rule. `coefficients` starts with the constant term."""
    *lower, highest = map(as_float, coefficients)
    for coefficient in reversed(lower):
        highest = highest * x + coefficient
    return highest


def as_float(number: float) -> Expr:
    return constant(number, "float32")
