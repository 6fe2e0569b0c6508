"""Reads the ATen nodes that have no index: views, elementwise work and reductions."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from math import inf, prod
from typing import TYPE_CHECKING, Any

import sympy
import torch
from torch.fx import Node

from topi.spec.expressions import Name, Number, Term, apply, parse_term, rewritten, walk

from ..private import named_arguments
from ._coordinates import Coordinates, as_term
from ._elementwise import COMPARISONS, FORMULAS, LOGIC, MASKS, UNROUNDED_SCALARS, formula_of
from ._ops import (
    RESHAPES,
    Build,
    Kind,
    Op,
    broadcast,
    cast,
    is_aligned,
    packet_of,
    require,
    require_broadcast,
    require_plain,
)
from ._shapes import (
    FLOATS,
    INDEX_TYPES,
    Size,
    computed_in,
    count_of,
    dtype_of,
    is_contiguous,
    is_dense,
    shape_of,
    tensor_of,
)

if TYPE_CHECKING:
    from ._translate import NodeReader

aten = torch.ops.aten
# For each reduction: its combiner, a formula for each element, and a formula for the total.
_REDUCTIONS: dict[Any, tuple[str, str, str]] = {
    aten.sum: ("add", "x", "x"),
    aten.mean: ("add", "x", "x / count"),
    aten.amax: ("max", "x", "x"),
    aten.amin: ("min", "x", "x"),
}
_NORMS = {1: ("add", "abs(x)", "x"), 2: ("add", "x ** 2", "sqrt(x)"), inf: ("max", "abs(x)", "x")}
_COSTLY = "exp", "log", "sigmoid", "tanh", "erf", "sin", "cos"
_MAX_PARTS = 8  # of a concatenation


def dense_op(node: Node) -> Op:
    packet = packet_of(node)
    require(packet in _READERS, "it has no fused form")
    require_plain(node)
    require(_READERS[packet] is _reduce or _has_rows(node), "it has one row")
    op = _READERS[packet](node)
    require(op.kind is Kind.FREE or is_contiguous(node), "its result is not contiguous")
    return op


def is_costly(node: Node) -> bool:
    """Whether computing a node takes about as long as reading it from memory."""
    return any(f"{x}(" in FORMULAS.get(packet_of(node), "") for x in _COSTLY)


def _substituted(formula: str, **values: Term) -> Term:
    return rewritten(parse_term(formula), lambda x: values[x.name] if isinstance(x, Name) else x)


def _has_rows(node: Node) -> bool:
    return count_of(node) != 1


def _on_operands(node: Node, kind: Kind, build: Build, *operands: Node) -> Op:
    shape = shape_of(node)
    for operand in operands:
        require_broadcast(shape_of(operand), shape)
    rows = tuple(x for x in operands if is_aligned(x, shape))
    return Op(kind, shape[0], build, rows, tuple(x for x in operands if x not in rows))


def _view(node: Node, moved: Callable[["NodeReader", Coordinates], Coordinates]) -> Op:
    source = node.all_input_nodes[0]
    build: Build = lambda reader, at: reader.value(source, moved(reader, at))  # noqa: E731
    return Op(Kind.FREE, shape_of(node)[0], build, (source,))


def _reshape(node: Node) -> Op:
    source = node.all_input_nodes[0]
    require(dtype_of(node) == dtype_of(source), "it reads bits as another type")
    return _view(node, lambda x, at: x.loops.reshaped(at, x.shape(node), x.shape(source)))


def _permute(node: Node) -> Op:
    rank, given = len(shape_of(node)), node.args[1:]
    order = (
        [axis % rank for axis in given[0]] if packet_of(node) is aten.permute else [*range(rank)]
    )
    if packet_of(node) is aten.transpose:
        order[given[0]], order[given[1]] = order[given[1]], order[given[0]]
    require(order[0] == 0, "it moves the first axis")
    return _view(node, lambda _, at: [at[order.index(axis)] for axis in range(rank)])


def _range(shape: Sequence[Size], axis: int, start: Any, step: Any) -> tuple[int, Size, int]:
    """Returns the axis, start and step of a slice, or declines unless it is fixed and in a row."""
    axis, start = axis % len(shape), start or 0
    is_fixed = axis and isinstance(start, int) and isinstance(step, int)
    require(is_fixed, "it is no fixed slice of a row")
    require(start >= 0 or shape[axis].is_number, "it counts from an end that varies")
    return axis, sympy.Integer(start if start >= 0 else max(start + shape[axis], 0)), step


def _slice(node: Node) -> Op:
    shape, given = shape_of(node.args[0]), named_arguments(node)
    if shape_of(node) == shape:
        return _reshape(node)
    if packet_of(node) is aten.select:
        axis, place, _ = _range(shape, given["dim"], given["index"], 1)
        return _view(node, lambda _, at: [*at[:axis], place, *at[axis:]])
    axis, start, step = _range(shape, given["dim"], given["start"], given["step"])
    return _view(node, lambda _, at: [*at[:axis], start + at[axis] * step, *at[axis + 1 :]])


def _expand(node: Node) -> Op:
    source = node.all_input_nodes[0]
    grows = count_of(node) != count_of(source)
    build: Build = lambda x, at: x.value(source, broadcast(at, x.shape(source)), grows)  # noqa: E731
    return _on_operands(node, Kind.FREE, build, source)


def _constant(node: Node) -> Op:
    number = node.args[1] if packet_of(node) is aten.full else int(packet_of(node) is aten.ones)
    require(isinstance(number, int | float), "its value varies")
    return Op(Kind.FREE, shape_of(node)[0], lambda *_: cast(Number(float(number)), dtype_of(node)))


def _copy(node: Node) -> Op:
    source = node.all_input_nodes[0]
    require(not node.kwargs.get("pin_memory"), "it pins its result")
    build: Build = lambda x, at: x.value_as(source, at, dtype_of(node))  # noqa: E731
    return _on_operands(node, Kind.ELEMENTWISE, build, source)


def _concatenation(node: Node) -> Op:
    given, dtype = named_arguments(node), dtype_of(node)
    parts, axis = given["tensors"], given["dim"] % len(shape_of(node))
    require(axis, "it joins rows, not their parts")
    require(len(parts) <= _MAX_PARTS, f"it has more than {_MAX_PARTS} parts")

    def build(reader: "NodeReader", at: Coordinates) -> Term:
        ends = list(accumulate(reader.shape(x)[axis] for x in parts))

        def from_part(k: int) -> Term:
            is_here = k == len(parts) - 1 or reader.loops.is_below(at[axis], ends[k])
            if is_here is False:
                return from_part(k + 1)
            place = at[axis] - ends[k] + reader.shape(parts[k])[axis]
            within = broadcast([*at[:axis], place, *at[axis + 1 :]], reader.shape(parts[k]))
            value = reader.value_as(parts[k], within, dtype)
            return value if is_here is True else apply("if", is_here, value, from_part(k + 1))

        return from_part(0)

    return Op(Kind.ELEMENTWISE, shape_of(node)[0], build, tuple(parts))


def _elementwise(node: Node) -> Op:
    packet, given, common = packet_of(node), named_arguments(node), dtype_of(node)
    require(given.get("rounding_mode") is None, "of its options")
    require(tensor_of(node.args[0]) is not None, "it starts with a number")
    require(all(map(is_dense, node.all_input_nodes)), "it takes a number that varies")
    if packet in COMPARISONS:
        values = [x.meta["val"] if isinstance(x, Node) else x for x in node.args]
        common = torch.result_type(values[0], values[-1])
    kinds = (torch.bool,) if packet in LOGIC else FLOATS + INDEX_TYPES * (packet in COMPARISONS)
    require(common in kinds, "of its type")
    formula = formula_of(packet, given)
    names = [x.name for x in walk(parse_term(formula)) if isinstance(x, Name)]
    is_real = all(isinstance(given.get(x), Node | int | float) for x in names)
    require(is_real, "of its options")

    def operand(reader: "NodeReader", at: Coordinates, name: str) -> Term:
        value, stays_wide = given[name], (packet, name) in UNROUNDED_SCALARS
        if not isinstance(value, Node):
            number = Number(float(value) if common in FLOATS else value)
            if name == "exponent" or common == computed_in(common):
                return number
            return cast(number, computed_in(common) if stays_wide else common)
        dtype = computed_in(common) if stays_wide and count_of(value) == 1 else common
        dtype = torch.bool if (packet, name) in MASKS else dtype
        is_repeated = names.count(name) > 1 or count_of(value) != count_of(node)
        return reader.value_as(value, broadcast(at, reader.shape(value)), dtype, is_repeated)

    def build(reader: "NodeReader", at: Coordinates) -> Term:
        value = _substituted(formula, **{x: operand(reader, at, x) for x in dict.fromkeys(names)})
        return value if dtype_of(node) == torch.bool else cast(value, dtype_of(node))

    return _on_operands(node, Kind.ELEMENTWISE, build, *node.all_input_nodes)


def _reduce(node: Node) -> Op:
    source, given, dtype = node.all_input_nodes[0], named_arguments(node), dtype_of(node)
    how = _REDUCTIONS.get(packet_of(node)) or _NORMS.get(given["ord"])
    require(how, "of its order")
    require(_has_rows(source) and dtype in FLOATS, "it has one row, or no floats")
    assert how
    (combiner, each, finish), rank = how, len(shape_of(source))
    axes = {axis % rank for axis in given.get("dim") or range(rank)}
    kept = [axis for axis in range(rank) if axis not in axes]

    def build(reader: "NodeReader", at: Coordinates) -> Term:
        def term(inner: "NodeReader", everywhere: Coordinates) -> Term:
            return _substituted(each, x=inner.value_as(source, everywhere, dtype))

        shape = reader.shape(source)
        own = [at[axis] for axis in kept] if len(at) == rank else at
        total = reader.reduced(node, combiner, shape, axes, term, own)
        count = as_term(prod(shape[axis] for axis in axes))
        return cast(_substituted(finish, x=total, count=count), dtype)

    return Op(Kind.TOTAL if 0 in axes else Kind.REDUCE, shape_of(source)[0], build, (source,))


_READERS: dict[Any, Callable[[Node], Op]] = {
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys([aten.permute, aten.transpose], _permute),
    **dict.fromkeys([aten.slice, aten.select], _slice),
    aten.expand: _expand,
    **dict.fromkeys([aten.zeros, aten.ones, aten.full], _constant),
    **dict.fromkeys([aten.clone, aten._to_copy], _copy),
    aten.cat: _concatenation,
    **dict.fromkeys(FORMULAS, _elementwise),
    **dict.fromkeys([*_REDUCTIONS, aten.linalg_vector_norm], _reduce),
}
