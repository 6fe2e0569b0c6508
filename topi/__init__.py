"""What to compute: indexing operators from `te.Tensor` to `te.Tensor`."""

import sys
from typing import TYPE_CHECKING

from .lazy import lazy_names

if sys.platform != "linux":  # every package imports this one first
    raise ImportError(f"takeput runs only on Linux, and this system is {sys.platform}")

if TYPE_CHECKING:
    from ._operators import (
        embedding_bag,
        expression,
        gather_dot,
        gather_elements,
        gather_nd,
        gather_reduce,
        group,
        index,
        index_add,
        index_copy,
        index_fill,
        index_put,
        index_reduce,
        position,
        put,
        scatter_elements,
        scatter_nd,
        segment_argmax,
        segment_argmin,
        segment_reduce,
        segment_softmax,
        take,
        take_along_axis,
        unravel_index,
    )

__all__ = [
    "embedding_bag",
    "expression",
    "gather_dot",
    "gather_elements",
    "gather_nd",
    "gather_reduce",
    "group",
    "index",
    "index_add",
    "index_copy",
    "index_fill",
    "index_put",
    "index_reduce",
    "position",
    "put",
    "scatter_elements",
    "scatter_nd",
    "segment_argmax",
    "segment_argmin",
    "segment_reduce",
    "segment_softmax",
    "take",
    "take_along_axis",
    "unravel_index",
]

if not TYPE_CHECKING:
    __getattr__ = lazy_names(__name__, {"_operators": __all__})
