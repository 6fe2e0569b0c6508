"""The reductions, with torch_scatter's conventions: the values in `out` take part in them."""

import math

import torch
from torch import Tensor

from takeput import arrays

from ._index import ElementIds, is_traced


def reduced(
    index: ElementIds, src: Tensor, reduce: str, out: Tensor | None, rounding: str = "trunc"
) -> Tensor:
    """Reduces `src` by segment, into `out` if given. `rounding` applies to a mean of integers."""
    if reduce in ("min", "max"):
        return extreme(index, src, reduce, out)[0]
    if reduce == "mean" and out is None and src.is_floating_point():
        return index.reduce(src, "mean")
    # In torch_scatter, the product of a tensor with no elements is 0.
    multiplies = reduce == "mul" and (out is not None or src.numel() > 0)
    result = index.reduce(src, "mul" if multiplies else "sum")
    if out is not None:
        result = (out.mul_ if multiplies else out.add_)(fitting(result, out))
    if reduce != "mean":
        return result
    sizes = index.sizes().clamp_min(1)
    if src.is_floating_point():
        return result.div_(sizes.to(torch.promote_types(src.dtype, torch.float32)))
    return result.div_(sizes, rounding_mode=rounding)


def extreme(
    index: ElementIds, src: Tensor, reduce: str, out: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns each segment's winner (its first maximum or minimum) and the winner's position.

    The winner gets all the gradient. It must beat `out`, or else the type's worst finite value, so
    a NaN never wins. With no winner the position is the length of the axis.
    """
    limits = (torch.finfo if src.is_floating_point() else torch.iinfo)(src.dtype)
    is_max = reduce == "max"

    def winners(keys: Tensor) -> tuple[Tensor, Tensor]:
        positions = index.first_winners(keys.detach(), reduce)
        return arrays.gather_elements(keys, positions, index.dim, "skip"), positions

    def without_nans() -> Tensor:
        worst = -math.inf if is_max else math.inf
        return src.masked_fill(src.isnan(), worst) if src.is_floating_point() else src

    if is_traced(src):
        values, positions = winners(without_nans())
    else:
        values, positions = winners(src)
        if values.isnan().any():  # a rare second pass costs less than a copy of every source
            values, positions = winners(without_nans())
    if out is not None:
        fitting(values, out)
    rival = (limits.min if is_max else limits.max) if out is None else out
    won = (values > rival if is_max else values < rival) & (index.sizes() > 0)
    values = torch.where(won, values, 0 if out is None else out)
    return written(values, out), torch.where(won, positions, src.shape[index.dim])


def written(result: Tensor, out: Tensor | None) -> Tensor:
    return result if out is None else out.copy_(fitting(result, out))


def fitting(result: Tensor, out: Tensor) -> Tensor:
    if (result.shape, result.dtype) != (out.shape, out.dtype):
        wanted, given = (f"{x.dtype} of shape {tuple(x.shape)}" for x in (result, out))
        raise ValueError(f"out must be {wanted}, not {given}")
    return result
