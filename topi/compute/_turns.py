"""Translates the terms of an expression's line to TIR, for one iteration (turn) of its loops."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import add, floordiv, mod, mul

from tvm import te, tirx

from .. import tir
from ..spec import DROPPING_MODES, Nests, Tensor, is_float, is_integer
from ..spec.expressions import (
    COMPARISONS,
    FLOAT_TYPES,
    Apply,
    Element,
    Line,
    Name,
    Number,
    Term,
    always_evaluated,
    as_choice,
    children,
    divides,
    walk,
)
from ..tir import Expr, Position, i64
from ._arithmetic import compare, converted, held_as, is_positive, on_floats, on_integers

_NAME = "expression"
_CHOICES = "if", "and", "or"
_PLAIN = {"add": add, "multiply": mul, "floor_divide": floordiv, "remainder": mod}


@dataclass(frozen=True)
class Turn:
    plan: Nests
    arrays: Mapping[str, te.Tensor]
    line: Line
    indices: Mapping[str, Expr]
    runs: Expr  # whether the line has at least one iteration
    # Elements whose value is known, and those among them that are in range as a subscript.
    known: Mapping[Term, Expr] = field(default_factory=dict)
    resolved: Mapping[Term, Expr] = field(default_factory=dict)
    path: Expr = field(default_factory=lambda: tir.TRUE)  # the condition of the enclosing branch
    in_subscript: bool = False

    def is_taken(self) -> Expr:
        """Whether the guard and the mode let this turn write."""
        guard, is_skip = self.line.guard, self.plan.mode == "skip"
        taken = self._exists(guard) if is_skip else tir.TRUE
        taken = _then(taken, self._within(taken)._truth(guard))
        inner = self._within(taken)
        taken = _then(taken, inner._exists(self.line.target))
        return _then(taken, inner._exists(self.line.value)) if is_skip else taken

    def target(self) -> list[Expr]:
        return self._taken._subscripts(self.line.target)

    def value(self, dtype: str) -> Expr:
        return converted(self._taken._value(self.line.value), dtype)

    @cached_property
    def _taken(self) -> "Turn":
        return self._within(self.is_taken())

    def _within(self, condition: Expr) -> "Turn":
        return replace(self, path=_then(self.path, tir.without_checks(condition)))

    def _value(self, term: Term) -> Expr:
        own = self.plan.types.of(term, self.in_subscript)
        held = held_as(own.dtype)
        if isinstance(term, Number):
            return tir.constant(term.value, held)
        if isinstance(term, Name):
            return self.indices[term.name] if self.line.is_index(term) else self._number(term, held)
        if isinstance(term, Element):
            return converted(self.known[term] if term in self.known else self._element(term), held)
        value = self._applied(term)
        is_rounded = is_integer(own.dtype) or term.function in FLOAT_TYPES
        return converted(converted(value, own.dtype) if is_rounded else value, held)

    def _number(self, term: Name, dtype: str) -> Expr:
        operand = self.plan.operands[term.name]
        if isinstance(operand, int | float):
            return tir.constant(operand, dtype)
        value = operand.value if isinstance(operand, Tensor) else operand
        value = converted(value() if isinstance(value, te.Tensor) else value, dtype)
        # The formula keeps a scalar argument from being mistaken for a loop variable.
        return tir.formula("number", value) if isinstance(value, tirx.Var) else value

    def _element(self, term: Element) -> Expr:
        subscripts = self._subscripts(term)
        value = self.arrays[term.name](*subscripts)
        # `skip` drops the whole iteration, but rules compute subscripts before they test for that.
        if self.plan.mode == "fill" or (self.plan.mode == "skip" and self.in_subscript):
            return tir.guarded(
                self._in_range(term, subscripts), value, tir.constant(0, tir.dtype_of(value))
            )
        # In a branch that is not taken, a position is 0, which only an empty axis lacks.
        indices = (Position.of(x) for x in subscripts if tir.is_call(x, tir.POSITION))
        has_room = tir.all_of(x.length > 0 for x in indices if x.is_in_branch)
        return tir.guarded(has_room, value, tir.constant(0, tir.dtype_of(value)))

    def _subscripts(self, term: Element) -> list[Expr]:
        mode, inner = self.plan.mode, replace(self, in_subscript=True)

        def subscript(axis: int, index: Term) -> Expr:
            if self.line.is_index(index) or index in self.resolved:
                return self.resolved[index] if index in self.resolved else self._value(index)
            length = self.plan.shapes[term.name][axis]
            if self.plan.is_trusted:
                found = inner._trusted(index)
                return (
                    tir.position(found, length, mode, _NAME, "")
                    if isinstance(index, Element)
                    else found
                )
            is_certain = mode in DROPPING_MODES or (term.name, axis, index) in self._certain
            source = replace(inner, path=tir.TRUE) if is_certain and not divides(index) else inner
            name = "" if mode in DROPPING_MODES else f"axis {axis} of {_escaped(term.name)}"
            return self._checked(
                tir.position(source._value(index), length, mode, _NAME, name), is_certain
            )

        return [subscript(axis, index) for axis, index in enumerate(term.subscripts)]

    def _trusted(self, index: Term) -> Expr:
        """Translates an in-range subscript, whose arithmetic cannot overflow or divide by 0."""
        if isinstance(index, Apply):
            return _PLAIN[index.function](*map(self._trusted, index.arguments))
        is_length = isinstance(index, Name) and not self.line.is_index(index)
        return self.plan.operands[index.name].value if is_length else self._value(index)  # type: ignore[union-attr]

    def _checked(self, marker: Expr, is_certain: bool) -> Expr:
        index = Position.of(marker)  # type: ignore[arg-type]
        if index.drops:
            return marker
        index = replace(index, when=self.runs)
        return (
            index if is_certain or tir.is_constant(self.path, 1) else index.only_if(self.path)
        ).marker()

    @cached_property
    def _certain(self) -> set[tuple[str, int, Term]]:
        """The subscripts that every turn evaluates."""
        line = self.line
        terms = always_evaluated(*(line.terms if line.guard == Number(True) else [line.guard]))
        elements = (x for x in terms if isinstance(x, Element))
        return {(x.name, *pair) for x in elements for pair in enumerate(x.subscripts)}

    def _in_range(self, term: Element, subscripts: list[Expr]) -> Expr:
        pairs = zip(term.subscripts, subscripts, strict=True)
        return tir.all_of(
            y >= 0 for x, y in pairs if not self.line.is_index(x) and x not in self.resolved
        )

    def _exists(self, term: Term) -> Expr:
        """Whether `term` is in range: all that it reads under `skip`, only itself under `fill`."""
        mode = self.plan.mode
        if mode not in DROPPING_MODES or not self.line.looks_up(term):
            return tir.TRUE
        if mode == "skip" and isinstance(term, Apply) and term.function in _CHOICES:
            condition, then, otherwise = as_choice(term)
            first = self._exists(condition)
            truth = self._within(first)._truth(condition)
            sides = (
                self._within(_then(first, y))._exists(x) if x is not condition else tir.TRUE
                for x, y in ((then, truth), (otherwise, tirx.Not(truth)))
            )
            return _then(first, _choice(truth, *sides))
        if mode == "skip" and getattr(term, "function", "") == "exists":
            return tir.TRUE
        inner = replace(self, in_subscript=self.in_subscript or isinstance(term, Element))
        parts = tir.all_of(map(inner._exists, children(term))) if mode == "skip" else tir.TRUE
        if not isinstance(term, Element):
            return parts
        return tirx.all(parts, self._in_range(term, self._within(parts)._subscripts(term)))

    def _truth(self, term: Term) -> Expr:
        return converted(self._value(term), "bool")

    def _applied(self, term: Apply) -> Expr:
        function, arguments = term.function, term.arguments
        if function == "exists":
            return self._exists(arguments[0])
        if function == "not":
            return tirx.Not(self._truth(arguments[0]))
        held = held_as(common := self.plan.types.signature(term, self.in_subscript)[0].dtype)
        if function in (*_CHOICES, "where"):
            return self._chosen(term, held)
        values = list(map(self._value, arguments))
        # A negative number is below every uint64.
        is_mixed = held == "uint64" and "int64" in map(tir.dtype_of, values)
        if function in COMPARISONS:
            if is_float(common):  # a number is first rounded to the array's type
                values = [
                    converted(x, common) if self.plan.types.of(y).is_weak else x
                    for x, y in zip(values, arguments, strict=True)
                ]
            return compare(
                function, *(values if is_mixed else [converted(x, held) for x in values])
            )
        if is_mixed and function in ("min", "max"):
            is_first = compare("less" if function == "min" else "greater", *values)
            return tirx.Select(is_first, *(converted(x, held) for x in values))
        values = [converted(x, held) for x in values]
        if function in ("number", *FLOAT_TYPES) or (function == "int" and not is_float(held)):
            return values[0]
        if is_float(held):
            return on_floats(function, *values)
        if function in ("floor_divide", "remainder") and not is_positive(values[1]):
            is_zero = i64(tir.without_checks(values[1]).equal(tir.constant(0, held)))
            # Under `skip`, the divisor may not be readable outside its branch.
            is_zero = tir.guarded(self.path, is_zero, i64(0))
            check = self._checked(tir.position(is_zero, 1, "strict", _NAME, tir.DIVISOR), False)
            values[1] = values[1] | converted(check, held)
        return on_integers(function, *values)

    def _chosen(self, term: Apply, dtype: str) -> Expr:
        condition, then, otherwise = as_choice(term)
        truth, sides = self._truth(condition), [then, otherwise]
        if self.plan.is_trusted and term.function == "if":  # the other side may be out of range
            return _choice(truth, *(converted(self._value(x), dtype) for x in sides))
        is_checked = term.function != "where" and not self.plan.is_trusted
        is_checked = is_checked and any(map(self._may_fail, term.arguments[1:]))
        turns = [self._within(x) if is_checked else self for x in (truth, tirx.Not(truth))]
        # A condition that changes at every turn would mispredict, so both sides are read.
        varies = set(walk(condition)).issuperset(map(Name, self.line.loops))
        is_lazy = is_checked and (self.plan.mode == "skip" or not varies)
        values = [
            tir.constant(side == 0, dtype)
            if x is condition and dtype == "bool"
            else converted((self if x is condition else turn)._value(x), dtype)
            for side, (turn, x) in enumerate(zip(turns, sides, strict=True))
        ]
        return _choice(truth, *values) if is_lazy else tirx.Select(truth, *values)

    def _may_fail(self, term: Term) -> bool:
        if self.plan.mode == "skip" and self.line.looks_up(term):
            return True
        elements = (x for x in walk(term) if isinstance(x, Element))
        places = ((x.name, *pair) for x in elements for pair in enumerate(x.subscripts))
        return divides(term) or any(
            not self.line.is_index(x[2]) and x not in self._certain for x in places
        )


def _then(first: Expr, second: Expr) -> Expr:
    """Both conditions. The second is evaluated only where the first holds."""
    return first if tir.is_constant(second, 1) else tir.guarded(first, second, tir.FALSE)


def _choice(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    are_true = (
        tir.dtype_of(then) == "bool" and tir.is_constant(then, 1) and tir.is_constant(otherwise, 1)
    )
    return tir.TRUE if are_true else tirx.if_then_else(condition, then, otherwise)


def _escaped(name: str) -> str:
    return name.encode("ascii", "backslashreplace").decode()
