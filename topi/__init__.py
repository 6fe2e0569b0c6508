"""What to compute: indexing operators from `te.Tensor` to `te.Tensor`."""

from ._bags import embedding_bag
from ._expr import unravel_index
from ._reads import gather_elements, gather_nd, index, take, take_along_axis
from ._writes import (
    index_add,
    index_copy,
    index_fill,
    index_put,
    index_reduce,
    put,
    scatter_elements,
    scatter_nd,
)

__all__ = [
    "embedding_bag",
    "gather_elements",
    "gather_nd",
    "index",
    "index_add",
    "index_copy",
    "index_fill",
    "index_put",
    "index_reduce",
    "put",
    "scatter_elements",
    "scatter_nd",
    "take",
    "take_along_axis",
    "unravel_index",
]
