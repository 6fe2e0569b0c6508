"""Stand-ins for PyTorch's quantised embeddings, which `torch.export` cannot trace."""

from typing import Any

import torch

from topi import spec

from ..arrays import run


def replace_quantized(model: torch.nn.Module) -> torch.nn.Module:
    """`model`, with each `torch.ao.nn.quantized.Embedding` and `EmbeddingBag` replaced in place.

    The new modules hold the same codes, run on our kernels, and can be exported and compiled.
    """
    theirs = torch.ao.nn.quantized
    if isinstance(model, theirs.Embedding):
        return (_Bags if isinstance(model, theirs.EmbeddingBag) else _Rows)(model)
    for name, child in model.named_children():
        setattr(model, name, replace_quantized(child))
    return model


class _Rows(torch.nn.Module):
    def __init__(self, source: Any) -> None:
        super().__init__()
        weight = source.weight()
        (rows, width), bits = weight.shape, 4 if weight.dtype == torch.quint4x2 else 8
        scales = weight.q_per_channel_scales().float()[:, None]
        biases = -scales * weight.q_per_channel_zero_points().float()[:, None]
        # The type in which PyTorch's packed rows hold scales and biases.
        stored = torch.float16 if bits == 4 else torch.float32
        self._form = bits, width, width
        self.register_buffer("codes", weight.int_repr().reshape(rows, -1))
        self.register_buffer("scales", scales.to(stored).float())
        self.register_buffer("biases", biases.to(stored).float())

    def forward(self, indices: torch.Tensor) -> torch.Tensor:
        operands = self.scales, self.codes, indices, self.biases, None, None
        return run(spec.quantized_take, operands, (*self._form, "strict"))


class _Bags(_Rows):
    def __init__(self, source: Any) -> None:
        super().__init__(source)
        self._has_last_offset = source.include_last_offset

    def forward(
        self,
        indices: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Sums each bag, as PyTorch's module does whatever its `mode`."""
        operands = self.scales, self.codes, indices, self.biases, None, offsets, per_sample_weights
        options = "sum", "strict", None, self._has_last_offset
        return run(spec.quantized_bag, operands, self._form + options)
