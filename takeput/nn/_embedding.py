"""Stand-ins for PyTorch's two embedding modules, with their arguments, errors and state."""

from typing import Any

import torch

from ..arrays import embedding_bag, index_add, index_copy, take
from ..pytorch import sparse_take

_INDEX_TYPES = (torch.int64, torch.int32)


class _BadMember(IndexError, RuntimeError):
    """A bad index. PyTorch's bags raise either base class, depending on the code path."""


class _BadOffsets(ValueError, RuntimeError):
    """Bad offsets. Our operator raises ValueError for them, and PyTorch's RuntimeError."""


class Embedding(torch.nn.Embedding):
    """`torch.nn.Embedding`, on our kernels."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        _check_indices("indices", input)
        weight, padding = _prepared(self, input), self.padding_idx
        learns = weight.requires_grad and torch.is_grad_enabled()
        if learns and self.sparse:
            return sparse_take(weight, input, 0, "strict", 0, None, padding)
        rows = take(weight, input, 0, "strict")
        if learns and padding is not None:
            return torch.where((input == padding)[..., None], rows.detach(), rows)
        return rows


class EmbeddingBag(torch.nn.EmbeddingBag):
    """`torch.nn.EmbeddingBag`, on our kernels."""

    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        weights, has_last_offset = per_sample_weights, self.include_last_offset
        self._check_options(input, weights)
        if input.is_nested and input.dim() == 2:
            input, offsets, has_last_offset = input.values(), input.offsets(), True
            weights = None if weights is None else weights.values()
        _check_bags(input, offsets)
        try:
            return embedding_bag(
                _prepared(self, input),
                input,
                offsets,
                self.mode,
                weights,
                "strict",
                padding_idx=self.padding_idx,
                include_last_offset=has_last_offset,
                sparse=self.sparse,
            )
        except IndexError as error:
            raise _BadMember(*error.args) from None
        except ValueError as error:
            raise _BadOffsets(*error.args) from None

    def _check_options(self, input: torch.Tensor, weights: torch.Tensor | None) -> None:
        if self.mode not in ("sum", "mean", "max"):
            raise ValueError("mode has to be one of sum, mean or max")
        if self.mode == "max" and self.scale_grad_by_freq:
            raise ValueError("max mode does not support scaling the gradient by the frequency")
        if self.mode == "max" and self.sparse:
            raise ValueError("max mode does not support sparse weights")
        if weights is None:
            return
        if weights.shape != input.shape:
            shapes = f"{tuple(weights.shape)}, not {tuple(input.shape)}"
            raise ValueError(f"per_sample_weights must have the same shape as the input: {shapes}")
        if self.mode != "sum":
            message = f"per_sample_weights is only supported for mode='sum', not {self.mode!r}"
            raise NotImplementedError(message)
        if weights.dtype != self.weight.dtype:
            message = f"per_sample_weights must have type {self.weight.dtype}, not {weights.dtype}"
            raise RuntimeError(message)


def _check_indices(name: str, indices: torch.Tensor) -> None:
    if not isinstance(indices, torch.Tensor):
        raise TypeError(f"{name} must be a Tensor, not {type(indices).__name__}")
    if indices.dtype not in _INDEX_TYPES:
        raise RuntimeError(f"{name} must have one of the types Long and Int, not {indices.dtype}")


def _check_bags(input: torch.Tensor, offsets: torch.Tensor | None) -> None:
    if input.dim() not in (1, 2):
        raise ValueError(f"input has to be 1D or 2D Tensor, but has dimension {input.dim()}")
    if input.dim() == 2 and offsets is not None:
        raise ValueError("if input is 2D, then offsets has to be None")
    if input.dim() == 1 and (offsets is None or offsets.dim() != 1):
        raise ValueError("offsets has to be a 1D Tensor")
    if input.is_floating_point():
        _check_indices("input", input)
    if offsets is not None:
        _check_indices("offsets", offsets)
        # Like PyTorch, skip this check on a GPU, where it would synchronise.
        if offsets.is_cpu and not torch.compiler.is_compiling() and len(offsets) and offsets[0]:
            raise RuntimeError(f"offsets[0] has to be 0, not {int(offsets[0])}")


def _prepared(module: Any, indices: torch.Tensor) -> torch.Tensor:
    """Returns the module's weight, with `max_norm` and `scale_grad_by_freq` applied."""
    weight = module.weight
    if module.max_norm is not None:
        _limit_norms(weight, indices, module.max_norm, module.norm_type)
    if module.scale_grad_by_freq and weight.requires_grad and torch.is_grad_enabled():
        if module.sparse:
            raise RuntimeError("scale_grad_by_freq is not supported with sparse gradients")
        return _with_gradient_over_counts(weight, indices)
    return weight


@torch.compiler.disable  # a graph would drop the hook
def _with_gradient_over_counts(weight: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    zeros = indices.new_zeros(len(weight), dtype=torch.int64)
    counts = index_add(zeros, 0, indices.reshape(-1), 1, mode="skip").clamp_(min=1)
    weight = weight.view_as(weight)
    weight.register_hook(lambda gradient: gradient / counts[:, None])
    return weight


@torch.compiler.disable  # a graph that writes to a detached weight gives the weight no gradient
def _limit_norms(weight: torch.Tensor, indices: torch.Tensor, limit: float, order: float) -> None:
    table, used = weight.detach(), indices.unique()
    rows = take(table, used, 0, "strict")
    norms = torch.linalg.vector_norm(rows, order, dim=1, keepdim=True)
    limited = torch.where(norms > limit, rows * (limit / (norms + 1e-7)), rows)
    index_copy(table, 0, used, limited, "strict", out=table)
