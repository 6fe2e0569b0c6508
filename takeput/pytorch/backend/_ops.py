"""What the back end knows of a node: its kind, its operands, and its element as an expression."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from operator import getitem
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.fx import Node

from topi.spec.expressions import Term, apply, parse_term

from .._types import type_name
from ._coordinates import Coordinates
from ._shapes import FLOATS, INDEX_TYPES, Shape, Size, dtype_of, is_dense, shape_of, tensor_of

if TYPE_CHECKING:
    from ._translate import NodeReader

aten = torch.ops.aten
RESHAPES = aten.view, aten._unsafe_view, aten.unsqueeze, aten.squeeze, aten.detach, aten.alias
_LOADED_TYPES = *FLOATS, torch.bool, *INDEX_TYPES
Build = Callable[["NodeReader", Coordinates], Term]


class Kind(Enum):
    FREE = auto()  # a view or a constant, which no kernel writes
    ELEMENTWISE = auto()
    REDUCE = auto()  # a reduction within each row (all of a tensor's axes but the first)
    TOTAL = auto()  # a reduction across rows
    GATHER = auto()
    SCATTER = auto()


class Index(NamedTuple):
    ids: Node  # read as a vector
    limit: Size  # the length of the axis that it indexes
    wraps: bool  # a negative id counts from the end


@dataclass(frozen=True)
class Op:
    kind: Kind
    length: Size  # the number of rows that it visits
    build: Build  # returns the term for its element at given coordinates
    rows: tuple[Node, ...] = ()  # operands that are read row for row with the result
    whole: tuple[Node, ...] = ()  # tables, and operands that all rows share
    updates: tuple[Node, ...] = ()  # of a scatter: read row for row with its indices
    indices: tuple[Index, ...] = ()
    index_views: tuple[Node, ...] = ()  # the views between the ids and the node
    can_group: bool = False  # of a scatter: one vector of ids chooses whole slices


class DeclinedError(Exception):
    """Raised with the reason why a node stays with PyTorch."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise DeclinedError(otherwise)


def packet_of(node: object) -> Any:
    """Returns a node's operator without its overload, or None if it calls no operator."""
    return getattr(getattr(node, "target", None), "overloadpacket", None)


def name_of(node: Node) -> str:
    return str(getattr(packet_of(node) or node.target, "__name__", node.op))


def is_view(node: Node) -> bool:
    return (
        node.target is getitem
        or getattr(node.target, "is_view", False)
        or packet_of(node) in RESHAPES
    )


def require_plain(node: Node) -> None:
    tensors = [x for x in (node, *node.all_input_nodes) if tensor_of(x) is not None]
    require(all(map(is_dense, [node, *tensors])), "it is not on dense tensors")
    require(len({tensor_of(x).device for x in tensors}) == 1, "it spans devices")
    for x in tensors:
        require(dtype_of(x) in _LOADED_TYPES, f"it works on {dtype_of(x)}")
        require(0 not in shape_of(x), "it has no elements")
    require(dtype_of(node) in (*FLOATS, torch.bool), f"it gives {dtype_of(node)}")


def is_aligned(operand: Node, shape: Shape) -> bool:
    """Whether an operand has a row for each row of `shape`, instead of being shared by all."""
    return len(shape_of(operand)) == len(shape) and shape_of(operand)[:1] == shape[:1]


def require_broadcast(own: Shape, shape: Shape) -> None:
    pairs = zip(own[::-1], shape[::-1], strict=False)
    fits = len(own) <= len(shape) and all(n in (1, wanted) for n, wanted in pairs)
    require(fits, "its shapes are not known to agree")


def broadcast(at: Coordinates, own: Shape) -> Sequence[Any]:
    """Converts coordinates in a result to those in a broadcast operand of the shape `own`."""
    return [n - 1 if n == 1 else x for x, n in zip(at[len(at) - len(own) :], own, strict=True)]


def cast(term: Term, dtype: torch.dtype) -> Term:
    """Casts a term to `dtype`. A half type's value is rounded, and then held as a float32."""
    if dtype == torch.bool:
        return apply("not_equal", term, parse_term("0"))
    return apply(type_name(dtype), term) if dtype in FLOATS else term
