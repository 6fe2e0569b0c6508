"""Schedules: rules that rewrite a PrimFunc's loops for a CPU (`llvm`) or a GPU (`cuda`)."""

from typing import TYPE_CHECKING

from topi.lazy import lazy_names

if TYPE_CHECKING:
    from . import cuda, llvm
    from ._apply import apply
    from ._targets import TargetLike, resolve_target

__all__ = ["apply", "cuda", "llvm", "resolve_target"]

if not TYPE_CHECKING:
    __getattr__ = lazy_names(
        __name__,
        {
            "_apply": ["apply"],
            "_targets": ["TargetLike", "resolve_target"],
            "cuda": ["cuda"],
            "llvm": ["llvm"],
        },
    )
