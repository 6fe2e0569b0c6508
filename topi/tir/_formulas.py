"""Formulas: functions that use an argument several times, and stay calls until scheduled.

Expanded early, nested formulas would grow exponentially. Saved modules hold these calls, so their
names and meanings must not change.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import tvm
from tvm import tirx
from tvm.ir import StringImm

from ..spec import is_float
from ._code import has_emulated_type
from ._combine import combine, is_nan
from ._expr import (
    IF_THEN_ELSE,
    TRUE,
    Root,
    all_of,
    collect,
    constant,
    dtype_of,
    equal,
    guarded,
    i64,
    is_call,
    rewrite,
    rewrite_calls,
    variable,
)
from ._markers import POSITION, Position
from ._types import CallExpr, Expr
from ._wrapping import wrapping

FORMULA = "takeput.formula"
_RESOLVED = "position "  # the prefix of a formula's name, which the index mode follows
_COMPARISONS = {
    "less": tirx.LT,
    "less_equal": tirx.LE,
    "greater": tirx.GT,
    "greater_equal": tirx.GE,
    "equal": tirx.EQ,
}
_CHOICES = {"if": tirx.if_then_else, "where": tirx.Select}
Let = Callable[[Expr], Expr]


def formula(name: str, *arguments: Expr, dtype: str | None = None) -> Expr:
    """Returns a call of the formula `name`. Its type defaults to that of the first argument."""
    return tirx.call_intrin(dtype or dtype_of(arguments[0]), FORMULA, StringImm(name), *arguments)


def with_choices_hidden(root: Root) -> Root:
    """Replaces each Select and `if_then_else` with a formula, which TVM cannot simplify.

    `te.create_prim_func` drops a test that the enclosing branch implies, but rules may move such a
    test out of its branch.
    """

    def hidden(node: Any) -> Expr:
        if isinstance(node, tirx.Select):
            return formula(
                "where", node.condition, node.true_value, node.false_value, dtype=dtype_of(node)
            )
        return (
            formula("if", *node.args, dtype=dtype_of(node)) if is_call(node, IF_THEN_ELSE) else node
        )

    return rewrite(root, (tirx.Select, tvm.ir.Call), hidden)


def with_choices_shown(root: Root) -> Root:
    def shown(call: CallExpr) -> Expr:
        name, *arguments = call.args
        return _CHOICES[name.value](*arguments) if name.value in _CHOICES else call

    return rewrite_calls(root, FORMULA, shown)


def has_formula(root: object) -> bool:
    return any(is_call(x, FORMULA) for x in collect(root, tvm.ir.Call))


def repeats_arguments(call: CallExpr) -> bool:
    if not is_call(call, FORMULA):
        return False
    name = call.args[0].value
    return name not in (*_COMPARISONS, "number") and not (
        name == "multiply" and is_float(dtype_of(call))
    )


def expanded(call: CallExpr) -> Expr:
    """Expands a formula into a single expression, for a function that has no schedule."""
    bound = []

    def let(value: Expr) -> Expr:
        if isinstance(value, tirx.Var | tirx.IntImm) or has_emulated_type(value):
            return value
        bound.append((variable("argument", dtype_of(value)), value))
        return bound[-1][0]

    result = written_out(call, call.args[1:], let, lambda x: x)
    return reduce(lambda body, pair: tirx.Let(*pair, body), reversed(bound), result)


def written_out(call: CallExpr, arguments: Sequence[Expr], let: Let, rounded: Let) -> Expr:
    """Expands the formula `call` on `arguments`.

    `let` binds a value that is used twice. `rounded` is applied to each product of floats.
    """
    name = str(call.args[0].value)
    if name in _CHOICES:
        return _CHOICES[name](*arguments)
    if name in _COMPARISONS and equal(*call.args[1:]):  # TVM folds `x == x` to true
        return tirx.all(tirx.const("equal" in name), tirx.Not(is_nan(arguments[0])))
    if name in _COMPARISONS:  # the cast stops TVM from rewriting `not a < b` as `a >= b`
        return tirx.NE(tirx.Cast("int32", _COMPARISONS[name](*arguments)), tirx.const(0, "int32"))
    if not repeats_arguments(call):
        return rounded(tirx.Mul(*arguments)) if name == "multiply" else arguments[0]
    values = list(map(let, arguments))
    if name.startswith(_RESOLVED):
        return Position(values[0], values[1], name.removeprefix(_RESOLVED), "", "", TRUE).resolved()
    if name == "power":
        return _power(lambda x: let(rounded(x)), values[0], int(values[1]))
    return _FORMULAS[name](let, *values)


def without_checks(root: Root) -> Root:
    """Replaces each position marker with arithmetic that keeps loads in bounds, unchecked."""

    def protected(load: Any) -> Expr:
        if isinstance(load, tvm.ir.Call) and not is_call(load, "te.tensor_load"):
            return load
        # An index that is out of range resolves to 0, which only an empty axis lacks.
        found = (x for x in collect(load, tvm.ir.Call) if is_call(x, POSITION))
        has_room = all_of(x.length > 0 for x in map(Position.of, found) if not x.drops)
        return guarded(
            has_room, rewrite_calls(load, POSITION, resolved), constant(0, dtype_of(load))
        )

    def resolved(call: CallExpr) -> Expr:
        index = Position.of(call)
        return formula(_RESOLVED + index.mode, index.raw, index.length, dtype="int64")

    return rewrite_calls(
        rewrite(root, (tvm.ir.TensorLoad, tvm.ir.Call), protected), POSITION, resolved
    )


def _to_integer(let: Let, value: Expr) -> Expr:
    """Converts a float to int64, saturating. A NaN gives the least integer.

    A plain cast is undefined for a NaN or a value out of range.
    """
    top = constant(2.0**63, dtype_of(value))
    beyond = tirx.Select(value >= top, tirx.max_value("int64"), tirx.min_value("int64"))
    return tirx.Select(tirx.abs(value) < top, i64(value), beyond)


def _as_bfloat16(let: Let, value: Expr) -> Expr:
    """A float32, rounded to the nearest even bfloat16."""
    bits = let(i64(tirx.reinterpret("uint32", value)))
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) & i64(0xFFFF0000)
    return tirx.Select(is_nan(value), value, tirx.reinterpret("float32", rounded.astype("uint32")))


def _subtract(let: Let, first: Expr, second: Expr) -> Expr:
    return tirx.bitwise_not(wrapping(tirx.Add, tirx.bitwise_not(first), second))


def _power(let: Let, base: Expr, exponent: int) -> Expr:
    if exponent == 1:
        return base
    half = _power(let, base, exponent // 2)
    square = let(combine("mul", half, half))
    return let(combine("mul", square, base)) if exponent % 2 else square


def _divided(let: Let, first: Expr, second: Expr) -> tuple[Expr, Expr]:
    """Python's quotient and remainder. An integer divisor of 0 counts as 1."""
    dtype = dtype_of(first)
    zero, one = constant(0, dtype), constant(1, dtype)
    if isinstance(second, tirx.IntImm) and int(second) > 0 and int(second).bit_count() == 1:
        return first >> constant(int(second).bit_length() - 1, dtype), first & second - 1
    if not is_float(dtype):
        is_minus_one = second.equal(-1) if dtype == "int64" else tirx.const(False)
        # Dividing by 0, or the least integer by -1, would trap.
        divisor = let(tirx.Select(tirx.any(second.equal(zero), is_minus_one), one, second))
        quotient = let(tirx.truncdiv(first, divisor))
        rest = let(first - quotient * divisor)
        quotient = tirx.Select(is_minus_one, _subtract(let, zero, first), quotient)
    else:
        rest = let(
            tirx.call_pure_extern(dtype, "fmodf" if dtype == "float32" else "fmod", first, second)
        )
        whole = tirx.nearbyint((first - rest) / second)
        quotient = tirx.Select(second.equal(zero), first / second, whole)
    if dtype == "uint64":
        return quotient, rest
    differs = let(
        tirx.any(tirx.all(rest < zero, second > zero), tirx.all(rest > zero, second < zero))
    )
    return quotient - differs.astype(dtype), tirx.Select(differs, rest + second, rest)


_FORMULAS: dict[str, Callable[..., Expr]] = {
    "add": lambda _, *pair: combine("add", *pair),
    "subtract": _subtract,
    "multiply": lambda _, *pair: combine("mul", *pair),
    "max": lambda _, *pair: combine("max", *pair),
    "min": lambda _, *pair: combine("min", *pair),
    "floor_divide": lambda *arguments: _divided(*arguments)[0],
    "remainder": lambda *arguments: _divided(*arguments)[1],
    "abs": lambda let, x: tirx.Select(x < 0, _subtract(let, i64(0), x), x),
    "int": _to_integer,
    "divide": lambda _, *pair: tirx.Div(*pair),
    "bfloat16": _as_bfloat16,
}
