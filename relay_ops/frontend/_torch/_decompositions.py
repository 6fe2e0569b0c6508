"""Rewrites a program in the operators that have converters. This also makes writes functional."""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch.export import ExportedProgram

from ._private import get_decompositions
from ._registry import CONVERTERS

aten = torch.ops.aten

# PyTorch has decompositions for these too, but leaves them out of its default table.
_EXTRA_DECOMPOSITIONS = """_adaptive_avg_pool2d _batch_norm_no_update _native_batch_norm_legit
_native_batch_norm_legit_functional _native_batch_norm_legit_no_training adaptive_max_pool2d addmv
dist elu leaky_relu linalg_vector_norm narrow_copy
native_batch_norm native_dropout native_group_norm native_layer_norm permute_copy tril_indices
triu_indices unbind_copy upsample_bicubic2d upsample_bilinear2d upsample_nearest1d
upsample_nearest2d upsample_nearest3d upsample_trilinear3d _upsample_nearest_exact1d
_upsample_nearest_exact2d _upsample_nearest_exact3d view_copy"""
_OWN_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}


def decomposed(program: ExportedProgram) -> ExportedProgram:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # PyTorch's, about its own internals
        try:
            return program.run_decompositions(dict(_table()))
        except Exception as error:  # of any kind, from inside a decomposition
            cause, _, trace = str(error).partition("While executing")
            where = " ".join(trace.split("Original traceback")[0].split())
            problem = f"PyTorch cannot decompose {where or 'the program'}"
            first_line = cause.strip().partition("\n")[0]
            raise NotImplementedError(f"from_torch: {problem}: {first_line}") from error


@cache
def _table() -> dict[Any, Callable[..., Any]]:
    further = get_decompositions([getattr(aten, name) for name in _EXTRA_DECOMPOSITIONS.split()])
    table = further | torch.export.default_decompositions().materialize() | _OWN_DECOMPOSITIONS
    return {operator: x for operator, x in table.items() if str(operator) not in CONVERTERS}


@cache
def accepted_operators() -> frozenset[str]:
    """The ATen operators that have a converter or a decomposition, for at least one overload."""
    names = map(str, (*CONVERTERS, *_table()))
    return frozenset(name.split(".")[1] for name in names if name.startswith("aten."))


def _decomposes(*operators: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        _OWN_DECOMPOSITIONS.update(dict.fromkeys(operators, function))
        return function

    return register


def _widened(a: torch.Tensor) -> torch.Tensor:
    return a.to(torch.promote_types(a.dtype, torch.float32))


@_decomposes(aten.var_mean.correction)
def _var_mean(
    a: torch.Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    axes, wide = list(dim or range(a.ndim)), _widened(a)
    mean = wide.mean(axes, keepdim=True)
    deviations = wide - mean
    squares = (deviations * deviations).sum(axes, keepdim=keepdim)
    count = math.prod(a.shape[axis] for axis in axes) if a.ndim else 1
    freedom = squares.new_full((), count - (1 if correction is None else correction)).clamp(min=0)
    return (squares / freedom).to(a.dtype), mean.reshape(squares.shape).to(a.dtype)


@_decomposes(aten.var.correction)
def _var(a: torch.Tensor, dim: Any = None, **options: Any) -> torch.Tensor:
    return _var_mean(a, dim, **options)[0]


@_decomposes(aten.median.dim)
def _median(a: torch.Tensor, dim: int, keepdim: bool = False) -> tuple[torch.Tensor, ...]:
    """Returns the median and its position: the lower of the middle two, or the first NaN."""
    rows = torch.atleast_1d(a)
    middle = rows.kthvalue((rows.shape[dim] + 1) // 2, dim, keepdim=True).indices
    has_nan, first_nan = rows.isnan().max(dim, keepdim=True)
    at = torch.where(has_nan, first_nan, middle)
    found = rows.gather(dim, at), at
    return tuple(x if keepdim and a.ndim else x.squeeze(dim) for x in found)


@_decomposes(aten.median.default)
def _median_of_all(a: torch.Tensor) -> torch.Tensor:
    return _median(a.flatten(), 0)[0] if a.numel() else NotImplemented


@_decomposes(aten.bucketize.Tensor)
def _bucketize(a: torch.Tensor, boundaries: torch.Tensor, **options: Any) -> torch.Tensor:
    return torch.searchsorted(boundaries, a, **options)


@_decomposes(aten.round.decimals)
def _round(a: torch.Tensor, *, decimals: int) -> torch.Tensor:
    wide, scale = _widened(a), 10.0 ** abs(decimals)
    rounded = (wide / scale).round() * scale if decimals < 0 else (wide * scale).round() / scale
    return rounded.to(a.dtype)


@_decomposes(aten.max_unpool2d.default, aten.max_unpool3d.default)
def _max_unpool(
    a: torch.Tensor, indices: torch.Tensor, sizes: Sequence[int], *window: Any
) -> torch.Tensor:
    """Scatters within each channel. PyTorch's decomposition lets a bad index reach another one."""
    rank = len(sizes)
    planes = a.new_zeros(*a.shape[:-rank], math.prod(sizes))
    return planes.scatter(-1, indices.flatten(-rank), a.flatten(-rank)).unflatten(-1, sizes)


@_decomposes(aten.multilabel_margin_loss_forward.default)
def _multilabel_margin(
    a: torch.Tensor, labels: torch.Tensor, reduction: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Ends a row's labels at the first -1. PyTorch's decomposition counts the rest as label 0."""
    scores, given = torch.atleast_2d(_widened(a), labels)
    counts = (given == -1).cumsum(1) == 0
    places = torch.where(given == -1, 0, given)
    is_label = torch.zeros_like(places).scatter_add(1, places, counts.long()) > 0
    margins = (1 - scores.gather(1, places)[:, :, None] + scores[:, None]).clamp(min=0)
    terms = torch.where(counts[:, :, None] & ~is_label[:, None], margins, 0)
    losses = (terms.sum((1, 2)) / scores.shape[1]).reshape(a.shape[:-1])
    loss = (losses, losses.mean(), losses.sum())[reduction]  # none, mean or sum
    return loss.to(a.dtype), is_label.to(a.dtype).reshape(labels.shape)


@_decomposes(aten._adaptive_avg_pool3d.default)
def _adaptive_average_3d(a: torch.Tensor, sizes: Sequence[int]) -> torch.Tensor:
    if not all(isinstance(length, int) for length in a.shape[-3:]):
        return NotImplemented  # TVM cannot lower the lengths of the windows
    planes = aten._adaptive_avg_pool2d(_widened(a).flatten(0, -4), sizes[1:]).flatten(-2)
    columns = aten._adaptive_avg_pool2d(planes, [sizes[0], planes.shape[-1]])
    return columns.reshape(*a.shape[:-3], *sizes).to(a.dtype)


@_decomposes(aten._upsample_bilinear2d_aa.default)
def _antialiased(
    a: torch.Tensor, sizes: Sequence[int], align_corners: bool, *scales: float | None
) -> torch.Tensor:
    """Resizes with a triangle filter, which widens as the image shrinks."""
    if not a.is_floating_point():
        return NotImplemented
    result = _widened(a)
    for size, given in zip(sizes[::-1], (*scales, None, None)[1::-1], strict=True):
        length = result.shape[-1]
        scale = 1 / given if given else length / size
        if align_corners:
            scale = (length - 1) / (size - 1) if size > 1 else 0
        reach = max(scale, 1)
        centres = (torch.arange(size, dtype=result.dtype)[:, None] + 0.5) * scale
        taps = (centres - reach + 0.5).long().clamp(min=0) + torch.arange(2 * math.ceil(reach) + 1)
        weights = (1 - (taps - centres + 0.5).abs() / reach).clamp(min=0) * (taps < length)
        terms = result[..., taps.clamp(max=length - 1)] * (weights / weights.sum(1, keepdim=True))
        result = torch.where(weights > 0, terms, 0).sum(-1).transpose(-1, -2)
    return result.to(a.dtype)
