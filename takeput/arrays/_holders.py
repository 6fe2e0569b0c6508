"""One interface to NumPy arrays and PyTorch tensors, with what a kernel launch needs of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import lru_cache
from math import prod
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from topi.spec import Checks, Operator

from ..runtime import RECYCLED_BYTES, recycled
from ._pytorch import is_tensor, on_tensors


class Array(Protocol):
    """What NumPy arrays and PyTorch tensors have in common."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def ndim(self) -> int: ...
    @property
    def itemsize(self) -> int: ...
    @property
    def dtype(self) -> object: ...
    def __getitem__(self, key: Any, /) -> Any: ...
    def __setitem__(self, key: Any, value: Any, /) -> None: ...


A = TypeVar("A", bound=Array)
Operand: TypeAlias = ArrayLike | Array  # also a number, a list or a Series


class Holder(ABC, Generic[A]):
    type: Any  # the class of its arrays
    name: str
    checks = Checks
    symbols: tuple[Any, ...] = ()  # the classes of numbers that are known only at run time

    @abstractmethod
    def adopt(self, array: Array, beside: A) -> A:
        """Converts an array or a tensor to this holder's class, without a copy if possible."""

    @abstractmethod
    def device(self, array: A) -> str: ...

    @abstractmethod
    def dtype_name(self, array: A) -> str: ...

    @abstractmethod
    def byte_strides(self, array: A) -> tuple[int, ...]: ...

    @abstractmethod
    def address(self, array: A) -> int: ...

    @abstractmethod
    def is_contiguous(self, array: A) -> bool: ...

    @abstractmethod
    def is_writable(self, array: A) -> bool: ...

    @abstractmethod
    def is_plain(self, array: A) -> bool:
        """Whether a kernel can read the elements as numbers without a conversion or a copy."""

    @abstractmethod
    def plain_copy(self, array: A) -> A: ...

    @abstractmethod
    def cast(self, array: A, like: A) -> A: ...

    @abstractmethod
    def broadcast(self, array: A, shape: Sequence[int]) -> A: ...

    @abstractmethod
    def transpose(self, array: A, axes: Sequence[int]) -> A: ...

    @abstractmethod
    def allocators(self, dtype: str, like: A) -> tuple[object, Callable[[Sequence[int]], A]]:
        """Returns the short path's allocator for small results, and a function for any size."""

    def mark_written(self, array: A) -> None:
        pass

    def autocast(
        self, operator: Operator, operands: tuple[Any, ...], out: object
    ) -> tuple[Any, ...]:
        return operands

    def is_traced(self, operands: Sequence[object]) -> bool:
        """Whether the arrays' library traces or transforms the call, so they may have no data."""
        return False

    def must_record(self, operands: Sequence[object]) -> bool:
        """Whether the arrays' own library has to see the call, to differentiate or trace it."""
        return False

    def record(
        self,
        operator: Operator,
        operands: Sequence[Any],
        attributes: tuple[Any, ...],
        out: A | None,
        deterministic: bool,
    ) -> Any:
        raise NotImplementedError


class NumpyHolder(Holder[np.ndarray]):
    type = np.ndarray
    name = "NumPy array"

    def adopt(self, array: Array, beside: np.ndarray) -> np.ndarray:
        return array if isinstance(array, np.ndarray) else torch_holder().as_numpy(array)

    def device(self, array: np.ndarray) -> str:
        return "cpu"

    def dtype_name(self, array: np.ndarray) -> str:
        return _name_of(array.dtype)

    def byte_strides(self, array: np.ndarray) -> tuple[int, ...]:
        return array.strides

    def address(self, array: np.ndarray) -> int:
        return int(array.__array_interface__["data"][0])

    def is_contiguous(self, array: np.ndarray) -> bool:
        return array.flags.c_contiguous

    def is_writable(self, array: np.ndarray) -> bool:
        return array.flags.writeable

    def is_plain(self, array: np.ndarray) -> bool:
        whole = not array.itemsize or not any(step % array.itemsize for step in array.strides)
        return whole and array.dtype.isnative and array.flags.aligned

    def plain_copy(self, array: np.ndarray) -> np.ndarray:
        return _converted(array, array.dtype.newbyteorder("="))

    def dense_copy(self, array: np.ndarray) -> np.ndarray:
        """Returns a contiguous copy in native byte order, with broadcast axes expanded."""
        return np.array(array, array.dtype.newbyteorder("="), order="C")

    def cast(self, array: np.ndarray, like: np.ndarray) -> np.ndarray:
        return array if array.dtype == like.dtype else _converted(array, like.dtype)

    def broadcast(self, array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
        return array if array.shape == tuple(shape) else np.broadcast_to(array, shape)

    def transpose(self, array: np.ndarray, axes: Sequence[int]) -> np.ndarray:
        return array.transpose(axes)

    def allocators(
        self, dtype: str, like: np.ndarray
    ) -> tuple[object, Callable[[Sequence[int]], np.ndarray]]:
        kind = like.dtype if dtype == self.dtype_name(like) else np.dtype(dtype)

        def new(shape: Sequence[int]) -> np.ndarray:
            size = prod(shape) * kind.itemsize
            return recycled(size, shape, kind) if size >= RECYCLED_BYTES else np.empty(shape, kind)

        return kind, new


def _converted(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Returns a copy of type `dtype`, in which a broadcast axis stays broadcast."""
    once = array[(*(slice(None if step else 1) for step in array.strides), ...)]
    return NUMPY.broadcast(np.array(once, dtype, order="C"), array.shape)


@lru_cache(256)
def _name_of(dtype: np.dtype) -> str:
    return str(dtype.newbyteorder("="))


NUMPY = NumpyHolder()


def torch_holder() -> Any:
    return on_tensors().TORCH


def holder_of(array: object) -> Holder[Any]:
    return NUMPY if type(array) is np.ndarray or not is_tensor(array) else torch_holder()
