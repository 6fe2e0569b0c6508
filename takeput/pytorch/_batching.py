"""vmap. `gather` and `scatter` take the batch as one more axis; the rest are made of those two."""

from collections.abc import Sequence
from typing import Any

import torch

from topi import spec

from ..arrays import checked, run
from . import _private
from ._algebra import TensorAlgebra
from ._composites import composed
from ._schemas import Schema


def decomposed(schema: Schema, *arguments: Any, deterministic: bool = False) -> Any:
    """Runs on the batched tensors themselves, so each step is batched by its own rule."""
    ops = TensorAlgebra(arguments[0].device, deterministic)
    return schema.listed(composed(ops, checked(schema.operator, *schema.split(arguments))))


def with_batch_axis(
    schema: Schema, info: Any, axes: Sequence[Any], *arguments: Any, deterministic: bool = False
) -> tuple[torch.Tensor, int]:
    """The result of `gather` or `scatter`, and its batch axis. `axes` has each argument's."""
    (data, values, *indices), (recipe, *others) = schema.split(arguments)
    data_axis, values_axis, *index_axes = schema.split(axes)[0]

    def batch_first(x: torch.Tensor, axis: int | None) -> torch.Tensor:
        return x.expand(info.batch_size, *x.shape) if axis is None else x.movedim(axis, 0)

    data, indices = batch_first(data, data_axis), list(map(batch_first, indices, index_axes))
    attributes = f"batched {recipe}", *others
    if values_axis is not None:  # one example's values broadcast against one example's selection
        (selected,) = checked(spec.gather, (data, 0, *indices), attributes[:2]).plan.results
        values = values.movedim(values_axis, 0)
        shape = [1] * len(selected.shape) + list(values.shape[1:])
        values = values.reshape(info.batch_size, *shape[values.ndim :])
    return run(schema.operator, (data, values, *indices), attributes, None, deterministic), 0


def batched_for_autograd(schema: Schema, *arguments: Any, deterministic: bool = False) -> Any:
    """Autograd's `is_grads_batched` and `vectorize` use an older vmap, which has no rules."""
    level = _private.legacy_vmap_level()
    operands, attributes = schema.split(arguments)
    is_batched = [isinstance(x, torch.Tensor) and _private.is_legacy_batched(x) for x in operands]
    plain = [
        _private.remove_batch_dim(x, level, 1, 0) if flag else x
        for x, flag in zip(operands, is_batched, strict=True)
    ]

    def example(*operands: Any) -> Any:
        return run(schema.operator, operands, attributes, None, deterministic)

    result = torch.vmap(example, tuple(0 if flag else None for flag in is_batched))(*plain)
    return _private.tree_map(lambda x: _private.add_batch_dim(x, 0, level), schema.listed(result))
