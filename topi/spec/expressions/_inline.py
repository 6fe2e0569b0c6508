"""Inlines pointwise lines into their readers, so that their arrays are never stored."""

from collections.abc import Iterator

from .._checks import DROPPING_MODES
from .._tensors import is_float
from ._plan import Nests
from ._terms import (
    FALSE,
    TRUE,
    ZERO,
    Element,
    Line,
    Name,
    Term,
    always_evaluated,
    apply,
    divides,
    rewritten,
    walk,
)

# Inlining doubles the terms at each line of a chain in which each reads the previous one twice.
_MAX_TERMS_PER_LINE = 300


def inlined_lines(plan: Nests) -> list[Line]:
    lines = list(plan.program.lines)
    for at in reversed(range(len(lines) - 1)):
        if _can_move(plan, lines, at):
            later = [_inlined(plan, lines[at], x) for x in lines[at + 1 :]]
            if all(sum(1 for _ in walk(*x.terms)) <= _MAX_TERMS_PER_LINE for x in later):
                lines[at:] = later
    return lines


def _can_move(plan: Nests, lines: list[Line], at: int) -> bool:
    line, later, name = lines[at], lines[at + 1 :], lines[at].target.name
    is_temporary = name not in plan.operands and name not in plan.program.results
    is_only_write = is_temporary and sum(x.target.name == name for x in lines) == 1
    if not (is_only_write and line.is_pointwise and line.combiner in ("update", "add")):
        return False
    sources, dtype = {x.name for x in line.reads}, plan.types.dtypes[name]
    keeps_type = is_float(dtype) or plan.types.of(line.value) == (dtype, False)
    if line.guard != TRUE or not keeps_type or any(x.target.name in sources for x in later):
        return False
    if plan.mode in DROPPING_MODES and divides(line.value):  # a reader may skip a zero divisor
        return False
    reads = [(x, read) for x in later for read in _reads(name, *x.terms)]
    # Each reader must have the line's loops, so that no work is repeated. One reader must evaluate
    # it unconditionally, so that every index is still checked.
    has_same_loops = all(_are_loop_indices(x, read.subscripts) for x, read in reads)
    is_in_subscript = any(_reads(name, *y.subscripts) for x in later for y in _elements(*x.terms))
    is_certain = any(x.guard == TRUE and read in always_evaluated(x.value) for x, read in reads)
    return has_same_loops and is_certain and not is_in_subscript


def _are_loop_indices(line: Line, subscripts: tuple[Term, ...]) -> bool:
    return sorted(map(str, subscripts)) == sorted(line.loops)


def _elements(*terms: Term) -> Iterator[Element]:
    return (x for x in walk(*terms) if isinstance(x, Element))


def _reads(name: str, *terms: Term) -> list[Element]:
    return [x for x in _elements(*terms) if x.name == name]


def _inlined(plan: Nests, line: Line, reader: Line) -> Line:
    value, dtype = line.value, plan.types.dtypes[line.target.name]
    if plan.mode == "skip" and line.looks_up(value):
        value = apply("if", apply("exists", value), value, ZERO if dtype != "bool" else FALSE)
    value = apply(dtype, value) if is_float(dtype) else value

    def expanded(term: Term) -> Term:
        if not isinstance(term, Element) or term.name != line.target.name:
            return term
        indices = dict(zip(line.target.subscripts, term.subscripts, strict=True))
        return rewritten(value, lambda x: indices.get(x, x) if isinstance(x, Name) else x)

    return reader.mapped(expanded)
