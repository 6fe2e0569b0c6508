"""Helpers for running a call of a graph again during a backward pass."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

Gradients = Sequence[Tensor | None]
RandomStates = Mapping[torch.Generator, Tensor]


class Modes(NamedTuple):
    grad_enabled: bool
    autocast: list[tuple[str, torch.dtype, bool]]

    @staticmethod
    def now() -> "Modes":
        casts = [
            (x, torch.get_autocast_dtype(x), torch.is_autocast_enabled(x)) for x in ("cpu", "cuda")
        ]
        return Modes(torch.is_grad_enabled(), casts)

    @contextmanager
    def restored(self, states: RandomStates) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.grad_enabled))
            for state in self.autocast:
                stack.enter_context(torch.autocast(*state))
            for generator, random_state in states.items():
                stack.callback(generator.set_state, generator.get_state())
                generator.set_state(random_state)
            yield


class Alias(torch.autograd.Function):
    """An identity that shares a tensor's memory and its autograd history so far.

    Unlike a view, the alias does not refer to the tensor, whose later history may refer to the
    alias and so form a cycle.
    """

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, incoming: Tensor | None) -> Tensor | None:
        return incoming


def random_states(inputs: Sequence[Any]) -> RandomStates:
    gpus = {x.device.index for x in inputs if isinstance(x, Tensor) and x.is_cuda}
    generators = [torch.default_generator, *(torch.cuda.default_generators[k] for k in gpus)]
    return {generator: generator.get_state() for generator in generators}


def needs_gradient(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def pulled_back(
    results: Sequence[Any], given: Gradients, starts: Sequence[Any], create_graph: bool
) -> list[Any]:
    """As `autograd.grad`, but skips results that have or are given no gradient.

    Returns None for each of `starts` that needs or receives no gradient.
    """
    pairs = [
        (x, y) for x, y in zip(results, given, strict=True) if needs_gradient(x) and y is not None
    ]
    tracked = [x for x in starts if needs_gradient(x)]
    if not pairs or not tracked:
        return [None] * len(starts)
    ends, seeds = zip(*pairs, strict=True)
    found = iter(torch.autograd.grad(ends, tracked, seeds, True, create_graph, allow_unused=True))
    return [next(found) if needs_gradient(x) else None for x in starts]
