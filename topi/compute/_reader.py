"""The registry of definitions, and the `Reader` that turns a plan's accesses into loads."""

from collections.abc import Callable, Sequence
from typing import TypeVar, get_type_hints

from tvm import te, tirx

from .. import tir
from ..spec import Access, Call, Lookup, Operand, Plan, Selection, Stride, Tensor, Unravel, shape_of
from ..tir import Coords, Expr, i64
from ._symbolic import SymbolicChecks

Definition = TypeVar("Definition", bound=Callable[..., list[te.Tensor]])
HELPERS: dict[str, Callable[..., list[te.Tensor]]] = {}
_BY_PLAN: dict[type, Callable[..., list[te.Tensor]]] = {}


def defines(definition: Definition) -> Definition:
    """Registers a function `(reader, plan)` for the class that its `plan` is annotated with."""
    _BY_PLAN[get_type_hints(definition)["plan"]] = definition
    return definition


def helper(definition: Definition) -> Definition:
    """Registers a function `(reader, *arguments)` for the `Helper` that has its name."""
    HELPERS[definition.__name__] = definition
    return definition


def definition_of(plan: Plan) -> Callable[..., list[te.Tensor]]:
    return next(_BY_PLAN[kind] for kind in type(plan).__mro__ if kind in _BY_PLAN)


class Reader:
    """Reads the operands of one call at `coords`, the coordinates of a selected element."""

    def __init__(self, call: Call) -> None:
        assert isinstance(call.check, SymbolicChecks)
        self.name, self.holds = call.operator.name, call.check.holds()

    def element(self, access: Access, coords: Coords, dtype: str) -> Expr:
        return element(access.operand, self.locate(access, coords), dtype)

    def locate(self, access: Access, coords: Coords) -> list[Expr]:
        return [x for group, _ in self._groups(access, coords) for x in group]

    def reaches(self, selection: Selection, coords: Coords, *others: Access) -> Expr:
        """Whether the element at `coords` exists: no mask or index mode leaves it out."""
        conditions = [self.element(mask, coords, "bool") for mask in selection.masks]
        return tirx.all(tir.all_of(conditions), self.exists(coords, selection.access, *others))

    def exists(self, coords: Coords, *accesses: Access) -> Expr:
        groups = [group for access in accesses for group in self._groups(access, coords)]
        looked_up = [(group, flat) for group, flat in groups if flat is not None]
        # A 0-d array has no coordinate to hold a position, so its check becomes a condition.
        scalars = [flat.equal(0) for group, flat in looked_up if not group]
        return tir.all_of(
            [*scalars, tir.none_dropped([flat for group, flat in looked_up if group])]
        )

    def _groups(self, access: Access, coords: Coords) -> list[tuple[Sequence[Expr], Expr | None]]:
        """The operand's coordinates, each group with the position that was looked up for it."""
        groups: list[tuple[Sequence[Expr], Expr | None]] = []
        shape, axis = shape_of(access.operand), 0
        for coordinate in access.coordinates:
            flat, rank = (
                (coordinate.flat, coordinate.rank)
                if isinstance(coordinate, Unravel)
                else (coordinate, 1)
            )
            covered, axis = shape[axis : axis + rank], axis + rank
            value = self._value(flat, coords, tir.product(covered))
            groups.append(
                (tir.unravel_index(value, covered), value if isinstance(flat, Lookup) else None)
            )
        return groups

    def _value(self, coordinate: Stride | Lookup, coords: Coords, length: Expr) -> Expr:
        if isinstance(coordinate, Stride):
            moved = 0 if coordinate.axis is None else coords[coordinate.axis] * i64(coordinate.step)
            return i64(coordinate.start) + moved
        index = coordinate.index
        raw = self.element(index, coords, "int64") if isinstance(index, Access) else i64(index)
        return tir.position(raw, length, coordinate.mode, self.name, coordinate.axis_name)


def element(operand: Operand, coords: Coords, dtype: str) -> Expr:
    """Returns the element of `operand` at `coords`. A number becomes a constant of `dtype`.

    A 0-d tensor may be a scalar argument of the kernel.
    """
    if not isinstance(operand, Tensor):
        return tir.constant(operand, dtype)
    return operand.value(*coords) if isinstance(operand.value, te.Tensor) else operand.value
