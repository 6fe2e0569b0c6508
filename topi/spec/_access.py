"""Which element of an operand goes with each element of a selection, as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from ._tensors import Dim, Operand, Shape, is_one, shape_of


@dataclass(frozen=True, eq=False)
class Stride:
    """`start + step * c`, for the selection's coordinate `c` on `axis`. With no axis, `start`."""

    axis: int | None
    start: Dim = 0
    step: int = 1
    whole: bool = False  # the whole axis is selected, in order


@dataclass(frozen=True, eq=False)
class Lookup:
    """An index, resolved under `mode`. `axis_name` is for the error message."""

    index: "Access | Dim"
    mode: str
    axis_name: str


@dataclass(frozen=True, eq=False)
class Unravel:
    """The coordinates on `rank` axes for a row-major position among them."""

    flat: Stride | Lookup
    rank: int


Coordinate: TypeAlias = Stride | Lookup | Unravel


@dataclass(frozen=True, eq=False)
class Access:
    operand: Operand
    coordinates: tuple[Coordinate, ...]

    def lookups(self) -> list[Lookup]:
        inner = (x.flat if isinstance(x, Unravel) else x for x in self.coordinates)
        return [x for x in inner if isinstance(x, Lookup)]


class Selector(NamedTuple):
    """Describes how to rebuild a selection. Saved calls hold it as text: `batched along 0 0`."""

    kind: str
    arguments: tuple[int | str, ...] = ()  # numbers, or the form of a key
    batches: int = 0  # the number of leading axes that the array and the indices share

    @staticmethod
    def parse(text: str) -> "Selector":
        words = text.split(" ")
        kind, *rest = (word for word in words if word != "batched")
        return Selector(
            kind, tuple(rest if kind == "keyed" else map(int, rest)), words.count("batched")
        )

    def batched(self) -> "Selector":
        return self._replace(batches=self.batches + 1)

    def __str__(self) -> str:
        return " ".join(map(str, [*["batched"] * self.batches, self.kind, *self.arguments]))


@dataclass(frozen=True, eq=False)
class Selection:
    """The elements of an array that a read gives, or that a write changes."""

    shape: Shape
    access: Access
    mode: str
    # `recipe` and `indices` make the same selection from another array: see `select_again`.
    recipe: Selector
    indices: tuple[Any, ...]
    masks: tuple[Access, ...] = ()  # an element is selected only where all of these are true

    def row_shapes(self) -> tuple[Shape, Shape]:
        """The array's shape and the selection's, with 1 for each axis that runs along a row."""
        array, selection = list(shape_of(self.access.operand)), list(self.shape)
        axis = 0
        for coordinate in self.access.coordinates:
            if isinstance(coordinate, Stride) and coordinate.whole and coordinate.axis is not None:
                array[axis] = selection[coordinate.axis] = 1
            axis += coordinate.rank if isinstance(coordinate, Unravel) else 1
        return tuple(array), tuple(selection)


def aligned(operand: Operand, axes: Sequence[int]) -> Access:
    """Returns the access that broadcasts `operand` against these axes of the selection."""
    shape = shape_of(operand)
    padded = [None] * (len(shape) - len(axes)) + list(axes)
    pairs = zip(padded[len(padded) - len(shape) :], shape, strict=True)
    return Access(operand, tuple(Stride(None if is_one(dim) else axis) for axis, dim in pairs))


def flattened(operand: Operand, axis: int | None) -> Access:
    """The elements of `operand` in row-major order, along one axis of the selection."""
    return Access(operand, (Unravel(Stride(axis), len(shape_of(operand))),))


def whole(axes: range) -> list[Stride]:
    return [Stride(axis, whole=True) for axis in axes]
