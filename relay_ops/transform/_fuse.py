"""Extends TVM's fusion so that gathered rows are not written to memory."""

from collections import defaultdict
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from topi.tir import rewrite

from .._kernels import Pattern
from .._nodes import CallNode, Node
from ._graph import graph_functions, kernel_calls
from ._lengths import find_lengths_first


def FuseKernels() -> tvm.transform.Pass:
    """TVM's FuseOps and FuseTIR, where a gather also fuses with a reduction or a write after it."""
    passes = relax.transform
    marks = [passes.AnnotateTIROpPattern(), _isolate_misfits, _mark_gathers, find_lengths_first]
    steps = [*marks, passes.FuseOps(), _pass_lengths_one_way, passes.FuseTIR()]
    return tvm.transform.Sequential(steps, name="takeput.FuseKernels")


@tvm.transform.module_pass(opt_level=0)
def _isolate_misfits(module: tvm.IRModule, context: Any) -> tvm.IRModule:
    """Marks kernels opaque whose lengths are not written as in their calls: FuseTIR would fail."""
    module = module.clone()
    for _, function in graph_functions(module):
        for call in kernel_calls(function).values():
            name = call.args[0]
            if not _fits(module[name], call):
                module[name] = module[name].with_attr("op_pattern", int(Pattern.OPAQUE))
    return module


def _fits(kernel: tirx.PrimFunc, call: CallNode) -> bool:
    results = call.ty.fields if isinstance(call.ty, tvm.ir.TupleType) else [call.ty]
    arguments = call.args[1].fields
    if any(tvm.ir.is_prim_expr(x) and not isinstance(x, tirx.Var) for x in arguments):
        return False
    types = [*(argument.ty for argument in arguments), *results]
    return len(types) == len(kernel.params) and all(
        isinstance(ty.shape, relax.ShapeExpr)
        and tvm_ffi.structural_equal(list(param.ty.shape), list(ty.shape.values), True)
        for param, ty in zip(kernel.params, types, strict=True)
        if isinstance(ty, relax.TensorType)
    )


@tvm.transform.module_pass(opt_level=0)
def _mark_gathers(module: tvm.IRModule, context: Any) -> tvm.IRModule:
    """Mark gathers and views that feed a reduction as elementwise, so that FuseOps fuses them.

    Other gathers stay as they are, or they would also join a matmul whose result they are added to.
    """
    module = module.clone()

    def pattern(call: CallNode) -> int:
        return int(module[call.args[0]].attrs.get("op_pattern", 0))

    for _, function in graph_functions(module):
        calls = kernel_calls(function)
        readers = defaultdict(list)
        for var, call in calls.items():
            for argument in call.args[1].fields:
                readers[argument].append(var)
        joins: dict[Node, bool] = {}  # whether it is a reduction, or reaches one elementwise
        for var, call in reversed(calls.items()):
            name = call.args[0]
            onward = bool(readers[var]) and all(joins[reader] for reader in readers[var])
            if onward and pattern(call) == Pattern.INJECTIVE:
                module[name] = module[name].with_attr("op_pattern", int(Pattern.BROADCAST))
            is_elementwise = pattern(call) <= Pattern.BROADCAST
            joins[var] = pattern(call) == Pattern.REDUCTION or (onward and is_elementwise)
    return module


@tvm.transform.module_pass(opt_level=0)
def _pass_lengths_one_way(module: tvm.IRModule, context: Any) -> tvm.IRModule:
    """Passes all of a fused group's lengths in one shape: FuseTIR fails if some are scalars."""
    mixed = {
        name: group
        for name, group in graph_functions(module)
        if "Primitive" in group.attrs
        and any(map(tvm.ir.is_prim_expr, group.params))
        and isinstance(group.params[-1].ty, relax.ShapeType)
    }
    if not mixed:
        return module
    module = module.clone()
    for name in mixed:
        del module[name]
    builder = relax.BlockBuilder(module)

    def with_one_shape(call: CallNode) -> Node:
        if (group := mixed.get(call.op)) is None:
            return call
        *pairs, (shape, given) = zip(group.params, call.args, strict=True)
        lengths = dict(zip(shape.ty.values, given.values, strict=True))
        lengths |= {param: value for param, value in pairs if tvm.ir.is_prim_expr(param)}
        others = {param: value for param, value in pairs if param not in lengths}
        params = [*others, relax.Var(shape.name, relax.ShapeType(list(lengths)))]
        changed = relax.Function(params, group.body, group.ret_ty, attrs=group.attrs)
        name = builder.add_func(changed, call.op.name_hint)
        return relax.Call(name, [*others.values(), relax.ShapeExpr(list(lengths.values()))])

    for name, function in graph_functions(module):
        builder.update_func(name, rewrite(function, relax.Call, with_one_shape))
    return relax.transform.Normalize()(builder.get())
