"""The checks that operators make on their arguments.

They need only shapes and types, so the same code checks tensors, graph nodes and arrays.
"""

import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from ._tensors import Dim, Operand, Shape, Tensor, is_integer, is_one, reduced_type, shape_of

MODES = ("clip", "wrap", "fast", "raise", "fill", "strict", "skip")
DROPPING_MODES = ("fill", "skip")
# More than any memory holds, and leaves room in 64 bits for sizes in bytes and estimates of work.
MAX_ELEMENTS = 2**48


class Checks:
    """The checks of one call, on lengths that are numbers. Subclasses add symbolic lengths."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.attributes: dict[str, Any] = {}  # in normal form: equal for calls that mean the same
        self.broadcasts = False  # whether the call is valid only because a length is 1

    def error(self, kind: type[Exception], message: str) -> Exception:
        return kind(f"{self.name}: {message}")

    def choice(self, name: str, value: str, allowed: Collection[str]) -> str:
        """Checks and returns `value`, or its canonical spelling if `allowed` is a mapping."""
        if not isinstance(value, str) or value not in allowed:
            raise self.error(ValueError, f"unknown {name} {value!r}; use {', '.join(allowed)}")
        self.attributes[name] = allowed[value] if isinstance(allowed, Mapping) else str(value)
        return str(self.attributes[name])

    def mode(self, value: str) -> str:
        return self.choice("mode", value, MODES)

    def flag(self, name: str, value: object) -> bool:
        if isinstance(value, str):  # a mode, passed where `np.put` takes it, would count as true
            raise self.error(TypeError, f"{name} must be True or False, not {value!r}")
        self.attributes[name] = bool(value)
        return bool(value)

    def integer(self, name: str, value: Any) -> int:
        number = self.as_length(value)
        if not isinstance(number, int):
            raise self.error(TypeError, f"{name} must be an integer, not {value!r}")
        return number

    def axis(self, axis: Any, rank: int) -> int:
        number = self.integer("axis", axis)
        if not -rank <= number < rank:
            raise self.error(IndexError, f"axis {number} is out of range for rank {rank}")
        self.attributes["axis"] = number % rank
        return number % rank

    def length(self, name: str, value: Any) -> Dim:
        length = self.as_length(value)
        if length is None:
            raise self.error(TypeError, f"{name} must be an integer, not {value!r}")
        if isinstance(length, int) and length < 0:
            raise self.error(ValueError, f"{name} cannot be negative, but is {length}")
        if isinstance(length, int) and length > MAX_ELEMENTS:
            raise self.error(ValueError, f"{name} is {length}, above the limit of {MAX_ELEMENTS}")
        return length

    def shape(self, name: str, value: Tensor) -> Shape:
        if not isinstance(value, Tensor):
            raise self.error(TypeError, f"{name} must be a tensor, not {type(value).__name__}")
        return value.shape

    def indices(self, name: str, value: Tensor) -> Shape:
        shape = self.shape(name, value)
        if not is_integer(value.dtype):
            raise self.error(TypeError, f"{name} must have an integer type, not {value.dtype}")
        return shape

    def values(self, name: str, value: Operand, dtype: str) -> Shape:
        """Checks for a tensor of `dtype` or a number that fits `dtype`, and returns its shape."""
        if isinstance(value, Tensor):
            if value.dtype != dtype:
                raise self.error(TypeError, f"{name} has type {value.dtype}, but must be {dtype}")
        elif not isinstance(value, numbers.Real | np.bool_):
            raise self.error(TypeError, f"{name} must be a tensor or a number, not {value!r}")
        elif is_integer(dtype):
            limits = np.iinfo(dtype)
            if not limits.min <= value <= limits.max or value != int(value):
                raise self.error(TypeError, f"{name} is {value}, which {dtype} cannot hold")
        return shape_of(value)

    def scalar(self, name: str, value: Operand, dtype: str) -> None:
        if shape := self.values(name, value, dtype):
            raise self.error(ValueError, f"{name} must be one number, but has shape {shape}")

    def number_type(self, name: str, value: object) -> str:
        """Returns the dtype of a NumPy or symbolic number."""
        if self.as_length(value) is None:
            raise self.error(TypeError, f"{name} must be a tensor or a number, not {value!r}")
        return "int64"

    def result_type(self, dtype: str, reduction: str, keep_dtype: object) -> str:
        """NumPy's type for the reduction. With `keep_dtype`, a sum, product or mean has `dtype`."""
        if not self.flag("keep_dtype", keep_dtype) or reduction in ("count", "var", "std"):
            return reduced_type(dtype, reduction)
        if (reduction, dtype) == ("mean", "bool"):
            raise self.error(TypeError, "there is no mean of type bool")
        return dtype

    def same(
        self, value: Dim, wanted: Dim, message: str, kind: type[Exception] = ValueError
    ) -> None:
        self.require(value, wanted, wanted, message, kind)

    def same_shapes(
        self,
        shape: Sequence[Dim],
        wanted: Sequence[Dim],
        message: str,
        kind: type[Exception] = ValueError,
    ) -> None:
        if len(shape) != len(wanted):
            raise self.error(kind, message)
        for dim, wanted_dim in zip(shape, wanted, strict=True):
            self.same(dim, wanted_dim, message, kind)

    def at_most(self, value: Dim, limit: Dim, message: str) -> None:
        self.require(value, 0, limit, message, ValueError)

    def same_or_one(
        self, value: Dim, wanted: Dim, message: str, kind: type[Exception] = ValueError
    ) -> None:
        """Requires `value` to equal `wanted` or to be a constant 1, which broadcasts."""
        if is_one(value):
            self.broadcasts |= not is_one(wanted)
        else:
            self.same(value, wanted, message, kind)

    def broadcast(
        self, shapes: Sequence[Sequence[Dim]], message: str, kind: type[Exception] = ValueError
    ) -> Shape:
        """NumPy's broadcast of `shapes`."""
        result = []
        for back in range(max(map(len, shapes), default=0), 0, -1):
            dims = [shape[-back] for shape in shapes if len(shape) >= back]
            wanted, *others = sorted(dims, key=lambda dim: (is_one(dim), not isinstance(dim, int)))
            for dim in others:
                self.same_or_one(dim, wanted, message, kind)
            result.append(wanted)
        return tuple(result)

    def as_length(self, value: object) -> Dim | None:
        """Returns `value` as an integer or a symbolic integer, or None if it is neither."""
        is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
        return int(value) if is_whole else None  # type: ignore[call-overload]

    def constant(self, length: Dim) -> Dim:
        """Returns `length`. A subclass may specialise a symbolic length to its current value."""
        return length

    def require(self, value: Dim, low: Dim, high: Dim, message: str, kind: type[Exception]) -> None:
        """Raises `kind` unless `low <= value <= high`."""
        assert isinstance(value, int) and isinstance(low, int) and isinstance(high, int)
        if not low <= value <= high:
            raise self.error(kind, message)

    def span(self, part: slice, length: Dim) -> tuple[Dim, int, Dim]:
        """The start, step and count of a slice on an axis of `length`."""
        assert isinstance(length, int)
        taken = range(*part.indices(length))
        return taken.start, taken.step if len(taken) > 1 else 1, len(taken)
