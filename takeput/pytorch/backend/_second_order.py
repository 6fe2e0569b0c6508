"""Runs a graph whose gradient will be differentiated again, fused in every pass.

The forward pass is one autograd node, and the gradient is another. The gradient's node hands its
incoming gradients to the forward node, so that the last backward pass runs once for both. Any other
use replays the graph unfused.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.fx import GraphModule

from .. import private
from ._log import log
from ._phases import Values
from ._region import Cutoffs
from ._replay import (
    Alias,
    Gradients,
    Modes,
    RandomStates,
    needs_gradient,
    pulled_back,
    random_states,
)
from ._twice_traced import GradientRequest, TwiceTraced

_MAX_PATTERNS = 4


class _Replayable(Protocol):
    unfused: Callable[..., Any]
    modes: Modes
    is_random: bool


class SecondOrder:
    """Traces and runs one graph for second derivatives.

    `module` is Dynamo's graph, after the back end's rewrites.
    """

    def __init__(self, module: GraphModule, limits: Cutoffs) -> None:
        self._module, self._limits = module, limits
        self._expected: GradientRequest | None = None
        self._traced: dict[GradientRequest, TwiceTraced | None] = {}

    def expect(self, pattern: GradientRequest | None) -> None:
        """Sets the kind of `create_graph=True` pass that later calls prepare for, if any."""
        self._expected = pattern

    def run(self, graph: _Replayable, inputs: Sequence[Any]) -> Any:
        """Runs a call in phases and returns its results, or None if it should run as usual."""
        if (pattern := self._expected) is None or not pattern.seeded or not pattern.wanted:
            return None
        if pattern not in self._traced and len(self._traced) < _MAX_PATTERNS:
            self._traced[pattern] = self._trace(pattern, graph.modes)
        if (traced := self._traced.get(pattern)) is None or not traced.serves(inputs):
            return None
        call = _PhasedCall(self, graph, traced, random_states(inputs) if graph.is_random else {})
        call.originals = {
            k: (x.detach(), private.version_of(x))
            for k, x in enumerate(inputs)
            if needs_gradient(x)
        }
        # The caller may write to an input before the last pass, as it may in eager.
        copies = [x.clone() if isinstance(x, Tensor) else x for x in inputs]
        return _ForwardNode.apply(call, *copies)[:-1]

    def _trace(self, pattern: GradientRequest, modes: Modes) -> TwiceTraced | None:
        try:
            return TwiceTraced(self._module, pattern, modes, self._limits)
        except Exception as reason:  # the replay gives PyTorch's own result, or its error
            log.info("left the second derivative to PyTorch, because %s", reason)
            return None


@dataclass
class _PhasedCall:
    owner: SecondOrder
    graph: _Replayable
    traced: TwiceTraced
    random_states: RandomStates
    values: Values = field(default_factory=dict)
    numbers: dict[int, Any] = field(default_factory=dict)  # the inputs that are not tensors
    # Each input that needs a gradient, with its version at the time of the call.
    originals: dict[int, tuple[Tensor, int]] = field(default_factory=dict)
    has_gradient: bool = False
    # The id of the backward pass that last reached `_GradientNode`, and the placeholders for which
    # it supplied gradients.
    brought: tuple[int, set[Any]] | None = None

    def inputs(self, saved: Sequence[Tensor | None]) -> list[Any]:
        return [self.numbers.get(k, x) for k, x in enumerate(saved)]

    def overwritten(self, copies: Sequence[Any]) -> dict[int, Tensor]:
        """Returns the inputs written through `.data`, whose new values eager's backward sees."""
        return {
            k: x
            for k, (x, version) in self.originals.items()
            if private.version_of(x) == version and not torch.equal(x, copies[k])
        }

    def replayed(self, inputs: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Reruns the graph unfused. Returns its inputs, with new autograd nodes, and results."""
        log.info("backward: replayed unfused, because it is not the pass that was expected")
        with self.graph.modes.restored(self.random_states):
            starts = [x.clone() if needs_gradient(x) else x for x in inputs]
            return starts, list(self.graph.unfused(*starts))


class _ForwardNode(torch.autograd.Function):
    """The autograd node of the forward pass.

    Its last result is a token that `_GradientNode` takes, so that node's backward runs first.
    """

    @staticmethod
    def forward(ctx: Any, call: _PhasedCall, *inputs: Any) -> tuple[Any, ...]:
        traced, token = call.traced, torch.zeros((), device="cpu")
        call.values |= zip(traced.inputs, map(_plain, inputs), strict=True)
        call.numbers = {k: x for k, x in enumerate(inputs) if not isinstance(x, Tensor)}
        results = traced.forward(call.values)
        ctx.call, ctx.forms = call, [_form(results[k]) for k in traced.ends]
        ctx.set_materialize_grads(False)
        others = (x for k, x in enumerate(results) if k not in traced.ends)
        ctx.mark_non_differentiable(*(x for x in others if isinstance(x, Tensor)))
        ctx.save_for_backward(token, *(x if isinstance(x, Tensor) else None for x in inputs))
        return *results, token

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Any, ...]:
        call, (token, *saved), given = ctx.call, ctx.saved_tensors, incoming[:-1]
        inputs, brought, call.brought = call.inputs(saved), call.brought, None
        brought = brought[1] if brought and brought[0] == private.current_pass() else None
        is_last = not private.retains_graph()
        if brought is not None and _are_plain(given):
            return None, *_through_both(call, ctx.forms, given, brought, is_last)
        found = _through_forward(call, token, inputs, given)
        if brought is not None:  # only some of this pass's gradients are batched or dual
            nothing = [None] * len(given)
            others = _through_both(call, ctx.forms, nothing, brought, is_last)
            found = [
                y if x is None else x if y is None else x + y
                for x, y in zip(found, others, strict=True)
            ]
        if is_last and not torch.is_grad_enabled():
            call.values.clear()
        return None, *found


class _GradientNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _PhasedCall, token: Tensor, *operands: Any) -> tuple[Any, ...]:
        """Runs the gradient phase. `operands` holds the graph's inputs, and then the seeds."""
        traced = call.traced
        seeds = operands[len(traced.inputs) :]
        call.values |= zip(
            traced.seeds,
            (x.detach().clone(memory_format=torch.contiguous_format) for x in seeds),
            strict=True,
        )
        gradients = traced.gradient(call.values)
        ctx.call, ctx.forms = call, [_form(operands[k]) for k in traced.pattern.wanted]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in operands))
        return tuple(gradients)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Any, ...]:
        call, saved = ctx.call, ctx.saved_tensors
        traced, count = call.traced, len(call.traced.inputs)
        if all(x is None for x in incoming):
            return (None,) * (len(saved) + 2)
        if torch.is_grad_enabled() or not _are_plain(incoming) or not call.values:
            builds_graph, (starts, results) = (
                torch.is_grad_enabled(),
                call.replayed(call.inputs(saved[:count])),
            )
            with torch.enable_grad():
                seeds = [Alias.apply(x) if x.requires_grad else x for x in saved[count:]]
                seeded = [results[k] for k in traced.pattern.seeded]
                first = pulled_back(seeded, seeds, [starts[k] for k in traced.pattern.wanted], True)
            return None, None, *pulled_back(first, incoming, [*starts, *seeds], builds_graph)
        call.brought = (
            private.current_pass(),
            _set_gradients(call, traced.of_gradients, ctx.forms, incoming),
        )
        return None, None, *[None] * count, *traced.to_seeds(call.values)


def _through_forward(
    call: _PhasedCall, token: Tensor, inputs: list[Any], given: Gradients
) -> list[Any]:
    """Returns the gradients of the inputs, given those of the results."""
    seeds = {k: x for k, x in enumerate(given) if x is not None}
    if not seeds:
        return [None] * len(inputs)
    pattern = GradientRequest.of(seeds, [getattr(x, "grad_fn", None) for x in inputs])
    expected, builds_graph = call.traced.pattern, torch.is_grad_enabled()
    fits = pattern == expected if builds_graph else pattern[::2] == expected[::2]
    overwritten = {} if builds_graph else call.overwritten(inputs)
    if fits and not overwritten and call.values and not call.has_gradient and _are_plain(given):
        call.has_gradient = builds_graph
        found = _GradientNode.apply(call, token, *inputs, *seeds.values())
        by_place = dict(zip(expected.wanted, found, strict=True))
        return list(map(by_place.get, range(len(inputs))))
    if not call.has_gradient:
        call.owner.expect(pattern if builds_graph else None)
    starts, results = call.replayed(inputs)
    for k, original in overwritten.items():
        starts[k].data.copy_(original)
    return pulled_back(results, given, starts, builds_graph)


def _through_both(
    call: _PhasedCall, forms: Sequence[Any], given: Gradients, brought: set[Any], is_last: bool
) -> list[Any]:
    traced = call.traced
    brought |= _set_gradients(call, traced.of_results, forms, [given[k] for k in traced.ends])
    found = traced.to_inputs(call.values if is_last else dict(call.values), True)
    return [x if causes & brought else None for x, causes in zip(found, traced.causes, strict=True)]


def _set_gradients(
    call: _PhasedCall, nodes: Sequence[Any], forms: Sequence[Any], gradients: Gradients
) -> set[Any]:
    """Sets each placeholder in `nodes` to its gradient, or to zeros if that is None.

    Returns the placeholders that got a gradient.
    """
    for node, (shape, dtype, device), x in zip(nodes, forms, gradients, strict=True):
        zeros = lambda: torch.zeros(shape, dtype=dtype, device=device)  # noqa: B023, E731
        call.values[node] = zeros() if x is None else x.detach().contiguous()
    return {node for node, x in zip(nodes, gradients, strict=True) if x is not None}


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def _plain(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


def _are_plain(gradients: Gradients) -> bool:
    """Whether a kernel can read these gradients: none is batched, dual or sparse."""
    given = [x for x in gradients if x is not None]
    return private.is_eager() and not any(
        private.is_legacy_batched(x) or x.is_sparse for x in given
    )
