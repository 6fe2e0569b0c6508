"""Converters for `torch.ops.takeput`, whose arguments are in the order of their descriptions."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import tvm

from topi import spec

from ..._calls import make_call
from ..._nodes import Node
from .. import _tensors as tensors
from ._context import TorchGraph, is_tensor
from ._registry import CONVERTERS


def _call(
    operator: spec.Operator, context: TorchGraph, *arguments: Any, deterministic: bool
) -> Any:
    context.deterministic |= deterministic
    given = dict(zip(operator.signature.parameters, arguments, strict=True))
    recipe = spec.Selector.parse(given.get("recipe", ""))
    if "form" in given or (recipe.kind == "keyed" and not recipe.batches):
        (name,) = (x for x, role in operator.roles.items() if role is spec.Role.INDEX_LIST)
        given[name] = _with_bounds(
            context, given["form"] if "form" in given else str(recipe.arguments[0]), given[name]
        )
    result = context.emit(make_call(operator, *operator.split(**given)))
    if not is_tensor(result):
        return context.fields(result)
    return [result] if isinstance(context.node.meta["val"], list | tuple) else result


def _with_bounds(context: TorchGraph, form: str, arguments: Sequence[Node]) -> list[Any]:
    """Returns a key's arguments, with the bounds of slices as integers rather than 0-d tensors."""
    bounds = {
        at
        for part in spec.decode_key(form, [str(k) for k in range(len(arguments))])
        if isinstance(part, slice)
        for at in (part.start, part.stop, part.step)
    }
    return [_integer(context, x) if str(k) in bounds else x for k, x in enumerate(arguments)]


def _integer(context: TorchGraph, bound: Any) -> Any:
    is_constant = isinstance(bound, tvm.ir.GenericConst)
    return int(bound.value.numpy()) if is_constant else tensors.item(context, bound)


CONVERTERS["takeput.true_positions.default"] = lambda context, mask: context.positions(mask)
CONVERTERS.update({f"takeput.{x}.default": partial(_call, op) for x, op in spec.OPERATORS.items()})
