"""Rules for vmap.

`gather`, `scatter`, `expression` and `quantized_take` each have a rule that takes a batch axis. The
other operators are decomposed into those.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from topi import spec
from topi.spec.expressions import bind, with_batch

from ..arrays import checked, run
from . import private
from ._algebra import TensorAlgebra
from ._composites import composed
from ._schemas import Schema


def decomposed(schema: Schema, *arguments: Any, deterministic: bool = False) -> Any:
    """Runs an operator as simpler ones on the batched tensors, so each uses its own vmap rule."""
    ops = TensorAlgebra(arguments[0].device, deterministic)
    call = checked(schema.operator, *schema.split(arguments))
    plan = (
        spec.dot_as_loops(call.check, call.plan)
        if isinstance(call.plan, spec.GatherDot)
        else call.plan
    )
    if not isinstance(plan, spec.Nests):
        return schema.listed(composed(ops, call))
    operands = [
        ops.full(x.shape, 0, x.dtype) if x.value is None else x.value
        for x in plan.operands.values()
    ]
    return ops.run(
        spec.expression, operands, (plan.program.text, " ".join(plan.operands), plan.mode)
    )


def with_batch_axis(
    schema: Schema, info: Any, axes: Sequence[Any], *arguments: Any, deterministic: bool = False
) -> tuple[torch.Tensor, int]:
    """Returns the result of a batched `gather` or `scatter`, and its batch axis.

    `axes` holds the batch axis of each argument, or None.
    """
    (data, values, *indices), (recipe, *others) = schema.split(arguments)
    data_axis, values_axis, *index_axes = schema.split(axes)[0]

    def batch_first(x: torch.Tensor, axis: int | None) -> torch.Tensor:
        return x.expand(info.batch_size, *x.shape) if axis is None else x.movedim(axis, 0)

    data, indices = batch_first(data, data_axis), list(map(batch_first, indices, index_axes))
    attributes = str(spec.Selector.parse(recipe).batched()), *others
    if values_axis is not None:  # one example's values broadcast against one example's selection
        (selected,) = checked(spec.gather, (data, 0, *indices), attributes[:2]).plan.results
        values = values.movedim(values_axis, 0)
        shape = [1] * len(selected.shape) + list(values.shape[1:])
        values = values.reshape(info.batch_size, *shape[values.ndim :])
    return run(schema.operator, (data, values, *indices), attributes, None, deterministic), 0


def with_batch_loop(
    schema: Schema, info: Any, axes: Sequence[Any], *arguments: Any, deterministic: bool = False
) -> tuple[torch.Tensor, int]:
    """Returns the result of a batched `expression`, and its batch axis."""
    operands, (text, names, mode) = schema.split(arguments)
    program, own_axes = bind(text, names), schema.split(axes)[0]
    examples = [
        x if k is None else _one_example(x, k) for x, k in zip(operands, own_axes, strict=True)
    ]
    plan = checked(spec.expression, examples, (text, names, mode)).plan
    assert isinstance(plan, spec.Nests)
    targets, size = dict.fromkeys(x.target.name for x in program.lines), info.batch_size
    words = {
        f"{name}.like": operands[0].new_empty(
            size, *plan.shapes[name], 0, dtype=getattr(torch, plan.types.dtypes[name])
        )
        for name in targets
        if name not in program.operands
    }
    batched = [
        x for x, k in zip(program.operands, own_axes, strict=True) if k is not None and "." not in x
    ]
    for word, x, axis, example in zip(program.operands, operands, own_axes, examples, strict=True):
        name, _, suffix = word.partition(".")
        if not suffix:
            whole = x.expand(size, *x.shape) if name in targets else x
            words[word] = whole if axis is None else x.movedim(axis, 0)
        elif suffix in ("shape", "like") and name not in targets:
            words[word] = example
    attributes = with_batch(program, batched), " ".join(words), mode
    return run(spec.expression, tuple(words.values()), attributes, None, deterministic), 0


def with_batched_ids(
    schema: Schema, info: Any, axes: Sequence[Any], *arguments: Any, deterministic: bool = False
) -> tuple[torch.Tensor, int]:
    """Returns the result of `quantized_take` on batched ids, and its batch axis."""
    (operands, attributes), own_axes = schema.split(arguments), schema.split(axes)[0]
    labelled = dict(zip(schema.operator.labels(len(operands)), own_axes, strict=True))
    if (axis := labelled.pop("indices")) is None or any(x is not None for x in labelled.values()):
        raise NotImplementedError("vmap can batch the ids of a quantised table, but nothing else")
    return run(schema.operator, operands, attributes, None, deterministic), axis


RULES: dict[spec.Operator, Callable[..., tuple[torch.Tensor, int]]] = {
    spec.gather: with_batch_axis,
    spec.scatter: with_batch_axis,
    spec.expression: with_batch_loop,
    spec.quantized_take: with_batched_ids,
}


def _one_example(batch: torch.Tensor, axis: int) -> torch.Tensor:
    """Returns a new tensor with one example's shape and type, even if the batch is empty."""
    shape = [length for k, length in enumerate(batch.shape) if k != axis]
    return batch.new_empty(()).expand(shape)


def batched_for_autograd(schema: Schema, *arguments: Any, deterministic: bool = False) -> Any:
    """Runs a call that is batched by the legacy vmap, by passing it to `torch.vmap`.

    Autograd's `is_grads_batched` and `vectorize` use the legacy vmap, which takes no vmap rules.
    """
    level = private.legacy_vmap_level()
    operands, attributes = schema.split(arguments)
    is_batched = [isinstance(x, torch.Tensor) and private.is_legacy_batched(x) for x in operands]
    plain = [
        private.remove_batch_dim(x, level, 1, 0) if flag else x
        for x, flag in zip(operands, is_batched, strict=True)
    ]

    def example(*operands: Any) -> Any:
        return run(schema.operator, operands, attributes, None, deterministic)

    result = torch.vmap(example, tuple(0 if flag else None for flag in is_batched))(*plain)
    return private.tree_map(lambda x: private.add_batch_dim(x, 0, level), schema.listed(result))
