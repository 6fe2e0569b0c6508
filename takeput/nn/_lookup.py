"""A lookup in the packed tables, as autograd sees it."""

from typing import TYPE_CHECKING, Any

import torch
from torch.autograd.function import once_differentiable

from topi import spec

from ..arrays import embedding_bag, run
from ..pytorch.backward_pass import Request, request_for
from ._gradient import Gradient
from ._routes import Route
from ._step import add_to_step

if TYPE_CHECKING:
    from ._tables import EmbeddingTables


class TableLookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, module: "EmbeddingTables", route: Route, weights: Any, *tables: torch.Tensor
    ) -> torch.Tensor:
        ctx.module, ctx.route, ctx.trains = module, route, module.training
        # Saving the tables makes autograd refuse the weights' gradient if they have changed since.
        ctx.save_for_backward(route.rows, *(tables if route.weights_learn else ()))
        bags = route.rows, route.offsets, "sum", route.weights, "strict"
        return route.collect(
            embedding_bag(module._table, *bags, include_last_offset=True, deterministic=True)
        )

    @staticmethod
    def backward(ctx: Any, incoming: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, None, *_gradients(ctx, incoming, *ctx.saved_tensors)


@once_differentiable
def _gradients(
    ctx: Any, incoming: torch.Tensor, rows: torch.Tensor, *tables: torch.Tensor
) -> tuple[torch.Tensor | None, ...]:
    """Returns the gradients of the weights and of each table.

    `tables` is passed only so that `once_differentiable` makes a second derivative an error.
    """
    module, route, learning = ctx.module, ctx.route, ctx.needs_input_grad[3:]
    requests = [request_for(node) for node, _ in ctx.next_functions[-len(learning) :]]
    returns_gradients = module.optimizer is None or Request.RETURN in requests
    scale = 1 if returns_gradients or module.grad_scaler is None else module.grad_scaler.get_scale()
    # Unscale before the exchange, since the ranks' scales may differ.
    unscaled = incoming if scale == 1 else incoming / scale
    values = route.spread(unscaled.detach().contiguous().view(-1, module.dim))
    gradient, of_weights = Gradient(rows, route.sources, route.weights, values), None
    if route.weights_learn:
        operands = spec.gather_dot.split(module._table, rows, values, route.sources)
        of_weights = route.to_caller(run(spec.gather_dot, *operands))
        of_weights = of_weights if scale == 1 else of_weights * scale
    if returns_gradients:
        return of_weights, *gradient.only(learning, module._shards).for_each_table(module._shards)
    if ctx.trains and any(learning):
        add_to_step(module, gradient, [x is Request.ACCUMULATE for x in requests])
    return of_weights, *(None for _ in learning)
