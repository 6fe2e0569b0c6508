"""A region: a generated expression with several results, whose caller has checked its indices.

Every subscript is in range wherever it is evaluated, and a grouping holds every member.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._checks import Checks
from .._operator import Data, OperandList, Operator
from .._plans import Result
from .._tensors import Dim, Shape, Tensor
from ._plan import Nests, types_of
from ._program import bind


class Declared(NamedTuple):
    """An array or a number of a region. A length is an int, or a name that its users share."""

    name: str
    dtype: str
    shape: tuple[int | str, ...] | None  # None for a number, which is the length of its name
    copy_of: str = ""  # if set, this array is those ids, permuted by the grouping's order


@dataclass(frozen=True, eq=False)
class Region(Nests):
    outputs: tuple[Tensor, ...]
    declared: Mapping[Tensor, Declared]

    is_trusted = True

    @property
    def results(self) -> tuple[Result, ...]:
        return tuple(Result(x.shape, x.dtype, x) for x in self.outputs)

    @property
    def ids_in_order(self) -> list[tuple[Tensor, Tensor, Tensor | None]]:
        """Lists `(order, ids, copy)`, where `copy` is `ids[order]`, or None for the grouped ids."""
        orders = [name for name in self.operands if name.endswith(".order")]
        if len(orders) != 1:
            return []
        copies = {x.copy_of: operand for operand, x in self.declared.items() if x.copy_of}
        found = {**copies, orders[0].partition(".")[0]: None}
        return [(self.operands[orders[0]], self.operands[ids], x) for ids, x in found.items()]

    def fixed_lengths(self, operand: Tensor) -> list[int | None]:
        return [n if isinstance(n, int) else None for n in self.declared[operand].shape or ()]


def region(
    check: Checks,
    first: Data,
    others: OperandList,
    text: str,
    arrays: Sequence[Declared],
    result_count: int,
) -> Region:
    """Describes the region whose loops are `text`.

    `arrays` declares the operands, and then the other targets and the ranges of loops. The first
    `result_count` operands receive the results.
    """
    given: list[tuple[Declared, Any]] = list(zip(arrays, (first, *others), strict=False))
    lengths: dict[str, Dim] = {}
    for array, operand in given:
        found: list[tuple[Any, Dim]]
        if array.shape is None:
            found = [(array.name, getattr(operand, "value", operand))]
        else:
            found = list(zip(array.shape, operand.shape, strict=True))
        for wanted, length in found:
            known = lengths.setdefault(wanted, length) if isinstance(wanted, str) else wanted
            check.same(length, known, f"{array.name} has a wrong length")
    shapes: dict[str, Shape] = {
        x.name: tuple(lengths[n] if isinstance(n, str) else n for n in x.shape)
        for x in arrays
        if x.shape is not None
    }
    operands: dict[str, Any] = {x.name: operand for x, operand in given[result_count:]}
    words = (x.name if x.name in operands else f"{x.name}.like" for x in arrays)
    results = tuple(x.name for x in arrays[:result_count])
    program = bind(text, " ".join(words), True, results)
    types = types_of(program, tuple((x.name, x.dtype) for x in arrays))
    outputs = tuple(operand for _, operand in given[:result_count])
    declared = {operand: x for x, operand in given if x.shape is not None}
    return Region(program, "fast", operands, shapes, types, outputs, declared)


REGION = Operator(region, is_public=False)
