"""What an operator knows of its operands: shapes and types."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias


class Symbol(Protocol):
    """A length that is known only at run time: a TIR expression, or a `torch.SymInt`."""

    def __add__(self, other: "Dim", /) -> "Symbol": ...
    def __radd__(self, other: int, /) -> "Symbol": ...
    def __sub__(self, other: "Dim", /) -> "Symbol": ...
    def __mul__(self, other: "Dim", /) -> "Symbol": ...
    def __rmul__(self, other: int, /) -> "Symbol": ...
    def __floordiv__(self, other: "Dim", /) -> "Symbol": ...


Dim: TypeAlias = int | Symbol
Shape: TypeAlias = tuple[Dim, ...]


@dataclass(frozen=True, eq=False)
class Tensor:
    shape: Shape
    dtype: str
    value: Any = None  # what it describes: a te.Tensor, a Relax expression or an array


Operand: TypeAlias = Tensor | float  # a number stands for a tensor that is full of it


def shape_of(operand: Operand) -> Shape:
    return operand.shape if isinstance(operand, Tensor) else ()


def product(dims: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for dim in dims:
        total = total * dim
    return total


def is_one(dim: Dim) -> bool:
    return isinstance(dim, int) and dim == 1


def is_integer(dtype: object) -> bool:
    return str(dtype).startswith(("int", "uint"))


def is_float(dtype: object) -> bool:
    return str(dtype).startswith(("float", "bfloat"))


def reduced_type(dtype: str, reduction: str) -> str:
    """NumPy's type for a reduction of `dtype`."""
    if reduction == "count":
        return "int64"
    if reduction in ("max", "min") or not (is_integer(dtype) or dtype == "bool"):
        return dtype
    if reduction in ("mean", "var", "std"):
        return "float64"
    return "uint64" if dtype.startswith("u") else "int64"


def accumulator(dtype: str, reduction: str = "add") -> str:
    """The type in which a sum, product or mean of `dtype` runs."""
    if reduction == "mean" and is_integer(dtype) and dtype != "uint64":
        return "int64"
    return "float32" if dtype in ("float16", "bfloat16") else dtype


def accumulates(dtype: str, reduction: str) -> bool:
    """Whether a destination needs a running total or a count that it cannot hold itself."""
    return reduction == "mean" or (accumulator(dtype) != dtype and reduction in ("add", "mul"))
