"""Whole models. Loading one and calling it import no compiler."""

from typing import TYPE_CHECKING

from topi.lazy import lazy_names

if TYPE_CHECKING:
    from ._compile import compile, kernel_source
    from ._files import draft_of
    from ._library import read_trailer
    from ._manifest import Manifest, TensorSpec
    from ._model import CompiledModel, load
    from ._onnx_export import index_to_onnx
    from ._sources import SOURCE_SUFFIXES

__all__ = [
    "SOURCE_SUFFIXES",
    "CompiledModel",
    "Manifest",
    "TensorSpec",
    "compile",
    "draft_of",
    "index_to_onnx",
    "kernel_source",
    "load",
    "read_trailer",
]

if not TYPE_CHECKING:
    __getattr__ = lazy_names(
        __name__,
        {
            "_compile": ["compile", "kernel_source"],
            "_files": ["draft_of"],
            "_library": ["read_trailer"],
            "_manifest": ["Manifest", "TensorSpec"],
            "_model": ["CompiledModel", "load"],
            "_onnx_export": ["index_to_onnx"],
            "_sources": ["SOURCE_SUFFIXES"],
        },
    )
