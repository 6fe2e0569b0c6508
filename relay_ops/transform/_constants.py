"""Passes on constants."""

from typing import Any

import tvm
from tvm import relax

from topi.tir import collect, rewrite

from .._nodes import Node, shape_of
from ._graph import graph_functions


@tvm.transform.module_pass(opt_level=0)
def fold_constants(module: tvm.IRModule, context: Any) -> tvm.IRModule:
    """Runs TVM's FoldConstant. If a check fails and the module has an If, nothing is folded.

    The check may be in a branch, and should then fail only in a run that takes it.
    """
    try:
        return relax.transform.FoldConstant()(module)
    except (IndexError, ValueError):
        if not collect([function for _, function in graph_functions(module)], relax.If):
            raise
        return module


@tvm.transform.module_pass(opt_level=0)
def view_empty_constants(module: tvm.IRModule, context: Any) -> tvm.IRModule:
    """Replaces constants with an empty axis after the first by views, as TVM cannot load them."""
    functions = dict(graph_functions(module))
    if not any(map(_is_unloadable, collect(list(functions.values()), tvm.ir.GenericConst))):
        return module
    module = module.clone()
    for name, function in functions.items():
        module[name] = rewrite(function, tvm.ir.GenericConst, _as_view)
    return relax.transform.Normalize()(module)


def _is_unloadable(constant: Node) -> bool:
    return isinstance(constant.ty, relax.TensorType) and 0 in shape_of(constant)[1:]


def _as_view(constant: Node) -> Node:
    if not _is_unloadable(constant):
        return constant
    empty = relax.const(tvm.runtime.empty([0], str(constant.ty.dtype)))
    return relax.call_pure_packed(
        "vm.builtin.reshape", empty, constant.ty.shape, ty_args=constant.ty
    )
