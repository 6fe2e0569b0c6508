"""The table of converters, and how a node whose inputs are known is folded instead.

A converter takes the graph, then the node's inputs and attributes by ONNX's names. An attribute
that it does not name is refused, so none is ignored.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from tvm import relax

from topi import tir

from ._folding import FOLDS, fold
from ._graph import OnnxGraph
from ._values import (
    MAX_SYMBOLIC_SIZE,
    Value,
    dtype_of,
    from_entries,
    is_constant,
    is_known,
    is_small,
    shape_of,
    supported,
)


@dataclass(frozen=True)
class Use:
    """The node's opset and number of outputs, passed to a converter with a `use` parameter."""

    opset: int = 21
    outputs: int = 1


@dataclass(frozen=True)
class Converter:
    function: Callable[..., Value]
    moves: slice | None  # the inputs whose elements it only moves


CONVERTERS: dict[str, Converter] = {}


def converts(*names: str, moves: slice | None = None) -> Callable[[Any], Any]:
    def register(function: Callable[..., Value]) -> Callable[..., Value]:
        CONVERTERS.update(dict.fromkeys(names, Converter(function, moves)))
        return function

    return register


def apply(graph: OnnxGraph, operator: str, *inputs: Value, **attributes: Any) -> Value:
    """Converts an operator and returns its first result, for converters built on others."""
    return convert(graph, operator, inputs, attributes, Use())[0]


def convert(
    graph: OnnxGraph,
    operator: str,
    inputs: Sequence[Value],
    attributes: Mapping[str, Any],
    use: Use,
) -> tuple[Value, ...]:
    converter = CONVERTERS[operator]
    parameters = inspect.signature(converter.function).parameters
    if unknown := [name for name in attributes if name not in parameters]:
        raise NotImplementedError(f"the attribute {unknown[0]} is not supported")
    if operator in FOLDS and (folded := _folded(graph, operator, inputs, attributes, use)):
        return folded
    if not operator.startswith("Cast"):
        for tensor in (x for x in inputs if isinstance(x, relax.Var)):
            supported(dtype_of(tensor))
    extra = {"use": use} if "use" in parameters else {}
    with graph.converting(operator.rpartition(".")[2]):
        results = converter.function(graph, *inputs, **attributes, **extra)
        first, *others = results if isinstance(results, tuple) else (results,)
        return graph.checked(first), *others


def _folded(
    graph: OnnxGraph,
    operator: str,
    inputs: Sequence[Value],
    attributes: Mapping[str, Any],
    use: Use,
) -> tuple[Value, ...]:
    """Returns the results if they need no kernel, and otherwise an empty tuple.

    To move symbolic elements, it folds the operator on their indices in a list.
    """
    if operator == "Split":
        attributes = {**attributes, "outputs": use.outputs}
    if all(x is None or is_constant(x) for x in inputs):
        return fold(operator, inputs, attributes)
    if (moves := CONVERTERS[operator].moves) is None:
        return ()
    moved = range(len(inputs))[moves]
    if not all(x is None or is_constant(x) or k in moved for k, x in enumerate(inputs)):
        return ()
    # One known input is enough, so that a Concat of shapes keeps the lengths that are known.
    if not any(map(is_known, inputs[moves])) or not all(map(is_small, inputs[moves])):
        return ()
    dtype, numbered = dtype_of(inputs[moves][0]), list(inputs)
    table: list[tir.Expr] = []
    for k in moved:
        start = len(table)
        table += graph.entries(inputs[k])
        numbered[k] = np.arange(start, len(table)).reshape(cast(Any, shape_of(inputs[k])))
    results = fold(operator, numbered, attributes)
    if any(x.size > MAX_SYMBOLIC_SIZE for x in results):
        return ()
    return tuple(from_entries((table[k] for k in x.flat), x.shape, dtype) for x in results)
