"""Recognises the loops that PyTorch's two exporters write for `nn.EmbeddingBag`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from topi import tir
from topi.spec import Dim
from topi.tir import Coords, Expr, i64

from ... import _operators as ours
from .._tensors import select
from ._graph import OnnxGraph
from ._registry import apply
from ._scopes import Scope, Subgraph
from ._terms import DEFAULTS, Hole, Outside, Term, match_all, op, results_of
from ._values import Value, dtype_of, is_constant, rank_of, shape_of

_TURN, _JOINED = Term("turn"), Term("joined")
_KEEP_GOING = np.array(True)


def _traced_bags() -> dict[str, Term]:
    """Returns, for each reduction, the pattern of one iteration's result in TorchScript's loop."""
    bounds = [op("Unsqueeze", op("Gather", Hole(x), _TURN), [0]) for x in ("starts", "ends")]
    taken = op("Gather", Hole("table"), op("Slice", Hole("ids"), *bounds, [0]))
    weights = op("Unsqueeze", op("Slice", Hole("weights"), *bounds, [0]), [1])
    plain = {x.lower(): op(f"Reduce{x}", taken, [0], keepdims=0) for x in ("Sum", "Mean", "Max")}
    return plain | {"weighted": op("ReduceSum", op("Mul", taken, weights), [0], keepdims=0)}


def _scripted_bags() -> dict[str, Term]:
    """Returns, for each reduction, the pattern of the sequence after an onnxscript iteration."""
    here, count = op("Reshape", _TURN, [-1]), Hole("count")
    start = op("Slice", Hole("starts"), here, op("Add", here, 1))
    end = op("Slice", Hole("starts"), op("Add", here, 1), op("Add", here, 2))
    rows, is_last = op("Slice", Hole("rows"), start, end), op("Equal", _TURN, Hole("last"))
    total, left = op("ReduceSum", rows, [0]), op("Sub", count, start)
    last_mean = op("If", op("Greater", left, 0), op("Div", total, op("Cast", left, to=1)), total)
    bags = {
        "sum": total,
        "mean": op("If", is_last, last_mean, op("ReduceMean", rows, [0])),
        "max": op(
            "ReduceMax", op("If", is_last, op("Slice", Hole("rows"), start, count), rows), [0]
        ),
    }
    return {
        name: op("SequenceInsert", _JOINED, op("If", op("Equal", start, end), Hole("zeros"), bag))
        for name, bag in bags.items()
    }


@dataclass(frozen=True)
class RowSequence:
    """A sequence with a dynamic number of rows, which only ConcatFromSequence can read."""

    joined: Value


def as_bags(
    graph: OnnxGraph, trips: Value, condition: Value, carried: Sequence[Value], body: Subgraph
) -> tuple[Value, ...] | None:
    if not any(node.op_type == "Slice" for node in body.proto.node):
        return None
    if trips is not None and not carried and _is_all(condition, True):
        return _traced(graph, trips, results_of(body, [_TURN, _KEEP_GOING])[0])
    if trips is not None or len(carried) != 2:
        return None
    # onnxscript lists the carried values in the order of a set, which varies between processes.
    step = -1 if isinstance(carried[0], list) else 1
    counter, rows = carried[::step]
    if not (_is_all(counter, 0) and isinstance(rows, list) and not rows):
        return None
    (again, *results), scope = results_of(
        body, [Term("unused"), _KEEP_GOING, *(_TURN, _JOINED)[::step]]
    )
    found = _scripted(graph, condition, [again, *results[::step]], scope)
    return found and found[::step]


def _is_all(value: Value, number: int) -> bool:
    return is_constant(value) and bool((value == number).all())


def _values(found: dict[str, Outside] | None) -> dict[str, Value]:
    return {name: x.value for name, x in (found or {}).items()}


def _traced(graph: OnnxGraph, trips: Value, results: Sequence[Any]) -> tuple[Value] | None:
    for reduce, pattern in _traced_bags().items():
        if found := _values(match_all([True, pattern], results, {})):
            (count,), starts, ends = (
                graph.lengths([graph.entry(trips)]),
                found["starts"],
                found["ends"],
            )
            graph.require_between(count, 0, shape_of(ends)[0], "there are more bags than offsets")
            offsets = _offsets(graph, starts, count, ends)
            how = reduce.replace("weighted", "sum")
            bags = _bags(graph, found["table"], found["ids"], offsets, how, found.get("weights"))
            if reduce != "max":
                return (bags,)

            def element(at: Coords, bags: Value = bags, offsets: Value = offsets) -> Expr:
                is_empty = graph.load(offsets, at[:1]).equal(graph.load(offsets, [at[0] + 1]))
                return select(is_empty, tir.identity("max", dtype_of(bags)), graph.load(bags, at))

            return (graph.compute(shape_of(bags), element),)
    return None


def _scripted(
    graph: OnnxGraph, condition: Value, results: Sequence[Any], scope: Scope
) -> tuple[Value, RowSequence] | None:
    following = op("Add", _TURN, 1)
    for reduce, pattern in _scripted_bags().items():
        holes = match_all([op("Less", following, Hole("bags")), following, pattern], results, {})
        if holes and _is_all((found := _values(holes))["zeros"], 0):
            (count,) = graph.lengths([graph.entry(found["bags"])])
            begins = i64(i64(count) > 0)
            graph.require_between(graph.entry(condition), begins, begins, "the loop skips its bags")
            offsets = _offsets(graph, found["starts"], count)
            if reduce != "sum":  # these end the last bag at the last row, whatever the offsets say
                last = i64(count) - 1
                graph.require_between(
                    graph.entry(found["last"]), last, last, "the last bag is another"
                )
                end = graph.entry(apply(graph, "Gather", offsets, np.array(-1)))
                rows = graph.entry(found["count"])
                graph.require_between(end, rows, rows, "the last bag does not end at the last row")
            table, ids, weights = _lookup(graph, scope, holes["rows"].name, reduce)
            bags = _bags(graph, table, ids, graph.checked(offsets), reduce, weights)
            return found["bags"], RowSequence(bags)
    return None


def _offsets(graph: OnnxGraph, starts: Value, count: Dim, ends: Value = None) -> Value:
    """Returns each bag's start, then the last one's end. Checks that the bags are contiguous."""
    graph.require_between(
        i64(count) + 1, 0, shape_of(starts)[0], "there are more bags than offsets"
    )

    def element(at: Coords) -> Expr:
        start = i64(graph.load(starts, at))
        if ends is None:
            return start
        end = tir.guarded(at[0] > 0, i64(graph.load(ends, [at[0] - 1])), start)
        gap = graph.requirement(end, start, start, "a bag does not end where the next starts")
        return tir.guarded(gap.marker(), start, i64(0))

    return graph.compute(graph.lengths([i64(count) + 1]), element)


def _bags(
    graph: OnnxGraph, table: Value, ids: Value, offsets: Value, reduce: str, weights: Value
) -> Value:
    weights = None if weights is None else graph.tensor(weights)
    operands = graph.tensor(table), graph.tensor(ids), offsets, reduce, weights
    return graph.emit(ours.embedding_bag(*operands, include_last_offset=True, keep_dtype=True))


def _lookup(graph: OnnxGraph, scope: Scope, rows: str, reduce: str) -> tuple[Value, Value, Value]:
    """Returns the table, ids and weights that `rows` came from, so the rows need not be stored."""

    def made_by(name: str, operator: str) -> Sequence[str]:
        node = scope.makers.get(name)
        if (
            node is not None
            and node.op_type != operator
            and scope[node.input[0] if node.input else ""] is scope[name]
        ):
            return made_by(node.input[0], operator)
        is_plain = node is not None and all(
            onnx.helper.get_attribute_value(x) == DEFAULTS.get(x.name) for x in node.attribute
        )
        return node.input if node is not None and is_plain and node.op_type == operator else ()

    taken, factor = made_by(rows, "Mul") or (rows, "")
    source, lifted = made_by(taken, "Gather"), made_by(factor, "Unsqueeze")
    if source and rank_of(scope[source[0]]) == 2:
        table, ids, filled = (
            *map(scope.__getitem__, source),
            made_by(lifted[0], "Expand") if lifted else (),
        )
        if not factor or _is_all(scope[factor], 1) or (filled and _is_all(scope[filled[0]], 1)):
            return table, ids, None
        if (
            reduce == "sum"
            and lifted
            and tir.equal([*map(i64, shape_of(scope[factor]))], [i64(shape_of(ids)[0]), i64(1)])
        ):
            return table, ids, scope[lifted[0]]
    return scope[rows], graph.compute(shape_of(scope[rows])[:1], lambda at: at[0]), None
