"""From a Relax module to an executable, with our operators fused and everything scheduled."""

from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax
from tvm.relax.backend.cpu_generic import pipeline as generic_pipeline

import schedules
from schedules._pipeline import PIPELINE

from ._adopt import legalize
from ._passes import let_gathers_join_reductions, write_in_place


def build(
    module: tvm.IRModule,
    target: Any = "llvm",
    *,
    check_indices: bool = True,
    deterministic: bool = False,
) -> tvm.runtime.Executable:
    """An Executable for `relax.VirtualMachine`. The options are those of `schedules.apply`."""
    target = schedules.resolve_target(target)
    scheduled = lower(module, target, check_indices=check_indices, deterministic=deterministic)
    return link(scheduled, target)


def lower(module: tvm.IRModule, target: tvm.target.Target, **options: bool) -> tvm.IRModule:
    """`module` as a graph of scheduled kernels."""
    passes = relax.transform
    steps: list[Callable[[tvm.IRModule], tvm.IRModule]] = [
        passes.ConvertToDataflow(1),
        passes.DecomposeOpsForInference(),
        *relax.pipeline.library_dispatch_passes(target),
        legalize(),
        passes.CanonicalizeBindings(),
        passes.AnnotateTIROpPattern(),
        passes.FoldConstant(),
        passes.DeadCodeElimination(),
        let_gathers_join_reductions,
        passes.FuseOps(),
        passes.FuseTIR(),
        passes.RewriteDataflowReshape(),
        write_in_place,
    ]
    with target:
        for step in steps:
            module = step(module)
    return schedules.apply(module, target, **options)


def link(scheduled: tvm.IRModule, target: tvm.target.Target) -> tvm.runtime.Executable:
    finish = tvm.transform.Sequential(
        [
            relax.transform.ToNonDataflow(),
            relax.transform.RemovePurityChecking(),
            relax.transform.CallTIRRewrite(),
            *generic_pipeline.finalize_passes(target),
        ]
    )
    return relax.build(scheduled, target, relax_pipeline=finish, tir_pipeline=PIPELINE)
