"""The functions that are made of several scatters."""

import math

import torch
from torch import Tensor

# Absolute, as this module is also imported under the name `torch_scatter.composite`.
from takeput.torch_scatter._index import ElementIds, scattered
from takeput.torch_scatter._reductions import fitting, reduced, written

__all__ = ["scatter_log_softmax", "scatter_logsumexp", "scatter_softmax", "scatter_std"]

_STD_EPSILON = 1e-6  # torch_scatter adds this to the divisor


def scatter_softmax(
    src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None
) -> Tensor:
    """A softmax among the elements that share an index."""
    return _of_floats("scatter_softmax", src, index, dim, None, dim_size).softmax(src)


def scatter_log_softmax(
    src: Tensor, index: Tensor, dim: int = -1, eps: float = 1e-12, dim_size: int | None = None
) -> Tensor:
    """The logarithm of `scatter_softmax`, with `eps` added to each sum."""
    segments = _of_floats("scatter_log_softmax", src, index, dim, None, dim_size)
    shifted = segments.shifted(src)
    totals = segments.reduce(shifted.exp(), "sum").clamp_min(0.5)  # 0 or at least 1
    return shifted - segments.spread((totals + eps).log())


def scatter_logsumexp(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    eps: float = 1e-12,
) -> Tensor:
    """`log(sum(exp(src)))` of each segment, with `out` as one more term.

    An empty segment gives 0, or keeps what `out` holds.
    """
    segments = _of_floats("scatter_logsumexp", src, index, dim, out, dim_size)
    src = src.masked_fill(src.isnan(), -math.inf)
    peaks = segments.reduce(src.detach(), "max")
    if out is not None:
        peaks = fitting(peaks, out).maximum(out.detach())
    totals = segments.reduce(_powers(src, segments.spread(peaks)), "sum")
    if out is not None:
        totals = totals + _powers(out, peaks)
    result = (totals.clamp_min(0.5) + eps).log() + peaks  # a total is 0 or at least 1
    return written(torch.where(segments.sizes() > 0, result, 0 if out is None else out), out)


def scatter_std(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    unbiased: bool = True,
) -> Tensor:
    """Each segment's standard deviation. `out` is left holding the sums of squares."""
    segments = scattered(src, index, dim, out, dim_size)
    src = src if src.is_floating_point() else src.to(torch.get_default_dtype())
    deviations = src - segments.spread(segments.reduce(src, "mean"))
    squares = reduced(segments, deviations * deviations, "sum", out)
    freedom = (segments.sizes() - int(unbiased)).clamp_min(1)
    wide = torch.promote_types(src.dtype, torch.float32)
    return (squares / (freedom.to(wide) + _STD_EPSILON)).sqrt().to(src.dtype)


def _powers(terms: Tensor, peaks: Tensor) -> Tensor:
    """`exp(terms - peaks)`. It is 0 where the peak is not finite, as that peak is the result."""
    return (terms - peaks).masked_fill(~peaks.isfinite(), -math.inf).exp()


def _of_floats(
    name: str, src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None
) -> ElementIds:
    if not src.is_floating_point():
        raise ValueError(f"{name}: src must have a floating type, not {src.dtype}")
    return scattered(src, index, dim, out, dim_size)
