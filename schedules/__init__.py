"""How to run it: rules that rewrite a PrimFunc for a CPU (`llvm`) or a GPU (`cuda`)."""

from typing import Any

import tvm
from tvm import tirx

from . import _threads, cuda, llvm
from ._targets import resolve_target

__all__ = ["apply", "cuda", "llvm", "resolve_target"]

_threads.configure()


def apply(
    func_or_module: tirx.PrimFunc | tvm.IRModule,
    target: Any,
    *,
    check_indices: bool = True,
    deterministic: bool = False,
    keep_output: bool = False,
) -> tvm.IRModule:
    """A module in which every PrimFunc is scheduled for `target`: "llvm", "cuda" or a Target.

    `check_indices=False` drops the check of `raise`; negative indices still count from the end.
    `deterministic=True` makes float scatters on cuda combine in the sequential order.
    `keep_output=True` leaves the output buffer as it was when the kernel raises.
    """
    resolved = resolve_target(target)
    rules = cuda if resolved.kind.name == "cuda" else llvm
    if isinstance(func_or_module, tirx.PrimFunc):
        module = tvm.IRModule.from_expr(func_or_module)
    else:
        module = func_or_module.clone()
    for name, func in module.functions_items():
        if isinstance(func, tirx.PrimFunc) and not func.attrs.get("tirx.is_scheduled"):
            module[name] = rules.schedule(
                func,
                resolved,
                check_indices=check_indices,
                deterministic=deterministic,
                keep_output=keep_output,
            )
    return module
