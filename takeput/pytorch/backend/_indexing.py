"""Reads ATen's gathers and scatters, however they are spelt."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, Any

import torch
from sympy import sympify
from torch.fx import Node

from topi.spec.expressions import Number, Term, apply

from ..private import is_mutating
from ._coordinates import Coordinates, as_term, flat
from ._dense import dense_op
from ._ops import (
    RESHAPES,
    DeclinedError,
    Index,
    Kind,
    Op,
    broadcast,
    cast,
    is_aligned,
    name_of,
    packet_of,
    require,
    require_broadcast,
    require_plain,
)
from ._shapes import (
    FLOATS,
    INDEX_TYPES,
    Shape,
    count_of,
    dtype_of,
    example,
    is_contiguous,
    shape_of,
    tensor_of,
)

if TYPE_CHECKING:
    from ._translate import NodeReader

aten = torch.ops.aten
_COMBINERS = {"sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min"}
_INDEXING_WORDS = "index", "gather", "scatter", "embedding", "take", "put", "segment"


def is_indexing(node: Node) -> bool:
    return bool(packet_of(node)) and any(x in name_of(node).split("_") for x in _INDEXING_WORDS)


def read_graph(graph: torch.fx.Graph) -> tuple[dict[Node, Op], dict[Node, str]]:
    """Returns an `Op` for each node that a kernel can compute, and a reason for each other node."""
    ops, declined = {}, {}
    writes = any(packet_of(node) and is_mutating(node.target) for node in graph.nodes)
    for node in graph.nodes:
        try:
            require(not writes, "the graph has an operator that writes in place")
            ops[node] = _indexing_op(node) if packet_of(node) in _READERS else dense_op(node)
        except DeclinedError as reason:
            declined[node] = str(reason)
    return ops, declined


@dataclass(frozen=True)
class IndexAxes:
    """An index, and the axes of a selection along which its ids run."""

    index: Index
    axes: tuple[int, ...]
    views: tuple[Node, ...]


@dataclass(frozen=True)
class AtenSelection:
    """The elements that a gather reads or a scatter writes."""

    shape: Shape
    places: tuple[int | IndexAxes, ...]  # for each array axis: a selection axis, or an index

    @property
    def lookups(self) -> list[IndexAxes]:
        return [x for x in self.places if isinstance(x, IndexAxes)]

    def subscripts(self, reader: "NodeReader", at: Coordinates) -> list[Term]:
        shape = reader.sizes(self.shape)

        def looked_up(lookup: IndexAxes) -> Term:
            own = [[sequence[axis] for axis in lookup.axes] for sequence in (at, shape)]
            return reader.index(lookup.index, flat(*own))

        return [looked_up(x) if isinstance(x, IndexAxes) else as_term(at[x]) for x in self.places]

    def chooses_slices(self, array: Shape) -> bool:
        """Whether one index stands for neighbouring axes, and the other axes are taken whole."""
        first, *others = self.lookups
        axis, own = self.places.index(first), [x for x in self.places if isinstance(x, int)]
        block = tuple(k for k in range(len(self.shape)) if k not in own)
        is_whole = [self.shape[k] for k in own] == [*array[:axis], *array[axis + 1 :]]
        runs = [k for k in block if self.shape[k] != 1] == list(first.axes)
        return not others and is_whole and runs and block[:1] == (axis,)


def _indexing_op(node: Node) -> Op:
    require_plain(node)
    require(dtype_of(node) in FLOATS and shape_of(node), "it gives no rows of floats")
    require(is_contiguous(node), "its result is not contiguous")
    return _READERS[packet_of(node)](node, *node.args, **node.kwargs)


def _lookup(index: Node, limit: Any, first_axis: int, wraps: bool = False) -> IndexAxes:
    """Returns an index and the axes that it runs along, looking through reshapes and expands."""
    require(dtype_of(index) in INDEX_TYPES, "its index is a mask")
    shape, strides = shape_of(index), map(example, tensor_of(index).stride())
    axes = [k for k, step in enumerate(strides) if step != 0 and shape[k] != 1]
    chain, found = [index], 0
    while packet_of(chain[-1]) in (*RESHAPES, aten.expand):
        if dtype_of(source := chain[-1].all_input_nodes[0]) != dtype_of(index):
            break
        chain.append(source)
        found = len(chain) - 1 if count_of(source) == prod(shape[k] for k in axes) else found
    axes = axes if found else [k for k, length in enumerate(shape) if length != 1]
    own = tuple(first_axis + k for k in axes)
    return IndexAxes(Index(chain[found], limit, wraps), own, tuple(chain[:found]))


def _by_key(array: Shape, key: Sequence[Node | None], wraps: bool) -> AtenSelection:
    """Returns the selection of `array[key]`, by NumPy's rules for advanced indexing.

    If the index arrays are not adjacent, their axes come first.
    """
    given = {axis: x for axis, x in enumerate(key) if x is not None}
    rank = max(len(shape_of(x)) for x in given.values())
    padded = [(1,) * (rank - len(shape_of(x))) + shape_of(x) for x in given.values()]
    block = tuple(
        next((n for n in lengths if n != 1), lengths[0]) for lengths in zip(*padded, strict=True)
    )
    start = min(given) if max(given) - min(given) < len(given) else 0
    others = [axis for axis in range(len(array)) if axis not in given]
    places: dict[int, int | IndexAxes] = {x: k + rank * (k >= start) for k, x in enumerate(others)}
    for axis, index in given.items():
        require_broadcast(shape_of(index), block)
        places[axis] = _lookup(index, array[axis], start + rank - len(shape_of(index)), wraps)
    lengths = [array[axis] for axis in others]
    shape = (*lengths[:start], *map(sympify, block), *lengths[start:])
    return AtenSelection(shape, tuple(places[axis] for axis in range(len(array))))


def _along(array: Node, axis: int, index: Node) -> AtenSelection:
    require(shape_of(array), "it indexes a scalar")
    return _by_key(shape_of(array), [None] * (axis % len(shape_of(array))) + [index], False)


def _by_element(array: Node, axis: int, index: Node) -> AtenSelection:
    own, shape = shape_of(array), shape_of(index)
    require(own and len(own) == len(shape), "it indexes a scalar")
    axis %= len(own)
    fits = (
        n == m or (n - m).is_nonpositive
        for k, (n, m) in enumerate(zip(shape, own, strict=True))
        if k != axis
    )
    require(all(fits), "its index is not known to fit")
    places = (_lookup(index, own[k], 0) if k == axis else k for k in range(len(own)))
    return AtenSelection(shape, tuple(places))


def _op(kind: Kind, selection: AtenSelection, build: Any, **others: Any) -> Op:
    lookups = selection.lookups
    require(selection.shape, "it selects one element")
    views = tuple(view for x in lookups for view in x.views)
    indices = tuple(x.index for x in lookups)
    return Op(kind, selection.shape[0], build, indices=indices, index_views=views, **others)


def _gather(node: Node, table: Node, selection: AtenSelection) -> Op:
    require(count_of(node) == prod(selection.shape), "its shape is not known")

    def build(reader: "NodeReader", at: Coordinates) -> Term:
        own = reader.loops.reshaped(at, reader.shape(node), reader.sizes(selection.shape))
        return reader.stored(table, selection.subscripts(reader, own))

    return _op(Kind.GATHER, selection, build, whole=(table,))


def _scatter(
    node: Node,
    base: Node | None,
    values: Node,
    selection: AtenSelection,
    reduce: str = "sum",
    include_self: bool = True,
    alpha: float = 1,
    padding: int = -1,
) -> Op:
    dtype, combiner, shape = dtype_of(node), _COMBINERS[reduce], selection.shape
    require(tensor_of(values) is not None and not isinstance(alpha, Node), "it takes a number")
    require(dtype_of(values) == dtype, "its values have another type")
    # Only index_put, the one that wraps, broadcasts its values.
    require(
        selection.lookups[0].index.wraps or shape_of(values) == shape, "its values do not match"
    )
    require_broadcast(shape_of(values), shape)

    def update(reader: "NodeReader", at: Coordinates) -> Term:
        value = reader.value(values, broadcast(at, reader.shape(values)))
        return value if alpha == 1 else apply("multiply", value, cast(Number(float(alpha)), dtype))

    def build(reader: "NodeReader", at: Coordinates) -> Term:
        total = reader.scattered(node, combiner, selection, update, at)
        needs_base = base and not (include_self and combiner == "add" and _is_zeros(base))
        before = reader.value(base, at, not include_self) if base and needs_base else None
        if before and include_self:
            total = apply({"mul": "multiply"}.get(combiner, combiner), before, total)
        if reduce == "mean" or not include_self:
            count = reader.counted(node, selection, at)
            divisor = apply("add", count, Number(int(include_self)))
            total = apply("divide", total, divisor) if reduce == "mean" else total
            total = apply("where", apply("less", count, Number(1)), before or Number(0.0), total)
        if padding >= 0:
            is_padding = apply("equal", as_term(at[0]), Number(padding))
            total = apply("where", is_padding, Number(0.0), total)
        return cast(total, dtype)

    return _op(
        Kind.SCATTER,
        selection,
        build,
        rows=(base,) if base else (),
        whole=() if is_aligned(values, shape) else (values,),
        updates=(values,) if is_aligned(values, shape) else (),
        can_group=selection.chooses_slices(shape_of(node)),
    )


def _is_zeros(node: Node) -> bool:
    return packet_of(node) is aten.zeros or (packet_of(node) is aten.full and node.args[1] == 0)


def _scatter_by(select: Callable[[Node, int, Node], AtenSelection]) -> Callable[..., Op]:
    def read(
        node: Node, base: Node, axis: int, index: Node, values: Node, *how: Any, **options: Any
    ) -> Op:
        require(set(how) <= set(_COMBINERS), "of its reduction")
        return _scatter(node, base, values, select(base, axis, index), *how, **options)

    return read


def _index_put(
    node: Node, base: Node, key: list[Any], values: Node, accumulate: bool = False
) -> Op:
    require(accumulate, "it replaces rows")
    return _scatter(node, base, values, _by_key(shape_of(base), key, True))


def _embedding_backward(
    node: Node, grad: Node, index: Node, _: object, padding: object, by_frequency: bool
) -> Op:
    require(isinstance(padding, int) and not by_frequency, "it scales by frequency")
    return _scatter(node, None, grad, _along(node, 0, index), padding=padding)  # type: ignore[arg-type]


_READERS: dict[Any, Callable[..., Op]] = {
    aten.index_select: lambda node, x, *where: _gather(node, x, _along(x, *where)),
    aten.gather: lambda node, x, axis, ids, *_, **__: _gather(node, x, _by_element(x, axis, ids)),
    aten.index: lambda node, x, key: _gather(node, x, _by_key(shape_of(x), key, True)),
    aten.embedding: lambda node, x, ids, *_: _gather(node, x, _along(x, 0, ids)),
    **dict.fromkeys([aten.index_add, aten.index_reduce], _scatter_by(_along)),
    **dict.fromkeys([aten.scatter_add, aten.scatter_reduce], _scatter_by(_by_element)),
    aten.index_put: _index_put,
    aten.embedding_dense_backward: _embedding_backward,
}
