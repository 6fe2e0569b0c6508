"""Relax expressions, and how an operator's description sees them."""

import numbers
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
import tvm
from tvm import relax, tirx

from topi.spec import Dim, Shape, Tensor
from topi.tir import collect, static, variable

Builder: TypeAlias = relax.BlockBuilder
_UNKNOWN = "takeput_unknown"


class Node(Protocol):
    """A Relax expression. TVM adds its members at run time, so the type checker sees none."""

    @property
    def ty(self) -> Any: ...
    def same_as(self, other: object, /) -> bool: ...


class CallNode(Node, Protocol):
    @property
    def op(self) -> Any: ...
    @property
    def args(self) -> Sequence[Any]: ...
    @property
    def attrs(self) -> Any: ...


def as_node(name: str, value: object) -> Node:
    if isinstance(value, tvm.ir.Expr):
        return value
    if isinstance(value, numbers.Integral | np.bool_):
        return tirx.const(int(value), "int64" if int(value) < 2**63 else "uint64")
    if isinstance(value, numbers.Real):
        return tirx.const(float(value), "float64")
    if isinstance(value, np.ndarray | list | tuple):
        array = np.asarray(value, np.int64 if isinstance(value, list) and not value else None)
        return relax.const(array, str(array.dtype))
    raise TypeError(f"{name}: expected a Relax expression, an array or a number, not {value!r}")


def has_type(node: Node) -> bool:
    """Whether `node` has a type yet. A call has none until a builder has normalised it."""
    return isinstance(node.ty, relax.TensorType | tvm.ir.PrimType)


def has_shape(node: Node) -> bool:
    return isinstance(node.ty, relax.TensorType) and isinstance(node.ty.shape, relax.ShapeExpr)


def shape_of(node: Node) -> Shape:
    return tuple(static(dim) for dim in node.ty.shape.values)


def described(name: str, node: Node) -> Any:
    """Converts `node` for a description: to a `spec.Tensor`, a number or a symbolic integer."""
    if tvm.ir.is_prim_expr(node):
        return node.value if isinstance(node, tirx.IntImm | tirx.FloatImm) else node
    ty = node.ty
    if not isinstance(ty, relax.TensorType) or ty.ndim < 0 or not ty.dtype:
        raise TypeError(f"{name}: an operand must be a tensor of known rank and type, not {ty}")
    shape = shape_of(node) if has_shape(node) else tuple(unknown_length() for _ in range(ty.ndim))
    return Tensor(shape, str(ty.dtype), node)


def unknown_length() -> Dim:
    """Returns a placeholder for a length that has no symbol in the graph."""
    return variable(_UNKNOWN)


def is_unknown(shape: Sequence[Dim]) -> bool:
    symbols = collect([dim for dim in shape if not isinstance(dim, int)], tirx.Var)
    return any(symbol.name == _UNKNOWN for symbol in symbols)
