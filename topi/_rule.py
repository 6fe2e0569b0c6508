"""The checks that operators make on their arguments.

They need only shapes and types, so the same code judges tensors, graph nodes and arrays.
"""

import numbers
import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import tvm
from tvm import te, tirx

from ._expr import Dim, Expr, all_of, i64, product, simplify
from ._modes import MODES, Requirement, position

Operand: TypeAlias = Any  # a te.Tensor, or a Spec where only the checks and the shape are wanted


@dataclass(frozen=True, eq=False)
class Spec:
    shape: tuple[Dim, ...]
    dtype: str


def is_operand(value: object) -> bool:
    return isinstance(value, te.Tensor | Spec)


def shape_of(value: Operand) -> tuple[Dim, ...]:
    """The shape, with Python ints where it is static. A number has no axes."""
    return tuple(static(dim) for dim in value.shape) if is_operand(value) else ()


def static(dim: Dim) -> Dim:
    return int(dim) if isinstance(dim, tirx.IntImm) else dim


def is_integer(dtype: object) -> bool:
    return str(dtype).startswith(("int", "uint"))


def is_float(dtype: object) -> bool:
    return str(dtype).startswith(("float", "bfloat"))


def element(value: Operand, coords: Sequence[Expr], dtype: object) -> Expr:
    """`value[coords]`, where a number stands for a tensor that is full of it."""
    if isinstance(value, te.Tensor):
        return value(*coords)
    number = float(value) if is_float(dtype) else bool(value) if dtype == "bool" else int(value)
    return tirx.const(number, str(dtype))


class Rule:
    """The checks of one call. What symbolic shapes leave open is kept for the kernel to test."""

    def __init__(self, name: str, mode: str = "raise") -> None:
        self.name = name
        self.mode = self.choice("mode", mode, MODES)
        self._pending: list[Requirement] = []

    def error(self, kind: type[Exception], message: str) -> Exception:
        return kind(f"{self.name}: {message}")

    def choice(self, name: str, value: str, allowed: Collection[str]) -> str:
        if not isinstance(value, str) or value not in allowed:
            raise self.error(ValueError, f"unknown {name} {value!r}; use {', '.join(allowed)}")
        return value

    def integer(self, name: str, value: Any) -> int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral | tirx.IntImm):
            raise self.error(TypeError, f"{name} must be an integer, not {value!r}")
        return int(value) if isinstance(value, tirx.IntImm) else operator.index(value)

    def axis(self, axis: Any, rank: int) -> int:
        number = self.integer("axis", axis)
        if not -rank <= number < rank:
            raise self.error(IndexError, f"axis {number} is out of range for rank {rank}")
        return number % rank

    def shape(self, name: str, value: Operand) -> tuple[Dim, ...]:
        if not is_operand(value):
            raise self.error(TypeError, f"{name} must be a tensor, not {type(value).__name__}")
        return shape_of(value)

    def indices(self, name: str, value: Operand) -> tuple[Dim, ...]:
        shape = self.shape(name, value)
        if not is_integer(value.dtype):
            raise self.error(TypeError, f"{name} must have an integer type, not {value.dtype}")
        return shape

    def values(self, name: str, value: Operand, dtype: object) -> tuple[Dim, ...]:
        """The shape of a tensor of type `dtype`, or of a number which that type can hold."""
        if is_operand(value):
            if str(value.dtype) != str(dtype):
                raise self.error(TypeError, f"{name} has type {value.dtype}, but must be {dtype}")
        elif not isinstance(value, numbers.Real | np.bool_):
            raise self.error(TypeError, f"{name} must be a tensor or a number, not {value!r}")
        elif is_integer(dtype):
            limits = np.iinfo(str(dtype))
            number: Any = value
            if not limits.min <= number <= limits.max or number != int(number):
                raise self.error(TypeError, f"{name} is {value}, which {dtype} cannot hold")
        return shape_of(value)

    def scalar(self, name: str, value: Operand, dtype: object) -> None:
        if shape := self.values(name, value, dtype):
            raise self.error(ValueError, f"{name} must be one number, but has shape {shape}")

    def same(self, value: Dim, wanted: Dim, message: str) -> None:
        self._require(value, wanted, wanted, f"{message} (%lld, not %lld)")

    def same_shapes(self, shape: Sequence[Dim], wanted: Sequence[Dim], message: str) -> None:
        if len(shape) != len(wanted):
            raise self.error(ValueError, message)
        for dim, wanted_dim in zip(shape, wanted, strict=True):
            self.same(dim, wanted_dim, message)

    def at_most(self, value: Dim, limit: Dim, message: str) -> None:
        self._require(value, 0, limit, f"{message} (%lld is outside %lld to %lld)")

    def broadcast(self, shapes: Sequence[Sequence[Dim]], message: str) -> tuple[Dim, ...]:
        """NumPy's broadcast of `shapes`. Only a static 1 stretches."""
        result = []
        for back in range(max(map(len, shapes)), 0, -1):
            dims = [shape[-back] for shape in shapes if len(shape) >= back]
            wide = sorted((d for d in dims if not is_one(d)), key=lambda d: not isinstance(d, int))
            for dim in wide[1:]:
                self.same(dim, wide[0], message)
            result.append(wide[0] if wide else 1)
        return tuple(result)

    def position(self, index: Expr, length: Dim, axis: int | None) -> Expr:
        label = "axis 0 (flattened)" if axis is None else f"axis {axis}"
        return position(index, length, self.mode, self.name, label)

    def listed(self, index: Expr, shape: Sequence[Dim]) -> Expr:
        """A flat position that one of our own kernels found, and so needs no check."""
        return position(index, product(shape), "fast", self.name, "a mask")

    def holds(self) -> Expr:
        """True once the kernel has tested what the shapes left open."""
        return all_of(requirement.marker() for requirement in self._pending)

    def _require(self, value: Dim, low: Dim, high: Dim, template: str) -> None:
        message = template[: template.rindex(" (")]
        if all(isinstance(number, int) for number in (value, low, high)):
            if not low <= value <= high:
                raise self.error(ValueError, message)
            return
        value, exact, low, high = i64(value), low is high, i64(low), i64(high)
        excess = simplify(value - high)
        if isinstance(excess, tirx.IntImm):
            if int(excess) > 0 or (exact and int(excess)):
                raise self.error(ValueError, message)
            return
        escaped = message.replace("%", "%%") + template[len(message) :]
        self._pending.append(Requirement(value, low, high, f"{self.name}: {escaped}"))


def is_one(dim: Dim) -> bool:
    return isinstance(dim, int) and dim == 1


def stretch(coords: Sequence[Expr], shape: Sequence[Dim]) -> list[Expr]:
    """The element of a tensor of `shape` that broadcasting puts at `coords`."""
    padded = [i64(0)] * (len(shape) - len(coords)) + list(coords)
    aligned = padded[len(padded) - len(shape) :]
    return [i64(0) if is_one(dim) else coord for coord, dim in zip(aligned, shape, strict=True)]


def is_symbolic_integer(value: object) -> bool:
    return bool(tvm.ir.is_prim_expr(value)) and is_integer(value.ty.dtype)  # type: ignore[attr-defined]
