"""Safe, deterministic and fast indexing on NumPy arrays and PyTorch tensors, and in models.

Names load on first use, so a program pays only for the parts that it calls.
"""

from typing import TYPE_CHECKING

from topi.lazy import lazy_names

if TYPE_CHECKING:
    from . import nn as nn
    from .arrays import (
        Segments,
        embedding_bag,
        expression,
        gather_dot,
        gather_elements,
        gather_nd,
        gather_reduce,
        index,
        index_add,
        index_copy,
        index_fill,
        index_put,
        index_reduce,
        put,
        put_,
        scatter_elements,
        scatter_nd,
        segment_argmax,
        segment_argmin,
        segment_reduce,
        segment_softmax,
        take,
        take_along_axis,
    )
    from .models import CompiledModel, compile, index_to_onnx, load
    from .tables import QuantizedTable, load_table, quantize_table

__version__ = "0.2.0"
__all__ = [
    "CompiledModel",
    "QuantizedTable",
    "Segments",
    "compile",
    "embedding_bag",
    "expression",
    "gather_dot",
    "gather_elements",
    "gather_nd",
    "gather_reduce",
    "index",
    "index_add",
    "index_copy",
    "index_fill",
    "index_put",
    "index_reduce",
    "index_to_onnx",
    "load",
    "load_table",
    "put",
    "put_",
    "quantize_table",
    "scatter_elements",
    "scatter_nd",
    "segment_argmax",
    "segment_argmin",
    "segment_reduce",
    "segment_softmax",
    "take",
    "take_along_axis",
]

if not TYPE_CHECKING:
    _MODELS = ["CompiledModel", "compile", "index_to_onnx", "load"]
    _TABLES = ["QuantizedTable", "load_table", "quantize_table"]
    __getattr__ = lazy_names(
        __name__, {"models": _MODELS, "tables": _TABLES, "nn": ["nn"], "arrays": __all__}
    )


def __dir__() -> list[str]:
    return __all__
