"""Safe, deterministic and fast indexing on NumPy arrays and PyTorch tensors, and in models.

Names load on first use: importing TVM takes a second, and imports PyTorch wherever it finds it.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._compile import compile
    from ._keys import index, index_put
    from ._model import CompiledModel, load
    from ._onnx_export import index_to_onnx
    from ._operators import (
        embedding_bag,
        gather_elements,
        gather_nd,
        index_add,
        index_copy,
        index_fill,
        index_reduce,
        put,
        put_,
        scatter_elements,
        scatter_nd,
        take,
        take_along_axis,
    )

__version__ = "0.1.0"
__all__ = [
    "CompiledModel",
    "compile",
    "embedding_bag",
    "gather_elements",
    "gather_nd",
    "index",
    "index_add",
    "index_copy",
    "index_fill",
    "index_put",
    "index_reduce",
    "index_to_onnx",
    "load",
    "put",
    "put_",
    "scatter_elements",
    "scatter_nd",
    "take",
    "take_along_axis",
]

_HOMES = {
    "CompiledModel": "_model",
    "compile": "_compile",
    "index": "_keys",
    "index_put": "_keys",
    "index_to_onnx": "_onnx_export",
    "load": "_model",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'takeput' has no attribute {name!r}")
    home = import_module(f".{_HOMES.get(name, '_operators')}", __name__)
    globals()[name] = getattr(home, name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
