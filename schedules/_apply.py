"""Schedules every function of a module."""

import tvm
from tvm import tirx

from . import cuda, llvm
from ._targets import TargetLike, resolve_target
from .analysis import Options
from .machine import configure_tvm_threads
from .thresholds import Thresholds


def apply(
    func_or_module: tirx.PrimFunc | tvm.IRModule,
    target: TargetLike,
    *,
    check_indices: bool = True,
    deterministic: bool = False,
    keep_output: bool = False,
    thresholds: Thresholds | None = None,
) -> tvm.IRModule:
    """A module in which every PrimFunc is scheduled for `target`: "llvm", "cuda" or a Target.

    `check_indices=False` drops the checks of `raise` and `strict`, and a negative index then
    counts from the end.
    `deterministic=True` makes float scatters on cuda combine in the sequential order.
    `keep_output=True` leaves the output buffer as it was when the kernel raises.
    `thresholds` are this machine's unless given.
    """
    configure_tvm_threads()
    thresholds = thresholds or Thresholds.for_this_machine()
    options = Options(check_indices, deterministic, keep_output, thresholds)
    return schedule_module(func_or_module, target, options)


def schedule_module(
    func_or_module: tirx.PrimFunc | tvm.IRModule, target: TargetLike, options: Options
) -> tvm.IRModule:
    """`apply`, without setting up TVM's thread pool."""
    resolved = resolve_target(target)
    if isinstance(func_or_module, tirx.PrimFunc):
        module = tvm.IRModule.from_expr(func_or_module)
    else:
        module = func_or_module.clone()
    for name, func in module.functions_items():
        if isinstance(func, tirx.PrimFunc) and not func.attrs.get("tirx.is_scheduled"):
            if resolved.kind.name == "cuda":
                module[name] = cuda.schedule_function(func, resolved, options)
            else:
                module[name] = llvm.schedule_function(func, resolved, options, name.name_hint)
    return module
