"""PyTorch autograd, in reverse and forward mode, from each plan's own derivative.

The kernel runs first, and its result is attached to the autograd graph afterwards. That lets calls
that need a gradient use the short path too.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from topi.spec import Operator, derivative, derivative_class, is_integer

from .. import runtime
from ..arrays import checked, holder_of, is_same_view, run_unrecorded
from ..runtime import short_path
from . import private
from ._algebra import TensorAlgebra


class Tracking(NamedTuple):
    """What autograd keeps of one kind of call. Operands are named by their positions."""

    operator: Operator
    attributes: tuple[Any, ...]
    deterministic: bool
    inputs: tuple[int, ...]  # the tensors that can have a gradient
    saved: tuple[int, ...]  # the tensors whose values a derivative reads
    shaped: tuple[int, ...]  # the other tensors, of which only the shapes are kept
    saves_result: bool

    @staticmethod
    def of(
        operator: Operator, operands: Sequence[Any], attributes: Sequence[Any], deterministic: bool
    ) -> "Tracking":
        call = checked(operator, operands, attributes)
        roles = operator.roles_of(len(operands))
        read, reads_result = derivative_class(call.plan).reads(call)
        tensors = [k for k, x in enumerate(operands) if isinstance(x, torch.Tensor)]
        is_constant = is_integer(call.plan.results[0].dtype)
        return Tracking(
            operator,
            tuple(call.attributes.values()),
            bool(deterministic),
            tuple(k for k in tensors if roles[k].holds_elements and not is_constant),
            tuple(k for k in tensors if read[k]),
            tuple(k for k in tensors if not read[k]),
            reads_result,
        )


def run_tracked(
    operator: Operator,
    operands: tuple[Any, ...],
    attributes: tuple[Any, ...],
    out: torch.Tensor | None,
    deterministic: bool,
) -> Any:
    """Runs an eager call on plain tensors and records it for autograd, without the dispatcher."""
    tracking, data = Tracking.of(operator, operands, attributes, deterministic), operands[0]
    if out is not None:
        if not is_same_view(holder_of(data), out, data):
            message = "with a gradient, out can only be the array that is updated"
            raise ValueError(f"{operator.name}: {message}")
        operands = out, *operands[1:]
    call = operator, operands, attributes, out, deterministic
    if out is None:
        function = attacher(tracking)
        with torch.no_grad():
            result = run_unrecorded(*call)
        short_path.remember_autograd(runtime.kernels.recipes, function, *call)
        return function(operands, result)
    function = _in_place(tracking, attributes)
    result = function(operands, None)
    short_path.remember_autograd(runtime.kernels.recipes, function, *call)
    return result


def _in_place(tracking: Tracking, attributes: tuple[Any, ...]) -> Callable[[Any, None], Any]:
    operator, attach = tracking.operator, attacher(tracking, in_place=True)

    def write(operands: tuple[Any, ...], _: None) -> Any:
        data = operands[0]
        base = data if private.base_of(data) is None else private.base_of(data)
        if base.is_leaf and base.requires_grad:  # PyTorch would raise only after the write
            message = "a leaf that needs a gradient cannot be written in place"
            raise RuntimeError(f"{operator.name}: {message}")
        before = (data.clone(), *operands[1:]) if 0 in tracking.saved else operands
        private.set_grad_enabled(False)
        try:
            run_unrecorded(operator, operands, attributes, data, tracking.deterministic)
        finally:
            private.set_grad_enabled(True)
        return attach(before, data)

    return write


@cache
def attacher(
    tracking: Tracking,
    in_place: bool = False,
    both_modes: bool = False,
    under_transform: bool = False,
) -> Callable[[Sequence[Any], Any], Any]:
    """Returns a function `(operands, result)` that attaches the result to the autograd graph."""
    operator, attributes, deterministic, inputs, saved, shaped, saves_result = tracking
    if not inputs:
        return lambda operands, result: result

    def forward(ctx: Any, *arguments: Any) -> Any:
        operands, result = arguments[-1]
        ctx.notes = notes = list(operands)
        kept = [result] if saves_result else []
        for k in saved:
            kept.append(notes[k])
            notes[k] = None
        for k in shaped:
            notes[k] = notes[k].shape, notes[k].dtype
        ctx.to_save = tuple(kept)  # does what `save_for_backward` does, without the call's cost
        if in_place:
            ctx.mark_dirty(result)
        if both_modes:
            ctx.save_for_forward(*kept)
            ctx.set_materialize_grads(False)
        return result

    def derivative_at(ctx: Any, kept: Sequence[Any], like: torch.Tensor) -> Any:
        runtime.use_openmp_threads()  # a derivative alternates with PyTorch's own operators
        operands = list(ctx.notes)
        for k, tensor in zip(saved, kept[saves_result:], strict=True):
            operands[k] = tensor
        for k in shaped:
            shape, dtype = operands[k]
            operands[k] = torch.empty((), dtype=dtype, device=like.device).expand(shape)
        ops = TensorAlgebra(like.device, deterministic)
        call = checked(operator, operands, attributes)
        return derivative(ops, call, kept[0] if saves_result else None)

    def backward(ctx: Any, incoming: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if incoming is None:
            return (None,) * (len(inputs) + 1)
        of_call = derivative_at(ctx, ctx.saved_tensors, incoming)
        operands = [of_call.call.operands[k] for k in inputs]
        wanted = [x for x, needed in zip(operands, ctx.needs_input_grad, strict=False) if needed]
        found = of_call.gradients(incoming, wanted)
        return *(found.get(x) if x in wanted else None for x in operands), None

    def jvp(ctx: Any, *tangents: torch.Tensor | None) -> torch.Tensor:
        given = {k: x for k, x in zip(inputs, tangents, strict=False) if x is not None}
        # Autograd turns forward mode off here, which would hide this call from an outer jvp.
        with private.forward_grad_enabled(True):
            primals = [_primal(x) for x in ctx.saved_tensors]
            of_call = derivative_at(ctx, primals, next(iter(given.values())))
            return of_call.tangent({of_call.call.operands[k]: x for k, x in given.items()})

    methods = {x.__name__: staticmethod(x) for x in (forward, backward, jvp)}
    name = operator.name.title().replace("_", "")
    apply = private.autograd_function(name, methods, under_transform)
    if inputs == (0,) and not in_place:
        return lambda operands, result: apply(operands[0], (operands, result))
    others = inputs[1:]
    return lambda operands, result: apply(
        result if in_place else operands[0], *map(operands.__getitem__, others), (operands, result)
    )


def _primal(tensor: torch.Tensor) -> torch.Tensor:
    return forward_ad.unpack_dual(tensor).primal if tensor.is_floating_point() else tensor
