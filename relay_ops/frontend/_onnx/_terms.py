"""The results of a loop's body as trees of operators, and patterns that match such trees."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx

from ._scopes import Scope, Subgraph
from ._values import Value, is_constant

DEFAULTS = {"axis": 0, "keepdims": 1, "noop_with_empty_axes": 0, "allowzero": 0}
_COMMUTATIVE = ("Add", "Mul", "Equal")


@dataclass(frozen=True)
class Term:
    """An operator whose result varies between iterations. With no inputs, it is a carried value."""

    operator: str
    inputs: Sequence[Any] = ()  # in a pattern, also holes, and numbers for constants
    attributes: Mapping[str, Any] = field(default_factory=dict)  # those that are not the default


class Outside(NamedTuple):
    """A value that is the same in every iteration."""

    name: str
    value: Value


class Hole(NamedTuple):
    """A pattern variable. It matches a loop-invariant value, the same one wherever it appears."""

    name: str


def op(operator: str, *inputs: Any, **attributes: Any) -> Term:
    return Term(operator, inputs, attributes)


def match(pattern: Any, tree: Any, found: Mapping[str, Outside]) -> dict[str, Outside] | None:
    """Returns `found` plus the values of the pattern's holes, or None if `tree` does not match."""
    if isinstance(pattern, Term):
        if not isinstance(tree, Term) or len(pattern.inputs) != len(tree.inputs):
            return None
        if (pattern.operator, pattern.attributes) != (tree.operator, tree.attributes):
            return None
        orders = [tree.inputs, *[tree.inputs[::-1]] * (tree.operator in _COMMUTATIVE)]
        return next(
            (x for y in orders if (x := match_all(pattern.inputs, y, found)) is not None), None
        )
    if not isinstance(tree, Outside):
        return None
    if isinstance(pattern, Hole):
        first = found.get(pattern.name, tree)
        return {**found, pattern.name: first} if _is_same(first.value, tree.value) else None
    return dict(found) if _is_same(np.array(pattern), tree.value) else None


def match_all(
    patterns: Sequence[Any], trees: Sequence[Any], found: Mapping[str, Outside] | None
) -> dict[str, Outside] | None:
    for pair in zip(patterns, trees, strict=False):
        found = None if found is None else match(*pair, found)
    return None if found is None or len(patterns) != len(trees) else dict(found)


def _is_same(first: Value, second: Value) -> bool:
    are_whole = all(is_constant(x) and x.dtype.kind in "bi" for x in (first, second))
    return first is second or (are_whole and np.array_equal(first, second))


def results_of(body: Subgraph, inputs: Sequence[Any]) -> tuple[list[Any], Scope]:
    """Returns a tree for each result, and the body's scope. Converts the loop-invariant nodes."""
    scope = body.outer.inside(body.proto, inputs)
    return _trees(body, body.proto, scope), scope


def _trees(body: Subgraph, graph: onnx.GraphProto, scope: Scope) -> list[Any]:
    def tree(name: str) -> Any:
        return value if isinstance(value := scope[name], Term) else Outside(name, value)

    for node in graph.node:
        values = [scope[name] for name in node.input]
        given = {x.name: onnx.helper.get_attribute_value(x) for x in node.attribute}
        if node.op_type == "If":
            branches = [given["then_branch"], given["else_branch"]]
            if is_constant(values[0]):
                branches = [branches[not values[0].item()]]
            sides = zip(*(_trees(body, x, scope.inside(x, ())) for x in branches), strict=True)
            results = [op("If", tree(node.input[0]), *x) if x[1:] else _value(*x) for x in sides]
        elif not any(isinstance(x, Term) for x in values):
            body.run_node(node, scope)
            continue
        elif node.op_type == "Identity" or (node.op_type == "CastLike" and is_constant(values[0])):
            results = values[:1]
        else:
            axes = [Outside("", np.array(given.pop("axes")))] if "axes" in given else []
            unusual = {name: x for name, x in given.items() if x != DEFAULTS.get(name)}
            results = [Term(node.op_type, [*map(tree, node.input), *axes], unusual)] * len(
                node.output
            )
        scope.values.update(zip(node.output, results, strict=True))
    return [tree(output.name) for output in graph.output]


def _value(tree: Any) -> Any:
    return tree.value if isinstance(tree, Outside) else tree
