"""PyTorch autograd. The backward pass is each plan's own gradient, on our kernels."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from topi._plan import Gradient

from ._dispatch import as_out, plan_of, run
from ._holders import Array, torch_holder
from ._kernels import Operation
from ._operands import VALUE
from ._overlap import is_same_view


def run_tracked(
    operation: Operation,
    operands: Sequence[Array],
    attributes: tuple[Any, ...],
    out: Array | None,
    deterministic: bool,
) -> Array:
    name, data = operation.name, operands[0]
    if out is not None:
        if not is_same_view(torch_holder(), as_out(name, torch_holder(), out, data), data):
            raise ValueError(f"{name}: with a gradient, out can only be the array that is updated")
        base = out if out._base is None else out._base
        if base.is_leaf and base.requires_grad:
            raise RuntimeError(f"{name}: a leaf that needs a gradient cannot be written in place")
        operands = [out, *operands[1:]]
    # The data goes first, as autograd requires of a view that is updated in place.
    return _Tracked.apply(*operands, (operation, attributes, out is not None, deterministic))


class _Tracked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Array:
        *operands, (operation, attributes, in_place, deterministic) = arguments
        plan = plan_of(operation, operands, attributes)
        # Most gradients need only the shape of the data, which a write in place replaces.
        data = operands[0]
        if not plan.gradient_reads_data:
            data = data.new_empty(()).expand(data.shape)
        elif in_place:
            data = data.clone()
        result = run(
            operation, operands, attributes, operands[0] if in_place else None, deterministic
        )
        if in_place:
            ctx.mark_dirty(result)
        ctx.save_for_backward(data, *operands[1:])
        ctx.call = operation, attributes, deterministic
        return result

    @staticmethod
    def backward(ctx: Any, incoming: Array) -> tuple[Array | None, ...]:
        operation, attributes, deterministic = ctx.call
        operands = [*ctx.saved_tensors, incoming]
        return tuple(
            run(_gradient(operation, position), operands, attributes, None, deterministic)
            if needed
            else None
            for position, needed in enumerate(ctx.needs_input_grad)
        )


@cache
def _gradient(operation: Operation, position: int) -> Operation:
    count = len(operation.operands)

    def rule(*arguments: Any) -> Gradient:
        operands, incoming, attributes = arguments[:count], arguments[count], arguments[count + 1 :]
        return Gradient(operation.rule(*operands, *attributes), operands[position], incoming)

    return Operation(operation.name, operation.operands | {f"gradient_{count}": VALUE}, rule)
