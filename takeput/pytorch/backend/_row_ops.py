"""Reads an ATen node as a function of rows, where it is one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from math import prod
from operator import getitem
from typing import Any, NamedTuple, Protocol

import torch
from torch.fx import Node

from ._elementwise import ARITHMETIC, COMPARISONS, COPIES, LOGIC, MASKS, POWERS, UNROUNDED_SCALARS
from ._shapes import (
    FLOATS,
    Size,
    dtype_of,
    example,
    is_contiguous,
    is_on_cpu,
    shape_of,
    tensor_of,
)
from ._terms import Row, Terms, computed_in

aten = torch.ops.aten
RESHAPES = aten.view, aten._unsafe_view, aten.unsqueeze, aten.squeeze, aten.detach, aten.alias
_COMBINERS = {aten.sum: "add", aten.mean: "add", aten.amax: "max", aten.amin: "min"}
_LOADED_TYPES = *FLOATS, torch.bool, torch.int32, torch.int64


class Kind(Enum):
    FREE = auto()  # a view or a constant, which no kernel writes
    ELEMENTWISE = auto()
    REDUCE = auto()  # within each row
    TOTAL = auto()  # of all rows
    GATHER = auto()
    SCATTER = auto()


class Index(NamedTuple):
    vector: Node
    limit: Size  # the number of rows that it chooses among
    wraps: bool  # a negative one counts from the end


class Reader(Protocol):
    """What the operands of a node are, inside a kernel."""

    @property
    def terms(self) -> Terms: ...
    def row(self, node: Node) -> Row: ...
    def shared(self, node: Node) -> Row: ...
    def gathered(self, table: Node, index: Index) -> Row: ...
    def updates(self) -> "Reader": ...


@dataclass(frozen=True)
class RowOp:
    kind: Kind
    length: Size  # the number of rows that it visits
    build: Callable[[Reader], Row]
    rows: tuple[Node, ...] = ()  # operands that are read row for row with the result
    whole: tuple[Node, ...] = ()  # tables, and operands that all rows share
    updates: tuple[Node, ...] = ()  # of a scatter: read row for row with its index
    index: Index | None = None
    index_views: tuple[Node, ...] = ()  # between the index's vector and the node


class DeclinedError(Exception):
    """Says why a node stays with PyTorch."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise DeclinedError(otherwise)


def packet_of(node: object) -> Any:
    """A node's operator, without its overload."""
    return getattr(getattr(node, "target", None), "overloadpacket", None)


def is_view(node: Node) -> bool:
    return (
        node.target is getitem
        or getattr(node.target, "is_view", False)
        or packet_of(node) in RESHAPES
    )


def require_plain(node: Node) -> None:
    tensors = [x for x in (node, *node.all_input_nodes) if tensor_of(x) is not None]
    require(all(map(is_on_cpu, [node, *tensors])), "it is not on dense CPU tensors")
    for x in tensors:
        require(dtype_of(x) in _LOADED_TYPES, f"it works on {dtype_of(x)}")
        require(0 not in shape_of(x), "it has no elements")
        require(None not in map(example, tensor_of(x).shape[1:]), "its rows' size depends on data")
    require(dtype_of(node) in (*FLOATS, torch.bool), f"it gives {dtype_of(node)}")


def has_rows(node: Node) -> bool:
    return bool(shape_of(node)) and shape_of(node)[0] != 1


def is_aligned(operand: Node, shape: tuple[Size, ...]) -> bool:
    """Whether it has a row for each of those of `shape`. Otherwise they all share it."""
    own = shape_of(operand)
    if len(own) < len(shape) or own[0] == 1:
        return False
    require(own[0] == shape[0], "its operands' lengths are not known to be equal")
    return True


def broadcast(reader: Reader, operand: Node, shape: tuple[Size, ...]) -> Row:
    if is_aligned(operand, shape):
        return reader.row(operand).broadcast_to(shape[1:])
    row = reader.shared(operand)
    return row.reshape(row.shape[len(row.shape) == len(shape) :]).broadcast_to(shape[1:])


def require_broadcast(operand: Node, shape: tuple[Size, ...]) -> None:
    pairs = zip(shape_of(operand)[::-1], shape[::-1], strict=False)
    require(all(own in (1, wanted) for own, wanted in pairs), "its shapes are not known to agree")


def dense_op(node: Node) -> RowOp:
    """Of a node that has no index."""
    packet = packet_of(node)
    require(packet in _READERS, "it has no fused form")
    require_plain(node)
    require(packet in _COMBINERS or has_rows(node), "it has one row")
    op = _READERS[packet](node)
    require(op.kind is Kind.FREE or is_contiguous(node), "its result is not contiguous")
    return op


def _on_operands(node: Node, kind: Kind, build: Callable[[Reader], Row], *operands: Node) -> RowOp:
    shape = shape_of(node)
    for operand in operands:
        require_broadcast(operand, shape)
    rows = tuple(x for x in operands if is_aligned(x, shape))
    return RowOp(kind, shape[0], build, rows, tuple(x for x in operands if x not in rows))


def _view(node: Node, select: Callable[[Row], Row]) -> RowOp:
    source, length = node.all_input_nodes[0], shape_of(node)[0]
    require(shape_of(source)[:1] == (length,), "it changes the number of rows")
    return RowOp(Kind.FREE, length, lambda reader: select(reader.row(source)), (source,))


def _reshape(node: Node) -> RowOp:
    require(dtype_of(node) == dtype_of(node.all_input_nodes[0]), "it reads bits as another type")
    return _view(node, lambda row: row.reshape(shape_of(node)[1:]))


def _slice(node: Node) -> RowOp:
    shape, own = shape_of(node.args[0]), shape_of(node)
    if own == shape:
        return _reshape(node)
    axis, start, _, step = node.args[1:] + (0, None, None, 1)[len(node.args) - 1 :]
    axis, start = axis % len(shape), start or 0
    require(
        axis and isinstance(start, int) and isinstance(step, int), "it is no fixed slice of a row"
    )
    require(start >= 0 or shape[axis].is_number, "it counts from an end that varies")
    strides = [prod(shape[k + 1 :]) for k in range(len(shape))]
    offset = strides[axis] * (start if start >= 0 else max(start + shape[axis], 0))
    strides[axis : axis + 1] = [strides[axis] * step] if len(own) == len(shape) else []
    return _view(node, lambda row: row.strided(own[1:], strides[1:], offset))


def _expand(node: Node) -> RowOp:
    source = node.all_input_nodes[0]
    build = partial(broadcast, operand=source, shape=shape_of(node))
    return _on_operands(node, Kind.FREE, build, source)


def _constant(node: Node) -> RowOp:
    packet, shape = packet_of(node), shape_of(node)
    number = node.args[1] if packet is aten.full else packet is aten.ones
    require(isinstance(number, int | float), "its value varies")
    return RowOp(Kind.FREE, shape[0], lambda x: x.terms.constant(number, dtype_of(node), shape[1:]))


def _copy(node: Node) -> RowOp:
    source, dtype = node.all_input_nodes[0], dtype_of(node)
    require(not node.kwargs.get("pin_memory"), "it pins its result")
    return _on_operands(node, Kind.ELEMENTWISE, lambda x: x.row(source).to(dtype), source)


def _elementwise(node: Node) -> RowOp:
    packet, shape, common = packet_of(node), shape_of(node), dtype_of(node)
    given, named = node.args, {key: x for key, x in node.kwargs.items() if x is not None}
    require(set(named) <= {"alpha"} and not isinstance(named.get("alpha"), Node), "of its options")
    require(tensor_of(given[0]) is not None, "it starts with a number")
    require(all(map(is_on_cpu, node.all_input_nodes)), "it takes a number that varies")
    require(packet is not aten.pow or given[1] in POWERS, "of its exponent")
    if packet in COMPARISONS:
        common = torch.result_type(*(x.meta["val"] if isinstance(x, Node) else x for x in given))
    require((common == torch.bool) if packet in LOGIC else (common in FLOATS), "of its type")

    def operand(reader: Reader, place: int | str, value: Any) -> Any:
        stays_wide = (packet, place) in UNROUNDED_SCALARS
        if isinstance(value, Node):
            dtype = computed_in(common) if stays_wide and prod(shape_of(value)) == 1 else common
            row = broadcast(reader, value, shape)
            return row.to(torch.bool if (packet, place) in MASKS else dtype).widened()
        if value is None or stays_wide or (place == "alpha" and value == 1):
            return value
        return reader.terms.constant(value, common, shape[1:]).widened()

    def build(reader: Reader) -> Row:
        operands = [operand(reader, place, value) for place, value in enumerate(given)]
        options = {name: operand(reader, name, value) for name, value in named.items()}
        return _FORMULAS[packet](*operands, **options).to(dtype_of(node))

    return _on_operands(node, Kind.ELEMENTWISE, build, *node.all_input_nodes)


def _reduce(node: Node) -> RowOp:
    source, packet, dtype = node.all_input_nodes[0], packet_of(node), dtype_of(node)
    shape, combiner = shape_of(source), _COMBINERS[packet]
    require(has_rows(source) and dtype in FLOATS, "it has one row, or no floats")
    given = node.args[1] if len(node.args) > 1 else None
    axes = sorted(axis % len(shape) for axis in given or range(len(shape)))
    is_total, inner = axes[0] == 0, [axis - 1 for axis in axes if axis]
    within = range(inner[0], inner[-1] + 1) if inner else range(0)
    require(list(within) == inner and (not is_total or packet is aten.sum), "of its axes")

    def build(reader: Reader) -> Row:
        row = reader.row(source).to(dtype).widened().reduce(combiner, within)
        if packet is aten.mean:
            count = prod(shape[axis] for axis in axes)
            row /= reader.terms.add("number", computed_in(dtype), row.shape, (), count)
        return row if is_total else replace(row.to(dtype), shape=shape_of(node)[1:])

    return RowOp(Kind.TOTAL if is_total else Kind.REDUCE, shape[0], build, (source,))


_FORMULAS = ARITHMETIC | COMPARISONS | LOGIC
_READERS: dict[Any, Callable[[Node], RowOp]] = {
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys([aten.slice, aten.select], _slice),
    aten.expand: _expand,
    **dict.fromkeys([aten.zeros, aten.ones, aten.full], _constant),
    **dict.fromkeys(COPIES, _copy),
    **dict.fromkeys(_FORMULAS, _elementwise),
    **dict.fromkeys(_COMBINERS, _reduce),
}
