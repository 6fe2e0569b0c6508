"""From a Relax module to an executable, with our operators fused and everything scheduled.

`build` is public. The rest is an interface between our packages, and may change.
"""

import tvm
from tvm import relax
from tvm.relax.backend.cpu_generic import pipeline as generic_pipeline

import schedules
from schedules.kernels import PIPELINE, Options, compiling_for, schedule_module
from schedules.machine import configure_tvm_threads
from topi.tir import collect, is_call

from . import transform
from ._kernels import PREFIX
from ._signature import DEFAULTS, DETERMINISTIC, FIRST_STATE, OUTPUT_NAMES, STATE, UNDO
from .transform.internal import (
    MATMUL,
    fold_constants,
    gather_checks,
    keep_state,
    legalize_products,
    make_views,
    pack_weights,
    view_empty_constants,
)

__all__ = [
    "DEFAULTS",
    "OUTPUT_NAMES",
    "PREFIX",
    "STATE",
    "build",
    "keep_state",
    "kernel_names",
    "link",
    "lower",
]


def build(
    module: tvm.IRModule,
    target: schedules.TargetLike = "llvm",
    *,
    check_indices: bool = True,
    deterministic: bool = False,
) -> tvm.runtime.Executable:
    """An Executable for `relax.VirtualMachine`. The options are those of `schedules.apply`."""
    configure_tvm_threads()
    target = schedules.resolve_target(target)
    scheduled = lower(module, target, check_indices=check_indices, deterministic=deterministic)
    return link(scheduled, target)


def lower(
    module: tvm.IRModule,
    target: tvm.target.Target,
    *,
    check_indices: bool = True,
    deterministic: bool = False,
) -> tvm.IRModule:
    """Legalises, fuses and schedules `module`, and returns it as a graph of kernels."""
    deterministic = deterministic or any(
        DETERMINISTIC in f.attrs for f in module.functions.values()
    )
    passes, on_cpu = relax.transform, target.kind.name == "llvm"
    steps = [
        transform.NameLengths(),
        passes.ConvertToDataflow(1),
        passes.DecomposeOpsForInference(),
        relax.backend.DispatchSampling(),
        *([pack_weights] if on_cpu else []),
        transform.LegalizeOps([MATMUL] if on_cpu else []),
        passes.CanonicalizeBindings(),
        passes.DeadCodeElimination(),  # so that an unused dequantised table is not folded
        fold_constants,
        *([legalize_products()] if on_cpu else []),
        passes.DeadCodeElimination(),
        make_views(after_fusion=False),
        transform.FuseKernels(),
        make_views(after_fusion=True),
        transform.WriteInPlace(),
        view_empty_constants,
    ]
    with target:
        for step in steps:
            module = step(module)
    return schedule_module(module, target, Options(check_indices, deterministic, defer_checks=True))


def link(scheduled: tvm.IRModule, target: tvm.target.Target) -> tvm.runtime.Executable:
    finish = tvm.transform.Sequential(
        [
            relax.transform.ToNonDataflow(),
            relax.transform.RemovePurityChecking(),
            relax.transform.CallTIRRewrite(),
            *([gather_checks] if target.kind.name == "cuda" else []),
            *generic_pipeline.finalize_passes(target),
        ]
    )
    with compiling_for(target, portable=True):
        return relax.build(scheduled, target, relax_pipeline=finish, tir_pipeline=PIPELINE)


def kernel_names(scheduled: tvm.IRModule) -> list[str]:
    """Returns the name of the kernel of each call in the graph, in order."""
    graphs = (
        f
        for name, f in scheduled.functions_items()
        if not name.name_hint.startswith((FIRST_STATE, UNDO))
    )
    bodies = [f.body for f in graphs if isinstance(f, relax.Function)]
    return [
        str(call.args[0].name_hint)
        for call in collect(bodies, relax.Call)
        if is_call(call, "relax.call_tir") or is_call(call, "relax.call_tir_inplace")
    ]
