"""Moves dense work from the edges to the nodes, before autograd derives the backward pass.

`Linear(cat[x[i], x[j], e])` becomes `(x A)[i] + (x B)[j] + e C`, and `f(x[i])` becomes `f(x)[i]`.
"""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.nn import functional

from ._calls_by_name import (
    ARITHMETIC,
    CONCATENATIONS,
    Gather,
    argument,
    axes_used,
    counts_from_the_end,
    gather_of,
    is_pure,
    name_of_call,
    value_of,
    weight_of,
)
from ._captured import is_written
from ._log import log
from ._shapes import WIDE_ELEMENTS, example

_NUMBERS = int, float, bool, torch.SymInt, torch.SymFloat, torch.SymBool, torch.Size


class _Columns(NamedTuple):
    """A term of a matrix product's operand: `sign * node`, after indexing by each of `keys`.

    It covers `width` columns, starting at column `first`.
    """

    node: Node
    first: int
    width: int
    sign: int
    keys: tuple[Any, ...]


def move_off_the_edges(graph: Graph, min_rows: int) -> bool:
    """Moves work to the nodes wherever that pays, and returns whether the graph has changed."""
    names = (getattr(x.target, "__name__", str(x.target)) for x in graph.nodes)
    if any("hook" in name.lower() or "grad" in name.split("_")[-1:] for name in names):
        return False  # a hook or `retain_grad` may observe an intermediate's gradient
    mover = _Mover(graph, min_rows)
    for node in list(graph.nodes):
        mover.visit(node)
    for node in reversed(list(graph.nodes)) if mover.has_moved else ():
        if node in mover.bypassed and not node.users:
            graph.erase_node(node)
    return mover.has_moved


class _Mover:
    def __init__(self, graph: Graph, min_rows: int) -> None:
        self._graph, self._min_rows, self.has_moved = graph, min_rows, False
        self.bypassed: set[Node] = set()  # nodes whose work has been done elsewhere
        # Each node that is a function of one gathered row, since the last write or change of mode.
        self._gathers: dict[Node, Gather] = {}
        self._recent: set[Node] = set()
        self._on_nodes: dict[Any, Node] = {}

    def visit(self, node: Node) -> None:
        if _may_change_state(node):
            self._gathers, self._recent, self._on_nodes = {}, set(), {}
            return
        self._recent.add(node)
        if gather := gather_of(node) or self._function_of_a_row(node):
            self._gathers[node] = gather
            # Arithmetic is just as fast inside a region, so it moves only with a costly call after
            # it.
            is_costly = name_of_call(node) not in ARITHMETIC and not gather_of(node)
            if is_costly and self._pays(gather):
                with self._graph.inserting_before(node):
                    self._replace(node, self._gathered(self._table_of(node), gather))
        elif weight_of(node):
            self._split_product(node)

    def _function_of_a_row(self, node: Node) -> Gather | None:
        found = {self._gathers[x] for x in node.all_input_nodes if x in self._gathers}
        if len(found) != 1 or (used := axes_used(node)) is None:
            return None
        (gather,) = found
        own = [value_of(x) for x in node.all_input_nodes if x in self._gathers]
        others = [value_of(x) for x in node.all_input_nodes if x not in self._gathers]
        rank = own[0].ndim - gather.axis - value_of(gather.ids).ndim  # of a row
        if used > rank or any(x.ndim != own[0].ndim for x in own):
            return None
        given = [x for x in (*node.args, *node.kwargs.values()) if isinstance(x, Node)]
        if used and [x for x in given if x in self._gathers] != list(node.args[:1]):
            return None
        if used and value_of(gather.ids).ndim != 1 and not counts_from_the_end(node):
            return None
        if weight_of(node) and not _is_wide(_width(own[0])):
            return None
        is_shared = all(x is not None and (used or x.ndim <= rank) for x in others)
        return gather if is_shared and value_of(node).is_floating_point() else None

    def _pays(self, gather: Gather) -> bool:
        """Whether there are more edges than nodes. Dynamo then guards on the answer."""
        edges, nodes = value_of(gather.ids).numel(), value_of(gather.table).shape[gather.axis]
        if None in (example(edges), example(nodes)) or example(edges) < self._min_rows:  # type: ignore[operator]
            return False
        return bool(example(nodes) and edges > nodes)

    def _table_of(self, node: Node) -> Node:
        """Returns a node that computes `node`, a function of a gathered row, on the whole table."""
        if node not in self._on_nodes:
            gather = self._gathers[node]
            self.bypassed.add(node)
            if gather_of(node):
                if gather not in self._on_nodes:
                    arguments = gather.table, gather.ids, gather.axis
                    self._on_nodes[gather] = self._call(_without_other_rows, *arguments)
                self._on_nodes[node] = self._on_nodes[gather]
            else:
                own = {x: self._table_of(x) for x in node.all_input_nodes if x in self._gathers}
                self._on_nodes[node] = self._graph.node_copy(node, lambda x: own.get(x, x))
                self._on_nodes[node].meta.pop("example_value")
        return self._on_nodes[node]

    def _gathered(self, table: Node, gather: Gather) -> Node:
        return self._call(_gathered, table, gather.ids, gather.axis, gather.wraps)

    def _replace(self, old: Node, new: Node) -> None:
        log.info("moved %s from the edges to the nodes", name_of_call(old))
        new.meta["example_value"] = old.meta["example_value"]
        old.replace_all_uses_with(new)
        self.bypassed |= {old, new}
        self._recent.add(new)
        self.has_moved = True
        if old in self._gathers:
            self._gathers[new], self._on_nodes[new] = self._gathers[old], self._on_nodes[old]

    def _split_product(self, node: Node) -> None:
        weight, has_outputs_first = weight_of(node)  # type: ignore[misc]
        if (rows := value_of(node.args[0])) is None or not rows.ndim or not _is_wide(_width(rows)):
            return
        parts = list(self._parts(_Columns(node.args[0], 0, _width(rows), 1, ())))
        if not (moved := [x for x in parts if self._can_move(x)]):
            return
        for part in parts:
            int(value_of(part.node).shape[-1])  # Dynamo then guards on the width
        with self._graph.inserting_before(node):
            weight = weight if has_outputs_first else self._call(torch.t, weight)
            bias = argument(node, 2, "bias") if has_outputs_first else None
            by_table: dict[tuple[Node, Gather, str], list[_Columns]] = {}
            for part in moved:
                key = self._table_of(part.node), self._gathers[part.node], repr(part.keys)
                by_table.setdefault(key, []).append(part)
            terms = []
            for (table, gather, _), own in by_table.items():
                keys = [_on_table(key, gather) for key in own[0].keys]
                columns = self._call(_columns, weight, [x[1:4] for x in own], True)
                product = self._call(functional.linear, self._selected(table, keys), columns, bias)
                terms.append(self._gathered(product, gather))
                bias = None
            if kept := [x for x in parts if x not in moved]:
                columns = self._call(_columns, weight, [x[1:4] for x in kept], False)
                terms.append(
                    self._call(_product, [self._selected(x.node, x.keys) for x in kept], columns)
                )
            total = terms[0]
            for term in terms[1:]:
                total = self._call(operator.add, total, term)
        self._replace(node, total)

    def _parts(self, whole: _Columns) -> Iterator[_Columns]:
        """Splits an operand at concatenations, sums and indexing, where that lets a part move."""
        inner = [x for part in self._split_once(whole) for x in self._parts(part)]
        movable = list(map(self._can_move, inner))
        # Each term of a sum that cannot move would need its own product, so at most one may stay.
        is_sum = name_of_call(whole.node) in ARITHMETIC
        if any(movable) and (not is_sum or movable.count(False) <= 1):
            self.bypassed.add(whole.node)
            yield from inner
        else:
            yield whole

    def _split_once(self, whole: _Columns) -> list[_Columns]:
        node, name, value = whole.node, name_of_call(whole.node), value_of(whole.node)
        if node not in self._recent or self._can_move(whole) or not is_pure(node):
            return []
        found = []
        if name in CONCATENATIONS and argument(node, 1, "dim") in (-1, value.ndim - 1):
            first, given = whole.first, argument(node, 0, "tensors")
            for x in given if isinstance(given, tuple | list) else ():
                if value_of(x) is None or not (width := _width(value_of(x))):
                    return []
                found.append(whole._replace(node=x, first=first, width=width))
                first += width
        elif name in ("add", "sub") and len(node.args) == 2 and not node.kwargs:
            signs = whole.sign, whole.sign * (1 if name == "add" else -1)
            found = [whole._replace(node=x, sign=k) for x, k in zip(node.args, signs, strict=True)]
        elif name == "getitem" and _is_in_rows(node.args[1], value_of(node.args[0])):
            return [whole._replace(node=node.args[0], keys=(node.args[1], *whole.keys))]
        leading = [(value_of(x.node), x.width) for x in found]
        are_alike = all(
            x is not None
            and (x.dtype, _width(x)) == (value.dtype, width)
            and _same(x.shape[:-1], value.shape[:-1])
            for x, width in leading
        )
        return found if are_alike else []

    def _can_move(self, part: _Columns) -> bool:
        if (gather := self._gathers.get(part.node)) is None or not _is_wide(part.width):
            return False
        leading = gather.axis + value_of(gather.ids).ndim
        keeps_edges = all(x == slice(None) for key in part.keys for x in key[:leading])
        return value_of(part.node).ndim > leading and keeps_edges and self._pays(gather)

    def _selected(self, node: Node, keys: Any) -> Node:
        for key in keys:
            node = self._call(operator.getitem, node, key)
        return node

    def _call(self, function: Any, *arguments: Any) -> Node:
        return self._graph.call_function(function, arguments)


def _may_change_state(node: Node) -> bool:
    """Whether a node may write to a tensor, or switch autograd or autocast."""
    if node.op not in ("call_function", "call_method", "call_module") or is_pure(node):
        return False
    value = node.meta.get("example_value")
    values = value if isinstance(value, tuple | list) else [value]
    is_plain = all(isinstance(x, (Tensor, *_NUMBERS)) for x in values)
    return not is_plain or any(map(is_written, node.all_input_nodes))


def _width(value: Tensor) -> int:
    """Returns the traced length of the last axis, or 0 if there is none or it depends on data."""
    return example(value.shape[-1]) or 0 if value.ndim else 0


def _is_wide(width: int) -> bool:
    """Whether a product is worth moving. On narrower rows it is cheaper than a gather."""
    return width >= WIDE_ELEMENTS


def _is_in_rows(key: object, value: Any) -> bool:
    """Whether a key holds only full slices and integers, and leaves the last axis alone."""
    is_plain = isinstance(key, tuple) and all(type(x) is int or x == slice(None) for x in key)
    return is_plain and value is not None and len(key) < value.ndim  # type: ignore[arg-type]


def _on_table(key: tuple[Any, ...], gather: Gather) -> tuple[Any, ...]:
    return *key[: gather.axis + 1], *key[gather.axis + value_of(gather.ids).ndim :]


def _same(first: Any, second: Any) -> bool:
    return len(first) == len(second) and statically_known_true(sym_eq(tuple(first), tuple(second)))


# The rewritten graph calls the functions below.


def _without_other_rows(table: Tensor, ids: Tensor, axis: int) -> Tensor:
    """Returns `table` with each row that `ids` does not select replaced by one that it does.

    That keeps a NaN in an unused row out of the results and gradients.
    """
    count = table.shape[axis]
    named = ids.reshape(-1).long().clamp(-count, count - 1)  # the gather reports invalid ids
    is_named = table.new_zeros(count, dtype=torch.bool).index_fill(0, named, True)
    stand_in = table.detach()[(slice(None),) * axis + (named[:1],)]
    return torch.where(is_named.view(-1, *[1] * (table.ndim - axis - 1)), table, stand_in)


def _gathered(table: Tensor, ids: Tensor, axis: int, wraps: bool) -> Tensor:
    if wraps:
        return table[(slice(None),) * axis + (ids,)]
    rows = table.index_select(axis, ids.reshape(-1))
    return rows if ids.ndim == 1 else rows.unflatten(axis, ids.shape)


def _columns(weight: Tensor, parts: list[tuple[int, int, int]], are_summed: bool) -> Tensor:
    taken = [weight[:, first : first + width] for first, width, _ in parts]
    signed = [x if sign > 0 else -x for x, (_, _, sign) in zip(taken, parts, strict=True)]
    return sum(signed[1:], signed[0]) if are_summed else torch.cat(signed, 1)


def _product(parts: list[Tensor], weight: Tensor) -> Tensor:
    rows = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
    is_outer = rows.shape[-1] == 1 and not torch.is_autocast_enabled(rows.device.type)
    return rows * weight[:, 0] if is_outer else functional.linear(rows, weight)
