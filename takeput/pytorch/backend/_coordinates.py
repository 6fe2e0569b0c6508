"""Coordinates in a tensor, as SymPy expressions in the indices of a line's loops."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import sympy

from topi.spec.expressions import Name, Number, Term, apply

from ._shapes import Shape, Size

Coordinate = Any  # a SymPy expression
Coordinates = Sequence[Coordinate]
_QUOTIENT, _REMAINDER = (sympy.Function(x, integer=True) for x in ("floor_divide", "remainder"))


class SplitLoopError(Exception):
    """Asks for a loop to be split in two, so that a line needs no division.

    The inner loop gets `inner` iterations.
    """

    def __init__(self, index: sympy.Symbol, inner: int) -> None:
        self.index, self.inner = index, inner


@dataclass(frozen=True)
class LoopRanges:
    lengths: dict[sympy.Symbol, Size]
    splittable: frozenset[sympy.Symbol]

    def reshaped(self, at: Coordinates, shape: Shape, other: Shape) -> list[Coordinate]:
        """Converts the coordinates `at` in a tensor of `shape` to those in its reshape `other`."""
        if [n for n in shape if n != 1] == [n for n in other if n != 1]:
            kept = iter([x for x, n in zip(at, shape, strict=True) if n != 1])
            return [sympy.Integer(0) if n == 1 else next(kept) for n in other]
        rest, found = flat(at, shape), list[Coordinate]()
        for length in reversed(other[1:]):
            rest, coordinate = self._divided(rest, length)
            found.insert(0, coordinate)
        return [rest, *found][: len(other)]

    def is_below(self, coordinate: Coordinate, limit: Size) -> Term | bool:
        """Returns the test `coordinate < limit`, or a bool if it is the same in all iterations."""
        constant, varying = sympy.expand(coordinate - limit).as_independent(
            *self.lengths, as_Add=True
        )
        if constant.is_number and (top := self._largest(varying)) is not None and top.is_number:
            if constant >= 0 or top + constant < 0:
                return bool(constant < 0)
            step, index = varying.as_coeff_Mul()
            return apply("less", as_term(index), Number(int(-(constant // step))))
        return apply("less", as_term(coordinate), as_term(limit))

    def _divided(self, whole: Coordinate, divisor: Size) -> tuple[Coordinate, Coordinate]:
        quotient, rest = sympy.Integer(0), sympy.Integer(0)
        for term in sympy.Add.make_args(whole):
            if term.is_number and divisor.is_number:
                quotient, rest = quotient + term // divisor, rest + term % divisor
            elif sympy.fraction(term / divisor)[1] == 1:
                quotient += term / divisor
            else:
                rest += term
        top = self._largest(rest)
        if top is not None and _is_natural(divisor - 1 - top):
            return quotient, rest
        for step, index in (term.as_coeff_Mul() for term in sympy.Add.make_args(rest)):
            if index in self.splittable and (inner := divisor / step).is_Integer:
                length = self.lengths[index]
                if length.is_number and 1 < inner < length and length % inner == 0:
                    raise SplitLoopError(index, int(inner))
        return quotient + _QUOTIENT(rest, divisor), _REMAINDER(rest, divisor)

    def _largest(self, coordinate: Coordinate) -> Size | None:
        """Returns an upper bound of a coordinate.

        Returns None unless it is a sum of non-negative terms whose bounds are known.
        """
        if not _is_natural(coordinate) or coordinate.has(_QUOTIENT):
            return None
        bounded = coordinate.replace(_REMAINDER, lambda _, divisor: divisor - 1)
        return sympy.expand(bounded.xreplace({x: n - 1 for x, n in self.lengths.items()}))


def flat(at: Coordinates, shape: Sequence[Size]) -> Coordinate:
    """Returns the offset of an element in row-major order."""
    place = sympy.Integer(0)
    for coordinate, length in zip(at, shape, strict=True):
        place = sympy.expand(place * length + coordinate)
    rejoined = sympy.expand(place.replace(_REMAINDER, lambda a, n: a - n * _QUOTIENT(a, n)))
    return min(place, rejoined, key=sympy.count_ops)


def as_term(coordinate: Coordinate) -> Term:
    if coordinate.is_number:
        return Number(int(coordinate))
    if coordinate.is_Symbol:
        return Name(coordinate.name)
    if coordinate.is_Pow:
        return _chain("multiply", [coordinate.base] * int(coordinate.exp))
    name = {sympy.Add: "add", sympy.Mul: "multiply"}.get(coordinate.func, coordinate.func.__name__)
    return _chain(name, coordinate.args if coordinate.is_Function else coordinate.args[::-1])


def _chain(function: str, parts: Iterable[Coordinate]) -> Term:
    return reduce(lambda first, second: apply(function, first, second), map(as_term, parts))


def _is_natural(polynomial: Any) -> bool:
    return all(x.as_coeff_Mul()[0] >= 0 for x in sympy.Add.make_args(sympy.expand(polynomial)))
