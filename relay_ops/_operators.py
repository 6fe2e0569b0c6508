"""The graph operators. Each returns a Relax call; its meaning and its errors are `topi`'s."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import topi
from topi._plan import Plan, rule_of
from topi._rule import Rule

from ._attrs import BagAttrs, TakeAttrs, WriteAttrs
from ._registry import Node, Operator, by_name


def _plan_bags(arguments: Sequence[Any], attrs: BagAttrs) -> Plan:
    table, indices, *rest = arguments
    offsets, weights = (
        rest[0] if attrs.has_offsets else None,
        rest[-1] if attrs.has_weights else None,
    )
    return rule_of(topi.embedding_bag)(table, indices, offsets, attrs.reduce, weights, attrs.mode)


_take = by_name("take", "a indices")
_take_along_axis = by_name("take_along_axis", "a indices")
_gather_elements = by_name("gather_elements", "a indices")
_gather_nd = by_name("gather_nd", "a indices")
_embedding_bag = Operator("embedding_bag", _plan_bags)
_put = by_name("put", "a indices values")
_index_add = by_name("index_add", "a index source alpha")
_index_copy = by_name("index_copy", "a index source")
_index_fill = by_name("index_fill", "a index value")
_index_reduce = by_name("index_reduce", "a index source")
_scatter_elements = by_name("scatter_elements", "a indices updates")
_scatter_nd = by_name("scatter_nd", "a indices updates")


def _read(
    operator: Operator, a: Node, indices: Node, mode: str, fill_value: Any, **integers: Any
) -> Node:
    rule = Rule(operator.name, mode)
    fields = {name: x if x is None else rule.integer(name, x) for name, x in integers.items()}
    number = fill_value.item() if isinstance(fill_value, np.generic) else fill_value
    return operator([a, indices], TakeAttrs(mode=mode, fill_value=number, **fields))


def _write(
    operator: Operator, arguments: Sequence[Any], mode: str, axis: Any = 0, **fields: Any
) -> Node:
    axis = Rule(operator.name, mode).integer("axis", axis)
    return operator(arguments, WriteAttrs(mode=mode, axis=axis, **fields))


def take(
    a: Node,
    indices: Node,
    axis: int | None = None,
    mode: str = "clip",
    *,
    batch_dims: int = 0,
    fill_value: float = 0,
) -> Node:
    """Slices of `a` along `axis`, or elements of the flattened `a`, as `np.take`."""
    return _read(_take, a, indices, mode, fill_value, axis=axis, batch_dims=batch_dims)


def take_along_axis(
    a: Node, indices: Node, axis: int | None, mode: str = "raise", *, fill_value: float = 0
) -> Node:
    """As `np.take_along_axis`: off the axis, a static size of 1 broadcasts."""
    return _read(_take_along_axis, a, indices, mode, fill_value, axis=axis)


def gather_elements(
    a: Node, indices: Node, axis: int = 0, mode: str = "raise", *, fill_value: float = 0
) -> Node:
    """As `torch.gather` and ONNX GatherElements: the result has the shape of `indices`."""
    return _read(_gather_elements, a, indices, mode, fill_value, axis=axis)


def gather_nd(
    a: Node, indices: Node, batch_dims: int = 0, mode: str = "raise", *, fill_value: float = 0
) -> Node:
    """As ONNX GatherND: coordinates lie along the last axis of `indices`."""
    return _read(_gather_nd, a, indices, mode, fill_value, batch_dims=batch_dims)


def embedding_bag(
    table: Node,
    indices: Node,
    offsets: Node | None = None,
    reduce: str = "sum",
    weights: Node | None = None,
    mode: str = "raise",
) -> Node:
    """The sum, mean or max of each bag of rows: a row of `indices`, or a run between `offsets`."""
    given = [operand for operand in (table, indices, offsets, weights) if operand is not None]
    return _embedding_bag(given, BagAttrs(reduce, mode, offsets is not None, weights is not None))


def put(
    a: Node, indices: Node, values: Node, accumulate: bool = False, mode: str = "raise"
) -> Node:
    """Write into the flattened `a`: as many `values` as `indices`, in any shape, or one."""
    return _write(_put, [a, indices, values], mode, accumulate=bool(accumulate))


def index_add(
    a: Node, axis: int, index: Node, source: Node, alpha: Node = 1, mode: str = "raise"
) -> Node:
    """Add `alpha * source` to the slices `index` of `a` along `axis`."""
    return _write(_index_add, [a, index, source, alpha], mode, axis)


def index_copy(a: Node, axis: int, index: Node, source: Node, mode: str = "raise") -> Node:
    """Replace the slices `index` of `a` along `axis` with those of `source`."""
    return _write(_index_copy, [a, index, source], mode, axis)


def index_fill(a: Node, axis: int, index: Node, value: Node, mode: str = "raise") -> Node:
    """Fill the slices `index` of `a` along `axis` with `value`."""
    return _write(_index_fill, [a, index, value], mode, axis)


def index_reduce(
    a: Node,
    axis: int,
    index: Node,
    source: Node,
    reduce: str,
    include_self: bool = True,
    mode: str = "raise",
) -> Node:
    """Reduce `source` into the slices `index` of `a` along `axis`: prod, mean, amax or amin."""
    fields = {"reduce": reduce, "include_self": bool(include_self)}
    return _write(_index_reduce, [a, index, source], mode, axis, **fields)


def scatter_elements(
    a: Node,
    indices: Node,
    updates: Node,
    axis: int = 0,
    reduction: str = "update",
    mode: str = "raise",
    *,
    include_self: bool = True,
) -> Node:
    """As ONNX ScatterElements, with the reductions update, add, mul, min, max and mean."""
    fields = {"reduction": reduction, "include_self": bool(include_self)}
    return _write(_scatter_elements, [a, indices, updates], mode, axis, **fields)


def scatter_nd(
    a: Node, indices: Node, updates: Node, reduction: str = "update", mode: str = "raise"
) -> Node:
    """As ONNX ScatterND, with the reductions update, add, mul, min, max and mean."""
    return _write(_scatter_nd, [a, indices, updates], mode, reduction=reduction)
