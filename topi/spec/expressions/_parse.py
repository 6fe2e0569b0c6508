"""Parses an expression's text into lines with Python's parser. The text is never evaluated.

The texts that derivatives and vmap write may also have a `for` and an `if` around a statement, and
a few more functions.
"""

import ast
import textwrap
from dataclasses import replace
from functools import lru_cache, reduce
from itertools import pairwise
from typing import NamedTuple

from ._terms import (
    FLOAT_TYPES,
    OPERATORS,
    REAL_FUNCTIONS,
    Apply,
    AxisOf,
    Element,
    Line,
    Name,
    Number,
    Place,
    Term,
)


class Limits(NamedTuple):
    characters: int
    lines: int
    nesting: int
    nested_subscripts: int
    loops: int


LIMITS = Limits(characters=10_000, lines=64, nesting=100, nested_subscripts=8, loops=8)
GENERATED_LIMITS = Limits(1_000_000, 10_000, 180, 10, 48)
_ARGUMENT_COUNTS = dict.fromkeys(("abs", "int", "floor", *REAL_FUNCTIONS), 1) | {"min": 2, "max": 2}
# `exists` is whether the mode keeps a term, and `number` gives an element a number's weak type.
_GENERATED_COUNTS = dict.fromkeys(("exists", "number", "log1p", *FLOAT_TYPES), 1) | {"where": 3}
_KEEP_INTEGERS = "add subtract multiply floor_divide remainder negative abs min max if".split()  # noqa: SIM905
_STATEMENTS = "=, +=, *=, t = max(t, v) or t = min(t, v)"


@lru_cache(1024)
def parse(text: str, is_generated: bool = False) -> tuple[Line, ...]:
    """Parses `text` into lines. Their `loops` hold only those that an explicit `for` names."""
    limits = GENERATED_LIMITS if is_generated else LIMITS
    if len(text) > limits.characters:
        raise ValueError(
            f"expression: the text has {len(text):,} characters, above the limit of "
            f"{limits.characters:,}"
        )
    text = textwrap.dedent(text.replace("\r\n", "\n").replace("\r", "\n")).strip()
    reader = _Parser(text.split("\n"), limits, is_generated)
    try:
        statements = ast.parse(text).body
        if len(statements) > limits.lines:
            raise reader.error(statements[limits.lines], f"the limit is {limits.lines} lines")
        lines = tuple(map(reader.line, statements))
    except SyntaxError as error:
        number, column = error.lineno or 1, (error.offset or 1) - 1
        place = Place(reader.rows[min(number, len(reader.rows)) - 1], number, column, column + 1)
        raise place.error(error.msg) from None
    except (RecursionError, MemoryError):
        raise ValueError(f"expression: the limit of nesting is {limits.nesting}") from None
    if not lines:
        raise ValueError("expression: the text has no statement")
    scalars = {line.target.name for line in lines if not line.target.subscripts}

    def as_element(term: Term) -> Term:
        is_scalar = isinstance(term, Name) and term.name in scalars
        return Element(term.name, (), place=term.place) if is_scalar else term  # type: ignore[union-attr]

    return tuple(line.mapped(as_element) for line in lines)


def parse_term(text: str) -> Term:
    return parse(f"_ = {text}", True)[0].value


class _Parser:
    def __init__(self, rows: list[str], limits: Limits, is_generated: bool) -> None:
        self.rows, self._limits, self._is_generated = rows, limits, is_generated
        self._counts = _ARGUMENT_COUNTS | (_GENERATED_COUNTS if is_generated else {})

    def place(self, node: ast.stmt | ast.expr) -> Place:
        row = self.rows[node.lineno - 1]
        end = node.end_col_offset if node.end_lineno == node.lineno else None
        first, last = (len(row.encode()[:x].decode()) for x in (node.col_offset, end))
        return Place(row, node.lineno, first, last)

    def error(self, node: ast.stmt | ast.expr, message: str) -> Exception:
        return self.place(node).error(message)

    def line(self, node: ast.stmt) -> Line:
        match node:
            case ast.For(names, ast.Call(ast.Name("grid"), lengths), [body], []):
                indices = [self.term(x) for x in getattr(names, "elts", [names])]
                are_names = all(isinstance(x, Name) for x in indices)
                if self._is_generated and are_names and len(indices) == len(lengths):
                    loops = zip(map(str, indices), map(self._length, lengths), strict=True)
                    return replace(self.line(body), loops=dict(loops))
            case ast.If(guard, [ast.Assign() | ast.AugAssign() as body], []) if self._is_generated:
                return replace(self.line(body), guard=self.term(guard))
            case ast.AugAssign(target, ast.Add() | ast.Mult() as sign, value):
                combiner = "add" if isinstance(sign, ast.Add) else "mul"
                return Line(self._target(target), combiner, self.term(value))
            case ast.Assign([target], value):
                return _assignment(self._target(target), self.term(value))
        raise self.error(node, f"a statement must be {_STATEMENTS}")

    def term(self, node: ast.expr, depth: int = 0, subscripts: int = 0) -> Term:
        place, limits = self.place(node), self._limits
        if depth > limits.nesting:
            raise place.error(f"the limit of nesting is {limits.nesting}")

        def part(inner: ast.expr, extra_depth: int = 0) -> Term:
            return self.term(inner, depth + 1 + extra_depth, subscripts)

        def applied(function: str, *arguments: Term) -> Term:
            return Apply(function, arguments, place=place)

        def chained(function: str, terms: list[Term]) -> Term:
            return reduce(lambda rest, first: applied(function, first, rest), reversed(terms))

        match node:
            case ast.Constant(bool() | int() | float() as value):
                if isinstance(value, int) and value >= 2**63:
                    raise place.error("an integer must fit int64")
                return Number(value, place=place)
            case ast.Name(name):
                return Name(name, place=place)
            case ast.Subscript(ast.Name(name), key):
                if subscripts >= limits.nested_subscripts:
                    raise place.error(f"subscripts nest at most {limits.nested_subscripts} deep")
                keys = key.elts if isinstance(key, ast.Tuple) else [key]
                found = (_as_subscript(self.term(x, depth + 1, subscripts + 1)) for x in keys)
                return Element(name, tuple(found), place=place)
            case ast.UnaryOp(ast.UAdd(), operand):
                return part(operand)
            case ast.UnaryOp(ast.USub() | ast.Not() as sign, operand):
                inner = part(operand)
                if isinstance(inner, Number) and isinstance(sign, ast.USub):
                    return Number(-inner.value, place=place)
                return applied(OPERATORS[type(sign)], inner)
            case ast.BinOp(left, operator, right) if type(operator) in OPERATORS:
                return applied(OPERATORS[type(operator)], part(left), part(right))
            case ast.BoolOp(logic, values):
                return chained(OPERATORS[type(logic)], [part(x, len(values)) for x in values])
            case ast.Compare(left, signs, others) if all(type(x) in OPERATORS for x in signs):
                pairs = pairwise(part(x, len(others)) for x in (left, *others))
                names = (OPERATORS[type(x)] for x in signs)
                return chained("and", [applied(x, *y) for x, y in zip(names, pairs, strict=True)])
            case ast.IfExp(condition, then, otherwise):
                return applied("if", part(condition), part(then), part(otherwise))
            case ast.Call(ast.Name("min" | "max" as name), [_, _, *_] as arguments, []):
                return chained(name, [part(x, len(arguments) - 2) for x in arguments])
            case ast.Call(ast.Name(name), arguments, keywords) if name in self._counts:
                if keywords or len(arguments) != self._counts[name]:
                    raise place.error(f"{name} takes {self._counts[name]} plain argument(s)")
                return applied(name, *map(part, arguments))
            case ast.Call():
                raise place.error(f"unknown function; use {', '.join(_ARGUMENT_COUNTS)}")
            case ast.Slice():
                raise place.error("a slice is not allowed; give the axis an index of its own")
        raise place.error("this syntax is not allowed")

    def _target(self, node: ast.expr) -> Element:
        if not isinstance(node, ast.Name | ast.Subscript):
            raise self.error(node, "a target must be a name, or a name with subscripts")
        target = self.term(node)
        assert isinstance(target, Name | Element)
        return Element(target.name, getattr(target, "subscripts", ()), place=target.place)

    def _length(self, node: ast.expr) -> AxisOf:
        match node:
            case ast.Subscript(ast.Attribute(ast.Name(name), "shape"), ast.Constant(int(axis))):
                return AxisOf(name, axis)
        raise self.error(node, "a loop's range must be the length of an axis")


def _assignment(target: Element, value: Term) -> Line:
    own = (target,) if target.subscripts else (target, Name(target.name))
    if isinstance(value, Apply) and value.function in ("max", "min"):
        for first, second in value.arguments, value.arguments[::-1]:
            if first in own:
                return Line(target, value.function, second)
    return Line(target, "update", value)


def _as_subscript(term: Term) -> Term:
    """Makes each `floor` in a subscript return an integer, as Python's `math.floor` does."""
    if not isinstance(term, Apply):
        return term
    if term.function == "floor":
        return Apply("int", (term,), place=term.place)
    if term.function not in _KEEP_INTEGERS:
        return term
    kept = int(term.function == "if")
    return replace(
        term, arguments=(*term.arguments[:kept], *map(_as_subscript, term.arguments[kept:]))
    )
