"""How an index lines up with its source."""

from torch import Tensor

__all__ = ["broadcast"]


def broadcast(src: Tensor, other: Tensor, dim: int) -> Tensor:
    """Expands `src` to the shape of `other`. A vector lies along `dim`; others on leading axes."""
    before = (dim + other.ndim if dim < 0 else dim) if src.ndim == 1 else 0
    after = other.ndim - before - src.ndim
    return src.reshape((*[1] * before, *src.shape, *[1] * after)).expand(other.shape)
