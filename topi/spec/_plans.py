"""What an operator's description returns: its results, and which primitive computes them."""

import enum
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from ._access import Access, Selection
from ._tensors import Operand, Shape, Tensor


@dataclass(frozen=True)
class Result:
    shape: Shape
    dtype: str
    updates: Tensor | None = None  # the operand that this is a changed copy of; it may be reused


class Fusion(enum.Enum):
    """Which neighbours in a graph may be fused into a plan's kernel."""

    NONE = enum.auto()
    PRODUCERS = enum.auto()
    BOTH_SIDES = enum.auto()


class Plan(ABC):
    """The base of all plans. Definitions and derivatives register themselves by plan class."""

    gives_list: ClassVar[bool] = False  # if true, the results form a list and have no derivative

    @property
    def fusion(self) -> Fusion:
        return Fusion.PRODUCERS

    @property
    @abstractmethod
    def results(self) -> tuple[Result, ...]: ...

    @property
    def is_linear(self) -> bool:
        """Whether it is jointly linear in data and values, so derivatives need only shapes."""
        return False

    @property
    def only_moves(self) -> bool:
        """Whether there is no arithmetic on the elements, so any type of that size would do."""
        return False


@dataclass(frozen=True, eq=False)
class Read(Plan):
    """A gather."""

    source: Tensor
    selection: Selection
    fill_value: Operand = 0
    refusal: str = ""  # where given, an index that is not negative is a ValueError with this text

    fusion = Fusion.BOTH_SIDES

    @property
    def results(self) -> tuple[Result, ...]:
        return (Result(self.selection.shape, self.source.dtype),)

    @property
    def is_linear(self) -> bool:
        return not self.refusal

    @property
    def only_moves(self) -> bool:
        return True


@dataclass(frozen=True, eq=False)
class Write(Plan):
    """A scatter: `data`, with `values * scale` combined into each selected element in turn."""

    data: Tensor
    selection: Selection
    values: Access
    reduction: str
    include_self: bool = True
    scale: Access | None = None
    initial: float | None = None  # if set, the result starts as this value and `data` is unread
    is_total: bool = False  # updates may combine in any order that depends only on the input

    @property
    def results(self) -> tuple[Result, ...]:
        updated = self.data if self.initial is None else None
        return (Result(self.data.shape, self.data.dtype, updated),)

    @property
    def only_moves(self) -> bool:
        return self.reduction == "update"

    @property
    def is_linear(self) -> bool:
        is_scaled = self.scale is not None and isinstance(self.scale.operand, Tensor)
        return self.reduction in ("update", "add", "mean") and not is_scaled


@dataclass(frozen=True, eq=False)
class Bags(Plan):
    """A gather-reduce over the rows of 2-D `indices`, or over the runs between `offsets`."""

    table: Tensor
    indices: Tensor
    offsets: Tensor | None
    reduce: str
    weights: Tensor | None
    mode: str
    dtype: str  # of the result
    padding_idx: int | None = None  # a row that no bag counts. A negative one counts from the end
    include_last_offset: bool = False  # the last offset ends a bag rather than starting one

    @property
    def shape(self) -> Shape:
        count = (self.offsets or self.indices).shape[0]
        return count - 1 if self.include_last_offset else count, self.table.shape[1]

    @property
    def is_linear(self) -> bool:
        return self.reduce != "max" and self.weights is None

    @property
    def leaves_out(self) -> bool:
        """Whether some members of a bag may not count."""
        return self.mode == "skip" or self.padding_idx is not None

    @property
    def results(self) -> tuple[Result, ...]:
        return (Result(self.shape, self.dtype),)


@dataclass(frozen=True, eq=False)
class Dot(Plan):
    """A gather-reduce of products: `(left * right).sum(-1)` over a selection of this shape."""

    left: Access
    right: Access
    shape: Shape
    dtype: str

    @property
    def results(self) -> tuple[Result, ...]:
        return (Result(self.shape[:-1], self.dtype),)


@dataclass(frozen=True, eq=False)
class Helper(Plan):
    """Indices that other plans need. `topi.compute` has a definition for each `name`."""

    name: str
    arguments: tuple[Any, ...]
    shapes: tuple[Shape, ...]

    fusion, gives_list = Fusion.NONE, True

    @property
    def results(self) -> tuple[Result, ...]:
        return tuple(Result(shape, "int64") for shape in self.shapes)
