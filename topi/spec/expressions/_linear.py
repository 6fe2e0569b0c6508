"""A program's derivative as a linear map: which element changes which, and by what factor.

Reverse mode and forward mode are this one map, read in its two directions.
"""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, count

from .._tensors import accumulator, is_float
from ._parse import parse_term
from ._program import Listing
from ._terms import (
    FLOAT_TYPES,
    ONE,
    TRUE,
    Apply,
    AxisOf,
    Element,
    Line,
    Name,
    Number,
    Term,
    always_evaluated,
    apply,
    as_choice,
    both,
    rewritten,
    walk,
)
from ._types import Types

# The derivative of each function of `a` and `b`, by each of them. Those that are missing are 0.
RULES = {
    "add": ("1", "1"),
    "subtract": ("1", "-1"),
    "multiply": ("b", "a"),
    "divide": ("1 / b", "-(a / b) / b"),
    "remainder": ("1", "-(a // b)"),
    "power": (
        "where(b == 0, 0, b * a ** (b - 1))",
        "where(a == 0 and b >= 0, 0, a ** b * log(a))",
    ),
    "negative": ("-1",),
    "abs": ("(a > 0) - (a < 0)",),
    "max": ("(a > b) + 0.5 * (a == b)", "(b > a) + 0.5 * (a == b)"),
    "min": ("(a < b) + 0.5 * (a == b)", "(b < a) + 0.5 * (a == b)"),
    "exp": ("exp(a)",),
    "log": ("1 / a",),
    "sqrt": ("0.5 / sqrt(a)",),
    "tanh": ("1 - tanh(a) ** 2",),
    "sigmoid": ("sigmoid(a) * sigmoid(-a)",),
    "sin": ("cos(a)",),
    "cos": ("-sin(a)",),
    "erf": ("1.1283791670955126 * exp(-a ** 2)",),
} | dict.fromkeys(("number", *FLOAT_TYPES), ("1",))
_FOLDED = {"subtract": operator.sub, "multiply": operator.mul, "equal": operator.eq}


@dataclass
class Definition:
    """An array that is complete before anything reads it."""

    shape: tuple[AxisOf, ...]  # among the arrays of the original program
    dtype: str
    lines: list[Line] = field(default_factory=list)
    # If set, this array holds, for each iteration of a product, the product of the other factors.
    # The names are those of the factors, their flat destinations, and the product's target.
    other_factors: tuple[str, str, str] | None = None


@dataclass(frozen=True)
class Edge:
    """In each iteration of `line`, its target changes by `factor` times the change of `source`."""

    line: Line
    source: Element | Name
    factor: Term = ONE
    condition: Term = TRUE  # elsewhere the factor is 0, even against a change that is not finite


class Linearised:
    """The program in single-assignment form, and the edges between its arrays."""

    def __init__(self, program: Listing, types: Types, mode: str) -> None:
        self.mode, self.types = mode, Types(types.dtypes)
        self.definitions: dict[str, Definition] = {}
        self.edges: list[Edge] = []
        self._indices: list[str] = []  # of the loops that copy an array
        self.ranks = {x.name: len(x.subscripts) for x in program.elements}
        terms = (x for line in program.lines for x in walk(*line.terms))
        self._used = {getattr(x, "name", "") for x in terms}
        self._used |= {x for line in program.lines for x in line.loops}
        self._used |= {x.partition(".")[0] for x in program.operands}
        current = {name: name for name in program.operands}
        open_sum = None  # the array that the last line added to

        def renamed(term: Term) -> Term:
            return replace(term, name=current[term.name]) if isinstance(term, Element) else term

        for line in program.lines:
            name, before = line.target.name, current.get(line.target.name)
            extends = line.combiner == "add" and before is not None and before == open_sum
            if not extends:
                current[name] = self.fresh(name) if before else name
                self.define(current[name], self.shape_of(name), types.dtypes[name])
            self._add(line.mapped(renamed), None if extends else before)
            open_sum = current[name] if line.combiner == "add" else None
        self.result = current[program.result]

    def fresh(self, hint: str) -> str:
        names = chain([hint], (f"{hint}{k}" for k in count(2)))
        self._used.add(name := next(x for x in names if x not in self._used))
        return name

    def shape_of(self, name: str) -> tuple[AxisOf, ...]:
        if name in self.definitions:
            return self.definitions[name].shape
        return tuple(AxisOf(name, axis) for axis in range(self.ranks.get(name, 0)))

    def define(self, name: str, shape: tuple[AxisOf, ...], dtype: str, *lines: Line) -> None:
        self.definitions[name], self.types.dtypes[name] = Definition(shape, dtype, [*lines]), dtype

    def _add(self, line: Line, before: str | None) -> None:
        """Adds `line` and its edges. `before` names the array with the target's previous values."""
        name, loops = line.target.name, self._grid(self.shape_of(line.target.name))
        every = tuple(map(Name, loops))
        if self.mode == "skip" and line.looks_up(line.value):
            turns = replace(line, guard=both(line.guard, apply("exists", line.value)))
        else:
            turns = line
        copy = before and Line(Element(name, every), "update", Element(before, every), TRUE, loops)
        if line.combiner == "update" and line.is_pointwise and turns.guard == TRUE:
            copy = None
        self.definitions[name].lines += [copy, line] if copy else [line]
        if is_float(self.types.dtypes[name]):
            weights = {"add": self._of_sum, "update": self._of_update, "mul": self._of_product}
            for part, factor, condition in weights.get(line.combiner, self._of_extreme)(
                turns, copy or None
            ):
                self.edges += self._edges(part, factor, condition)

    # Each of these four yields the line and the copy, with the weight of their values.

    def _of_sum(self, line: Line, copy: Line | None) -> Iterator[tuple[Line, Term, Term]]:
        return ((x, ONE, TRUE) for x in (line, copy) if x)

    def _of_update(self, line: Line, copy: Line | None) -> Iterator[tuple[Line, Term, Term]]:
        is_last = []
        for index in map(Name, line.loops):
            if index not in line.target.subscripts:
                last = self._beside(f"last_{index}", "int64", replace(line, value=index))
                is_last.append(apply("equal", replace(line.target, name=last), index))
        yield line, ONE, both(*is_last)
        if copy:
            written = self._beside("written", "bool", replace(line, value=TRUE))
            yield copy, ONE, apply("not", replace(copy.target, name=written))

    def _of_extreme(self, line: Line, copy: Line | None) -> Iterator[tuple[Line, Term, Term]]:
        dtype = self.types.dtypes[line.target.name]
        parts = [x for x in (copy, line) if x]
        wins = [apply("equal", self._as(x.value, dtype, exactly=True), x.target) for x in parts]
        counts = (replace(x, combiner="add", value=y) for x, y in zip(parts, wins, strict=True))
        ties = self._beside("ties", accumulator(dtype), *counts)
        for part, is_winner in zip(parts, wins, strict=True):
            share = apply("divide", ONE, apply("max", replace(part.target, name=ties), ONE))
            yield part, share, is_winner

    def _of_product(self, line: Line, copy: Line | None) -> Iterator[tuple[Line, Term, Term]]:
        name, wide = line.target.name, accumulator(self.types.dtypes[line.target.name])
        turn, turns = tuple(map(Name, line.loops)), tuple(line.loops.values())
        factors, places, others, numbered = map(self.fresh, ("factors", "places", "others", "flat"))
        self.define(numbered, self.shape_of(name), "int64")  # no lines: each element's number
        # A place is stored plus one, as a skipped iteration leaves a 0.
        place = apply("add", replace(line.target, name=numbered), ONE)
        exists = apply("exists", place.arguments[0]) if self.mode == "fill" else TRUE
        for array, dtype, value in (factors, wide, line.value), (places, "int64", place):
            each = Line(Element(array, turn), "update", value, both(line.guard, exists), line.loops)
            self.define(array, turns, dtype, each)
        self.define(others, turns, wide)
        self.definitions[others].other_factors = factors, places, name
        first = replace(line.target, name=copy.reads[0].name) if copy else ONE
        yield line, _times(first, Element(others, turn)), TRUE
        if copy:
            yield copy, replace(copy.target, name=self._beside("product", wide, line)), TRUE

    def _beside(self, hint: str, dtype: str, *lines: Line) -> str:
        """Defines an array with the shape of the lines' target."""
        name, shape = self.fresh(hint), self.shape_of(lines[0].target.name)
        self.define(
            name, shape, dtype, *(replace(x, target=replace(x.target, name=name)) for x in lines)
        )
        return name

    def _grid(self, shape: tuple[AxisOf, ...]) -> dict[str, AxisOf]:
        self._indices += [self.fresh("n") for _ in shape[len(self._indices) :]]
        return dict(zip(self._indices, shape, strict=False))

    def _edges(self, line: Line, weight: Term, condition: Term) -> Iterator[Edge]:
        factors: dict[tuple[Element | Name, Term], Term] = {}
        for source, path, factor in self._partials(line.value, TRUE, ONE):
            earlier = factors.get((source, path))
            factors[source, path] = apply("add", earlier, factor) if earlier else factor
        certain = set(always_evaluated(line.value))
        for (source, path), factor in factors.items():
            if source not in certain and line.looks_up(source):  # it may not be there otherwise
                within = replace(line, guard=both(line.guard, path))
                yield Edge(within, source, _times(weight, factor), condition)
                continue
            if path != TRUE and not certain.issuperset(
                x for x in walk(factor) if _may_fail(line, x)
            ):
                factor = apply("if", path, factor, Number(0))
            yield Edge(line, source, _times(weight, factor), both(condition, path))

    def _partials(
        self, term: Term, path: Term, factor: Term
    ) -> Iterator[tuple[Element | Name, Term, Term]]:
        """Yields each float that `term` reads, the condition for reading it, and the partial."""
        if isinstance(term, Number) or self.types.of(term).kind < 2:
            return
        if not isinstance(term, Apply):
            yield term, path, factor
        elif term.function in ("if", "where", "and", "or"):
            condition, then, otherwise = as_choice(term)
            yield from self._partials(then, both(path, condition), factor)
            yield from self._partials(otherwise, both(path, apply("not", condition)), factor)
        elif term.function in RULES:
            dtype = self.types.signature(term)[0].dtype
            converted = (self._as(x, dtype) for x in term.arguments)
            values: dict[Term, Term] = dict(zip(map(Name, "ab"), converted, strict=False))
            for argument, rule in zip(term.arguments, RULES[term.function], strict=True):
                slope = _filled(parse_term(rule), values)
                # Among themselves, numbers and integers would multiply in other types.
                if slope not in (ONE, Number(-1)) and self.types.of(slope) != (dtype, False):
                    slope = apply(accumulator(dtype), slope)
                yield from self._partials(argument, path, _times(factor, slope))

    def _as(self, term: Term, dtype: str, exactly: bool = False) -> Term:
        """Converts `term` to a float type. Half types stay float32, unrounded, unless `exactly`."""
        own = self.types.of(term)
        if exactly:
            return (
                term if own == (dtype, False) == (accumulator(dtype), False) else apply(dtype, term)
            )
        return term if own.is_weak or own.dtype == dtype else apply(accumulator(dtype), term)


def _may_fail(line: Line, term: Term) -> bool:
    if isinstance(term, Element):
        return line.looks_up(term)
    return isinstance(term, Apply) and term.function in ("floor_divide", "remainder")


def _filled(rule: Term, values: dict[Term, Term]) -> Term:
    """Substitutes `values` into a derivative rule, and folds the constants."""

    def fill(term: Term) -> Term:
        if not isinstance(term, Apply):
            return values.get(term, term)
        first, *others = term.arguments
        if term.function == "where" and isinstance(first, Number):
            return others[not first.value]
        if term.function == "power" and others == [ONE]:
            return first
        numbers = [
            x.value for x in term.arguments if isinstance(x, Number) and abs(x.value) < 2**31
        ]
        is_constant = term.function in _FOLDED and len(numbers) == 2
        return Number(_FOLDED[term.function](*numbers)) if is_constant else term

    return rewritten(rule, fill)


def _times(first: Term, second: Term) -> Term:
    return second if first == ONE else first if second == ONE else apply("multiply", first, second)
