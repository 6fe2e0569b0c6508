"""The scatters, and the reductions and gathers by a sorted index (coo) or by pointers (csr)."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from ..arrays import length_from_data
from ._index import ElementIds, in_coo, in_csr, last_axis, scattered, with_length
from ._reductions import extreme, fitting, reduced, written

Function = TypeVar("Function", bound=Callable[..., Any])
_SEGMENT_REDUCTIONS = ("sum", "add", "mean", "min", "max")


def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """Reduce `src` along `dim` into the places that `index` names: sum, mul, mean, min or max."""
    _check(reduce, (*_SEGMENT_REDUCTIONS, "mul"))
    return reduced(scattered(src, index, dim, out, dim_size), src, reduce, out, "floor")


def segment_coo(
    src: Tensor,
    index: Tensor,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """As `scatter` along the last axis of `index`. Here the index need not be sorted."""
    _check(reduce, _SEGMENT_REDUCTIONS)
    return reduced(_coo(src, index, out, dim_size), src, reduce, out)


def segment_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum"
) -> Tensor:
    """Reduce the ranges between the pointers on the last axis of `indptr`. `out` is overwritten."""
    _check(reduce, _SEGMENT_REDUCTIONS)
    return written(reduced(in_csr(src.shape, indptr), src, reduce, None), out)


def gather_coo(src: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    """The slices of `src` that `index` names along its own last axis."""
    dim = last_axis(src.shape, index)
    shape = with_length(src, dim, index.shape[dim])
    return written(in_coo(shape, index, src.shape[dim]).spread(src), out)


def gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Each slice of `src`, repeated over its range of `indptr`."""
    dim = last_axis(src.shape, indptr)
    has_data = src.numel() and indptr.numel()
    length = length_from_data(indptr.max(), "use gather_coo") if has_data else 0
    if not src.shape[dim]:
        return src.clone() if out is None else out
    if src.shape[dim] != indptr.shape[dim] - 1:
        raise ValueError(f"{src.shape[dim]} slices need one more pointer, not {indptr.shape[dim]}")
    if not src.numel():
        return src.reshape(with_length(src, dim, 0)) if out is None else out
    index = in_csr(with_length(src, dim, length if out is None else out.shape[dim]), indptr)
    if out is None or index.mode == "strict":
        return written(index.spread(src), out)
    is_covered = index.ids < index.count
    return out.copy_(fitting(index.spread(src), out).where(is_covered, out))


def _scatter_by(reduce: str) -> Callable[..., Any]:
    def function(
        src: Tensor,
        index: Tensor,
        dim: int = -1,
        out: Tensor | None = None,
        dim_size: int | None = None,
    ) -> Any:
        if reduce in ("min", "max"):
            return extreme(scattered(src, index, dim, out, dim_size), src, reduce, out)
        return scatter(src, index, dim, out, dim_size, reduce)

    return _named(function, "scatter_{}", "scatter", reduce)


def _coo_by(reduce: str) -> Callable[..., Any]:
    def function(
        src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
    ) -> Any:
        if reduce in ("min", "max"):
            return extreme(_coo(src, index, out, dim_size), src, reduce, out)
        return segment_coo(src, index, out, dim_size, reduce)

    return _named(function, "segment_{}_coo", "segment_coo", reduce)


def _csr_by(reduce: str) -> Callable[..., Any]:
    def function(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Any:
        if reduce in ("min", "max"):
            values, positions = extreme(in_csr(src.shape, indptr), src, reduce, None)
            return written(values, out), positions
        return segment_csr(src, indptr, out, reduce)

    return _named(function, "segment_{}_csr", "segment_csr", reduce)


def _named(function: Function, pattern: str, general: str, reduce: str) -> Function:
    function.__name__ = function.__qualname__ = pattern.format(reduce)
    positions = ", and the position of each winner" if reduce in ("min", "max") else ""
    function.__doc__ = f"`{general}` with `{reduce=}`{positions}."
    return function


def _coo(src: Tensor, index: Tensor, out: Tensor | None, dim_size: int | None) -> ElementIds:
    return scattered(src, index, last_axis(src.shape, index), out, dim_size)


def _check(reduce: str, allowed: tuple[str, ...]) -> None:
    if reduce not in allowed:
        raise ValueError(f"unknown reduce {reduce!r}; use {', '.join(allowed)}")


scatter_sum, scatter_add, scatter_mean, scatter_min, scatter_max, scatter_mul = map(
    _scatter_by, (*_SEGMENT_REDUCTIONS, "mul")
)
segment_sum_coo, segment_add_coo, segment_mean_coo, segment_min_coo, segment_max_coo = map(
    _coo_by, _SEGMENT_REDUCTIONS
)
segment_sum_csr, segment_add_csr, segment_mean_csr, segment_min_csr, segment_max_csr = map(
    _csr_by, _SEGMENT_REDUCTIONS
)
