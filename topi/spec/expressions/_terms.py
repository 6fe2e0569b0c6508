"""The parts of an expression as plain data, and their text."""

import ast
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

# Each function that Python writes as an operator, by the class of its node.
OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "remainder",
    ast.Pow: "power",
    ast.USub: "negative",
    ast.Not: "not",
    ast.And: "and",
    ast.Or: "or",
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "greater",
    ast.GtE: "greater_equal",
    ast.Eq: "equal",
    ast.NotEq: "not_equal",
}
COMPARISONS = {name for node, name in OPERATORS.items() if issubclass(node, ast.cmpop)}
REAL_FUNCTIONS = "exp", "log", "sqrt", "tanh", "sigmoid", "sin", "cos", "erf"
FLOAT_TYPES = "float16", "bfloat16", "float32", "float64"
_NODES = {name: node for node, name in OPERATORS.items()}
_QUOTED_CHARACTERS = 120


class Place(NamedTuple):
    """A span of characters in one line of the text, for error messages."""

    line: str
    number: int
    first: int
    last: int

    def error(self, message: str, kind: type[Exception] = ValueError) -> Exception:
        return kind(f"expression: {self.quoted(message)}")

    def quoted(self, message: str) -> str:
        start = max(self.first - _QUOTED_CHARACTERS // 2, 0)
        shown = self.line[start : start + _QUOTED_CHARACTERS]
        marks = " " * (self.first - start) + "^" * max(self.last - self.first, 1)
        where = f"line {self.number}, column {self.first + 1}"
        return f"{message} ({where})\n    {shown}\n    {marks[: len(shown) + 1]}"


@dataclass(frozen=True)
class _Placed:
    place: Place = field(default=Place("", 1, 0, 0), compare=False, repr=False, kw_only=True)

    def __str__(self) -> str:
        return ast.unparse(_node(self))


@dataclass(frozen=True)
class Number(_Placed):
    value: float
    kind: type = field(init=False)  # so that 1, 1.0 and True differ

    def __post_init__(self) -> None:
        object.__setattr__(self, "kind", type(self.value))


@dataclass(frozen=True)
class Name(_Placed):
    """A loop's index, or a number that is passed."""

    name: str


@dataclass(frozen=True)
class Element(_Placed):
    name: str
    subscripts: tuple["Term", ...]


@dataclass(frozen=True)
class Apply(_Placed):
    """A function call. `if` takes its condition first and evaluates one side; `where` does both."""

    function: str
    arguments: tuple["Term", ...]


Term: TypeAlias = Number | Name | Element | Apply
TRUE, FALSE, ZERO, ONE = Number(True), Number(False), Number(0), Number(1)


class AxisOf(NamedTuple):
    name: str
    axis: int


@dataclass(frozen=True)
class Line:
    """For each iteration of `loops`: `if guard: target = combine(combiner, target, value)`."""

    target: Element
    combiner: str  # update, add, mul, max or min
    value: Term
    guard: Term = TRUE
    loops: Mapping[str, AxisOf] = field(default_factory=dict)  # outermost first

    @property
    def terms(self) -> tuple[Term, Term, Term]:
        return self.target, self.guard, self.value

    @property
    def reads(self) -> list[Element | Name]:
        found = walk(*self.target.subscripts, self.guard, self.value)
        return [x for x in found if isinstance(x, Element | Name) and not self.is_index(x)]

    @property
    def is_scatter(self) -> bool:
        """Whether the target's subscripts are anything other than distinct loop indices."""
        subscripts = self.target.subscripts
        return not all(map(self.is_index, subscripts)) or len(set(subscripts)) < len(subscripts)

    @property
    def is_pointwise(self) -> bool:
        """Whether each element of the target is written by exactly one iteration."""
        return not self.is_scatter and len(self.loops) == len(self.target.subscripts)

    def is_index(self, term: Term) -> bool:
        return isinstance(term, Name) and term.name in self.loops

    def looks_up(self, term: Term) -> bool:
        """Whether `term` has a subscript that may be out of range."""
        elements = (x for x in walk(term) if isinstance(x, Element))
        return any(not self.is_index(x) for element in elements for x in element.subscripts)

    def own_loops(self) -> dict[str, AxisOf]:
        """Each index that stands alone as a subscript, with the last axis at which it does."""
        return {
            x.name: AxisOf(element.name, axis)
            for element in walk(*self.terms)
            if isinstance(element, Element)
            for axis, x in enumerate(element.subscripts)
            if isinstance(x, Name) and x.name in self.loops
        }

    def mapped(self, change: Callable[[Term], Term]) -> "Line":
        target, guard, value = (rewritten(x, change) for x in self.terms)
        assert isinstance(target, Element)
        return replace(self, target=target, guard=guard, value=value)

    def __str__(self) -> str:
        target, value = self.target, self.value
        sign = {"update": "=", "add": "+=", "mul": "*="}.get(self.combiner)
        rows = [f"{target} {sign or '='} {value if sign else apply(self.combiner, target, value)}"]
        if self.guard != TRUE:
            rows.insert(0, f"if {self.guard}:")
        own, is_ordered = self.own_loops(), self.combiner == "update" and self.is_scatter
        if len(own) < len(self.loops) or (is_ordered and len(self.loops) > 1):
            lengths = (self.loops | own).values()  # type: ignore[operator]
            grid = ", ".join(f"{x.name}.shape[{x.axis}]" for x in lengths)
            rows.insert(0, f"for {', '.join(self.loops)} in grid({grid}):")
        return "\n".join("    " * depth + row for depth, row in enumerate(rows))


def apply(function: str, *arguments: Term) -> Apply:
    return Apply(function, arguments)


def both(*conditions: Term) -> Term:
    """All of the conditions, tested in order."""
    first, *rest = dict.fromkeys(x for x in conditions if x != TRUE) or [TRUE]
    return apply("and", first, both(*rest)) if rest else first


def as_choice(term: Apply) -> tuple[Term, ...]:
    """The condition and the two sides of an `if`, a `where`, an `and` or an `or`."""
    first, second = term.arguments[:2]
    forms = {"and": (first, second, first), "or": (first, first, second)}
    return forms.get(term.function, term.arguments)


def children(term: Term) -> tuple[Term, ...]:
    return getattr(term, "subscripts", ()) or getattr(term, "arguments", ())


def walk(*terms: Term) -> Iterator[Term]:
    """Yields each term and all its subterms, in the order of the text."""
    for term in terms:
        yield term
        parts = children(term)
        is_conditional = isinstance(term, Apply) and term.function == "if"
        yield from walk(*((parts[1], parts[0], parts[2]) if is_conditional else parts))


def always_evaluated(*terms: Term) -> Iterator[Term]:
    """Yields the terms and subterms that are evaluated unconditionally."""
    for term in terms:
        yield term
        function, parts = getattr(term, "function", ""), children(term)
        if function != "exists":
            yield from always_evaluated(*(parts[:1] if function in ("if", "and", "or") else parts))


def divides(term: Term) -> bool:
    """Whether `term` has a `//` or `%` whose divisor may be 0."""
    divisions = (
        x for x in walk(term) if getattr(x, "function", "") in ("floor_divide", "remainder")
    )
    return any(getattr(children(x)[1], "value", 0) <= 0 for x in divisions)


def rewritten(term: Term, change: Callable[[Term], Term]) -> Term:
    """Passes every part through `change`, innermost first."""
    parts = tuple(rewritten(x, change) for x in children(term))
    if isinstance(term, Element):
        return change(replace(term, subscripts=parts))
    return change(replace(term, arguments=parts) if isinstance(term, Apply) else term)


def _node(term: _Placed) -> ast.expr:
    if isinstance(term, Number):
        if str(term.value).startswith("-"):
            return ast.UnaryOp(ast.USub(), ast.Constant(-term.value))
        return ast.Constant(term.value)
    if isinstance(term, Name):
        return ast.Name(term.name)
    assert isinstance(term, Element | Apply)
    parts = list(map(_node, children(term)))
    if isinstance(term, Element):
        return ast.Subscript(ast.Name(term.name), parts[0] if len(parts) == 1 else ast.Tuple(parts))
    if term.function == "if":
        return ast.IfExp(*parts)
    sign = _NODES[term.function]() if term.function in _NODES else None
    if isinstance(sign, ast.operator):
        return ast.BinOp(parts[0], sign, parts[1])
    if isinstance(sign, ast.cmpop):
        return ast.Compare(parts[0], [sign], parts[1:])
    if isinstance(sign, ast.boolop):
        return ast.BoolOp(sign, parts)
    if isinstance(sign, ast.unaryop):
        return ast.UnaryOp(sign, parts[0])
    return ast.Call(ast.Name(term.function), parts, [])
