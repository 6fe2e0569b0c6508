"""Array calls under `torch.compile`. Dynamo imports this module while it traces one.

The call becomes one node of Dynamo's graph. It then runs on fake tensors, where it dispatches to
`torch.ops.takeput`.
"""

from typing import Any

import torch

from topi.spec import OPERATORS, Operator

from ..arrays import A, ArrayExpression, Grouped, index, index_put, run
from . import SCHEMAS
from .private import allow_in_place

__all__ = ["traced_expression", "traced_index", "traced_index_put", "traced_run"]


def _call(name: str, operands: Any, attributes: Any, out: Any, deterministic: bool) -> Any:
    return run(OPERATORS[name], tuple(operands), tuple(attributes), out, deterministic)


def _index(a: Any, key: Any, out: Any) -> Any:
    return index(a, key) if out is None else _clear_unbacked_symbols(index(a, key, out=out))


def _index_put(
    a: Any, key: Any, values: Any, accumulate: bool, out: Any, deterministic: bool
) -> Any:
    return _clear_unbacked_symbols(
        index_put(a, key, values, accumulate, out=out, deterministic=deterministic)
    )


def _expression(text: str, mode: str, given: Any, groups: Any) -> Any:
    return ArrayExpression(text, mode)(**given, **{k: Grouped(*x) for k, x in groups.items()})


def _clear_unbacked_symbols(result: Any) -> Any:
    """Returns `result`, after clearing the pending data-dependent lengths (unbacked symbols).

    Dynamo expects each of them to appear in the result's shape, but a mask's count does not.
    """
    if shapes := getattr(getattr(result, "fake_mode", None), "shape_env", None):
        shapes.pending_fresh_unbacked_symbols.clear()
    return result


torch.compiler.allow_in_graph([_call, _expression, _index, _index_put])


@torch.compiler.disable
def _outside_graph(function: Any, *arguments: Any) -> Any:
    return function(*arguments)


def _traced(data: object, function: Any, *arguments: Any) -> Any:
    is_tensor = isinstance(data, torch.Tensor)
    return function(*arguments) if is_tensor else _outside_graph(function, *arguments)


def traced_run(
    operator: Operator, operands: Any, attributes: Any, out: Any, deterministic: bool
) -> Any:
    return _traced(operands[0], _call, operator.name, operands, attributes, out, deterministic)


def traced_expression(text: str, mode: str, given: dict[str, Any]) -> Any:
    groups = {k: tuple(x) for k, x in given.items() if isinstance(x, Grouped)}
    others = {k: x for k, x in given.items() if k not in groups}
    arrays = [*others.values(), *(x[0] for x in groups.values())]
    tensors = [x for x in arrays if isinstance(x, torch.Tensor)]
    return _traced(tensors[0] if tensors else None, _expression, text, mode, others, groups)


def traced_index(a: A, key: Any, out: A | None) -> A:
    result: A = _traced(a, _index, a, key, out)
    return result


def traced_index_put(
    a: A, key: Any, values: Any, accumulate: bool, out: A | None, deterministic: bool
) -> A:
    result: A = _traced(a, _index_put, a, key, values, accumulate, out, deterministic)
    return result


def _has_dense_data(node: torch.fx.Node) -> bool:
    """Whether the data is contiguous, as the rest of the graph expects the result to be."""
    return bool(node.args[0].meta["val"].is_contiguous())


for _schema in SCHEMAS.values():
    if _schema.can_update:
        allow_in_place(_schema.op, _schema.op_in_place, _has_dense_data)
