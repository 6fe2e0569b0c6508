"""Graph operators in TVM's registry, called as Relay called them, and `build` to compile them."""

from . import frontend
from ._attrs import TakeAttrs
from ._build import build
from ._keys import index, index_put
from ._operators import (
    embedding_bag,
    gather_elements,
    gather_nd,
    index_add,
    index_copy,
    index_fill,
    index_reduce,
    put,
    scatter_elements,
    scatter_nd,
    take,
    take_along_axis,
)

__all__ = [
    "TakeAttrs",
    "build",
    "embedding_bag",
    "frontend",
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
]
