"""Recognises the loops that PyTorch's two exporters write for `nn.EmbeddingBag`.

A body is written out as a formula, in which `i` counts the turns and `$k` is a tensor from outside.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from topi import tir
from topi.spec import Dim
from topi.tir import Coords, Expr, i64

from ... import _operators as ours
from ._graph import Graph
from ._registry import apply
from ._scopes import Scope, Subgraph
from ._values import Value, dtype_of, is_constant, rank_of, select, shape_of

_AXIS = "[0]"
_BOUNDS = f"Unsqueeze(Gather(<starts>,i),{_AXIS}),Unsqueeze(Gather(<ends>,i),{_AXIS}),{_AXIS}"
_TAKEN = f"Gather(<table>,Slice(<ids>,{_BOUNDS}))"
_WEIGHTS = f"Unsqueeze(Slice(<weights>,{_BOUNDS}),[1])"
_TRACED = {
    **{x.lower(): f"Reduce{x}({_TAKEN},{_AXIS},keepdims=0)" for x in ("Sum", "Mean", "Max")},
    "weighted": f"ReduceSum(Mul({_TAKEN},{_WEIGHTS}),{_AXIS},keepdims=0)",
}
_HERE = "Reshape(i,[-1])"
_START = f"Slice(<starts>,{_HERE},Add({_HERE},1))"
_END = f"Slice(<starts>,Add({_HERE},1),Add({_HERE},2))"
_ROWS = f"Slice(<rows>,{_START},{_END})"
_TOTAL, _LEFT = f"ReduceSum({_ROWS},{_AXIS})", f"Sub(<count>,{_START})"
_LAST_MEAN = f"If(Greater({_LEFT},0),Div({_TOTAL},Cast({_LEFT},to=1)),{_TOTAL})"
_SCRIPTED = {
    name: f"SequenceInsert(rows,If(Equal({_START},{_END}),<zeros>,{formula}))"
    for name, formula in {
        "sum": _TOTAL,
        "mean": f"If(Equal(i,<last>),{_LAST_MEAN},ReduceMean({_ROWS},{_AXIS}))",
        "max": f"ReduceMax(If(Equal(i,<last>),Slice(<rows>,{_START},<count>),{_ROWS}),{_AXIS})",
    }.items()
}
_DEFAULTS = {"axis": 0, "keepdims": 1, "noop_with_empty_axes": 0, "allowzero": 0}


@dataclass(frozen=True)
class Rows:
    """A sequence of rows whose number is dynamic, and which can only be joined."""

    joined: Value


def as_bags(
    graph: Graph, trips: Value, condition: Value, carried: Sequence[Value], body: Subgraph
) -> tuple[Value, ...] | None:
    if not any(node.op_type == "Slice" for node in body.proto.node):
        return None
    if trips is not None and not carried and _is(condition, True):
        return _traced(graph, trips, _Formulas(body, ["i", "True"]))
    if trips is not None or len(carried) != 2:
        return None
    # onnxscript lists the carried values in the order of a set, which varies between processes.
    step = -1 if isinstance(carried[0], list) else 1
    counter, rows = carried[::step]
    if not (_is(counter, 0) and isinstance(rows, list) and not rows):
        return None
    formulas = _Formulas(body, ["turn", "True", *("i", "rows")[::step]])
    formulas.results[1:] = formulas.results[1:][::step]
    found = _scripted(graph, condition, formulas)
    return found and found[::step]


def _is(value: Value, number: int) -> bool:
    return is_constant(value) and bool((value == number).all())


def _traced(graph: Graph, trips: Value, formulas: "_Formulas") -> tuple[Value] | None:
    if formulas.results[0] != "True" or len(formulas.results) != 2:
        return None
    for reduce, pattern in _TRACED.items():
        if found := formulas.match(pattern, 1):
            (count,), starts, ends = (
                graph.lengths([graph.entry(trips)]),
                found["starts"],
                found["ends"],
            )
            graph.require(count, 0, shape_of(ends)[0], "there are more bags than offsets")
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


def _scripted(graph: Graph, condition: Value, formulas: "_Formulas") -> tuple[Value, Rows] | None:
    limit = formulas.match("Less(Add(i,1),<bags>)", 0)
    if not limit or formulas.results[1:2] != ["Add(i,1)"] or len(formulas.results) != 3:
        return None
    for reduce, pattern in _SCRIPTED.items():
        if (found := formulas.match(pattern, 2)) and _is(found["zeros"], 0):
            (count,), rows = graph.lengths([graph.entry(limit["bags"])]), found["rows"]
            begins = i64(i64(count) > 0)
            graph.require(graph.entry(condition), begins, begins, "the loop skips its bags")
            offsets = _offsets(graph, found["starts"], count)
            if reduce != "sum":  # these end the last bag at the last row, whatever the offsets say
                graph.agree(graph.entry(found["last"]), i64(count) - 1)
                end = graph.entry(apply(graph, "Gather", offsets, np.array(-1)))
                graph.agree(end, graph.entry(found["count"]))
            table, ids, weights = _lookup(graph, formulas.scope, formulas.name_of(rows), reduce)
            bags = _bags(graph, table, ids, graph.checked(offsets), reduce, weights)
            return limit["bags"], Rows(bags)
    return None


def _offsets(graph: Graph, starts: Value, count: Dim, ends: Value = None) -> Value:
    """Where each bag starts, and where the last one ends. Each must end where the next starts."""
    graph.require(i64(count) + 1, 0, shape_of(starts)[0], "there are more bags than offsets")

    def element(at: Coords) -> Expr:
        start = i64(graph.load(starts, at))
        if ends is None:
            return start
        end = tir.guarded(at[0] > 0, i64(graph.load(ends, [at[0] - 1])), start)
        gap = graph.requirement(end, start, start, "a bag does not end where the next starts")
        return tir.guarded(gap.marker(), start, i64(0))

    return graph.compute(graph.lengths([i64(count) + 1]), element)


def _bags(
    graph: Graph, table: Value, ids: Value, offsets: Value, reduce: str, weights: Value
) -> Value:
    weights = None if weights is None else graph.tensor(weights)
    operands = graph.tensor(table), graph.tensor(ids), offsets, reduce, weights
    return graph.emit(ours.embedding_bag(*operands, include_last_offset=True, keep_dtype=True))


def _lookup(graph: Graph, scope: Scope, rows: str, reduce: str) -> tuple[Value, Value, Value]:
    """The table, ids and weights that the rows were made from, so that they are never written."""

    def made_by(name: str, operator: str) -> Sequence[str]:
        node = scope.makers.get(name)
        if (
            node is not None
            and node.op_type != operator
            and scope[node.input[0] if node.input else ""] is scope[name]
        ):
            return made_by(node.input[0], operator)
        is_plain = node is not None and all(
            onnx.helper.get_attribute_value(x) == _DEFAULTS.get(x.name) for x in node.attribute
        )
        return node.input if node is not None and is_plain and node.op_type == operator else ()

    taken, factor = made_by(rows, "Mul") or (rows, "")
    source, lifted = made_by(taken, "Gather"), made_by(factor, "Unsqueeze")
    if source and rank_of(scope[source[0]]) == 2:
        table, ids, filled = (
            *map(scope.__getitem__, source),
            made_by(lifted[0], "Expand") if lifted else (),
        )
        if not factor or _is(scope[factor], 1) or (filled and _is(scope[filled[0]], 1)):
            return table, ids, None
        if (
            reduce == "sum"
            and lifted
            and tir.equal([*map(i64, shape_of(scope[factor]))], [i64(shape_of(ids)[0]), i64(1)])
        ):
            return table, ids, scope[lifted[0]]
    return scope[rows], graph.compute(shape_of(scope[rows])[:1], lambda at: at[0]), None


class _Formulas:
    """The results of a loop's body as text. What does not depend on the turn is converted."""

    def __init__(self, body: Subgraph, inputs: Sequence[str]) -> None:
        self._body, self._outside = body, dict[str, tuple[str, Value]]()
        self.scope = body.outer.inside(body.proto, inputs)
        self.results = self._of(body.proto, self.scope)

    def match(self, pattern: str, result: int) -> dict[str, Value]:
        seen: set[str] = set()

        def group(name: re.Match[str]) -> str:
            is_new = name[1] not in seen
            seen.add(name[1])
            return rf"(?P<{name[1]}>\$\d+|\[?-?\d+\]?)" if is_new else f"(?P={name[1]})"

        found = re.fullmatch(re.sub(r"<(\w+)>", group, re.escape(pattern)), self.results[result])
        return {k: self._outside[x][1] for k, x in found.groupdict().items()} if found else {}

    def name_of(self, value: Value) -> str:
        return next(name for name, x in self._outside.values() if x is value)

    def _of(self, graph: onnx.GraphProto, scope: Scope) -> list[str]:
        for node in graph.node:
            inputs = [scope[name] for name in node.input]
            if node.op_type == "If":
                branches = {x.name: x.g for x in node.attribute}
                first, second = (
                    self._of(x, scope.inside(x, ()))
                    for x in map(branches.get, ("then_branch", "else_branch"))
                )
                test = self._text(node.input[0], scope)
                both = [f"If({test},{a},{b})" for a, b in zip(first, second, strict=True)]
                results = {"True": first, "False": second}.get(test, both)
            elif not any(isinstance(x, str) for x in inputs):
                self._body.run_node(node, scope)
                continue
            elif node.op_type == "Identity" or (
                node.op_type == "CastLike" and is_constant(inputs[0])
            ):
                results = inputs[:1]
            else:
                results = [self._call(node, scope)] * len(node.output)
            scope.values.update(zip(node.output, results, strict=True))
        return [self._text(output.name, scope) for output in graph.output]

    def _call(self, node: onnx.NodeProto, scope: Scope) -> str:
        words = [self._text(name, scope) for name in node.input]
        for attribute in sorted(node.attribute, key=lambda x: x.name):
            value = onnx.helper.get_attribute_value(attribute)
            if value != _DEFAULTS.get(attribute.name):
                words.append(
                    str(value) if attribute.name == "axes" else f"{attribute.name}={value}"
                )
        return f"{node.op_type}({','.join(words)})"

    def _text(self, name: str, scope: Scope) -> str:
        if isinstance(value := scope[name], str):
            return value
        text = f"${id(value)}"
        if is_constant(value) and value.dtype.kind in "bi" and value.shape in ((), (1,)):
            text = str(value.tolist())
        self._outside[text] = name, value
        return text
