"""The tensor operations that derivatives use. PyTorch and Relax each implement them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from ._operator import Operator
from ._tensors import Dim, Shape, is_one

T = TypeVar("T")


class Algebra(ABC, Generic[T]):
    @abstractmethod
    def run(self, operator: Operator, operands: Sequence[Any], attributes: Sequence[Any]) -> Any:
        """Calls one of our operators, and returns its result or a tuple of results."""

    @abstractmethod
    def apply(self, function: str, *operands: T) -> T:
        """Applies the elementwise function that has this name in NumPy, with broadcasting."""

    @abstractmethod
    def full(self, shape: Sequence[Dim], number: float, dtype: str) -> T: ...

    @abstractmethod
    def arange(self, count: Dim) -> T: ...

    @abstractmethod
    def astype(self, tensor: T, dtype: str) -> T: ...

    @abstractmethod
    def reshape(self, tensor: T, shape: Sequence[Dim]) -> T: ...

    @abstractmethod
    def broadcast_to(self, tensor: T, shape: Sequence[Dim]) -> T: ...

    @abstractmethod
    def sum(self, tensor: T, axes: Sequence[int]) -> T: ...

    @abstractmethod
    def fit(self, tensor: T, shape: Sequence[Dim], grow: bool) -> T:
        """Resizes `tensor` to `shape` at the end of each axis: zero-pads if `grow`, else cuts."""

    def call(self, operator: Operator, *args: Any, **kwargs: Any) -> Any:
        return self.run(operator, *operator.split(*args, **kwargs))

    def where(self, condition: T, tensor: T, dtype: str) -> T:
        """`tensor`, with zeros where `condition` is false."""
        return self.apply("where", condition, tensor, self.full((), 0, dtype))

    def sum_to(self, tensor: T, shape: Shape, wanted: Shape) -> T:
        """Undo the broadcast from `wanted` to `shape`."""
        padded = ((1,) * len(shape) + wanted)[len(wanted) :]
        axes = [k for k, dim in enumerate(padded) if is_one(dim) and not is_one(shape[k])]
        return self.reshape(self.sum(tensor, axes) if axes else tensor, wanted)
