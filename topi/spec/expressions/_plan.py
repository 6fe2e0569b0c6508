"""The description of the operator that runs any expression."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar

from .._checks import Checks
from .._operator import Data, OperandList, Operator
from .._plans import Fusion, Plan, Result
from .._tensors import Dim, Shape, Tensor, is_integer
from ._program import SHAPE_SUFFIXES, Listing, bind
from ._terms import FLOAT_TYPES, AxisOf, Element, Line, Name, walk
from ._types import NUMBER_TYPES, Types, infer


@dataclass(frozen=True, eq=False)
class Nests(Plan):
    """The loop nests of an expression, one after another."""

    program: Listing
    mode: str
    operands: Mapping[str, Any]
    shapes: Mapping[str, Shape]  # of the arrays and the targets
    types: Types

    is_trusted: ClassVar[bool] = False  # its subscripts are known to be in range

    @property
    def results(self) -> tuple[Result, ...]:
        name, is_grouped = self.program.result, any(".offsets" in x for x in self.operands)
        updates = self.operands[name] if self.program.can_update and not is_grouped else None
        return (Result(self.shapes[name], self.types.dtypes[name], updates),)

    @property
    def fusion(self) -> Fusion:
        is_map = all(line.is_pointwise for line in self.program.lines)
        return Fusion.BOTH_SIDES if is_map else Fusion.PRODUCERS

    def length(self, length: AxisOf) -> Dim:
        return self.shapes[length.name][length.axis]


@Operator
def expression(
    check: Checks, first: Data, inputs: OperandList, text: str, names: str, mode: str = "raise"
) -> Nests:
    """The loops of `text`. `names` says which of its names each operand is passed for."""
    program, mode = bind(str(text), str(names)), check.mode(mode)
    if len(program.operands) != len(inputs) + 1:
        raise check.error(ValueError, f"{len(inputs) + 1} operands are passed for {names!r}")
    operands = dict(zip(program.operands, (first, *inputs), strict=True))
    shapes = _shapes(check, program, operands)
    dtypes = tuple(
        (word.partition(".")[0], _dtype(check, word, x))
        for word, x in operands.items()
        if "." not in word or word.endswith(".like")
    )
    plan = Nests(program, mode, operands, shapes, types_of(program, dtypes))
    for line in program.lines:
        _check_ranges(check, plan, line)
    for word in operands:
        if word.endswith(".offsets"):
            _check_grouping(check, plan, word.partition(".")[0])
    return plan


@lru_cache(1024)
def types_of(program: Listing, dtypes: tuple[tuple[str, str], ...]) -> Types:
    return infer(program, dict(dtypes))


def _dtype(check: Checks, name: str, operand: Any) -> str:
    if isinstance(operand, Tensor):
        if not (is_integer(operand.dtype) or operand.dtype in ("bool", *FLOAT_TYPES)):
            raise check.error(
                TypeError, f"{name} has type {operand.dtype}, which is not a real one"
            )
        return operand.dtype
    if type(operand) is int and not -(2**63) <= operand < 2**63:
        raise check.error(ValueError, f"{name} is {operand}, which int64 cannot hold")
    return NUMBER_TYPES.get(type(operand)) or check.number_type(name, operand)


def _shapes(check: Checks, program: Listing, operands: Mapping[str, Any]) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {}
    for word, operand in operands.items():
        name, _, suffix = word.partition(".")
        if suffix in SHAPE_SUFFIXES:
            shapes[word if suffix == "count" else name] = check.shape(word, operand)[:-1]
        elif isinstance(operand, Tensor):
            shapes[word] = operand.shape
    for line in program.lines:
        if (name := line.target.name) in program.left_out:
            for read in walk(*line.terms):
                if isinstance(read, Element) and read.name != name:
                    _check_rank(read, shapes)
            shapes.setdefault(name, tuple(_at(line, shapes, x) for x in program.left_out[name]))
        for term in walk(*line.terms):
            if isinstance(term, Element):
                _check_rank(term, shapes)
            elif isinstance(term, Name) and shapes.get(term.name):
                raise term.place.error(f"{term.name} is an array, and needs its subscripts")
        for length in line.loops.values():
            _at(line, shapes, length)
    return shapes


def _at(line: Line, shapes: Mapping[str, Shape], length: AxisOf) -> Dim:
    if length.axis >= len(shapes.get(length.name, ())):
        raise line.target.place.error(f"{length.name} has no axis {length.axis}")
    return shapes[length.name][length.axis]


def _check_rank(element: Element, shapes: Mapping[str, Shape]) -> None:
    name, count = element.name, len(element.subscripts)
    if name not in shapes:
        raise element.place.error(f"{name} has subscripts, so it must be an array, not a number")
    if len(shapes[name]) != count:
        raise element.place.error(f"{name} has shape {shapes[name]}, but {count} subscript(s)")


def _check_ranges(check: Checks, plan: Nests, line: Line) -> None:
    for element in dict.fromkeys(x for x in walk(*line.terms) if isinstance(x, Element)):
        for axis, index in enumerate(element.subscripts):
            if isinstance(index, Name) and line.is_index(index):
                own, first = AxisOf(element.name, axis), line.loops[index.name]
                lengths = plan.length(own), plan.length(first)
                if lengths[0] is not lengths[1]:
                    check.same(*lengths, _disagreement(index, (own, first), lengths))


def _disagreement(index: Name, axes: tuple[AxisOf, ...], lengths: Shape) -> str:
    told = [f" ({x})" if isinstance(x, int) else "" for x in lengths]
    own, first = (f"axis {x.axis} of {x.name}{n}" for x, n in zip(axes, told, strict=True))
    return index.place.quoted(f"{index} runs along {own} and {first}, whose lengths differ")


def _check_grouping(check: Checks, plan: Nests, ids: str) -> None:
    message = f"the grouping of {ids} does not fit"
    for word in ids, f"{ids}.offsets", f"{ids}.order":
        if word == ids or word in plan.operands:
            shape = check.indices(word, plan.operands.get(word))  # type: ignore[arg-type]
            check.same_shapes(shape, shape[:1] if "offsets" in word else plan.shapes[ids], message)
            check.same(len(shape), 1, message)
    for length in plan.program.indexed_by(ids):
        check.same(plan.length(length) + 1, plan.shapes[f"{ids}.offsets"][0], message)
