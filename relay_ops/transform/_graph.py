"""Queries on legalised modules."""

from collections.abc import Callable
from typing import Any, cast

import tvm
from tvm import relax

from topi.tir import collect, is_call

from .._nodes import CallNode, Node

CALL_TIR = "relax.call_tir"


def graph_functions(module: tvm.IRModule) -> list[tuple[Any, relax.Function]]:
    return [(name, f) for name, f in module.functions_items() if isinstance(f, relax.Function)]


def kernel_calls(function: relax.Function) -> dict[Node, CallNode]:
    """Maps each variable that a kernel computes to its call."""
    bindings = collect(function.body, relax.VarBinding)
    return {x.var: cast(CallNode, x.value) for x in bindings if is_call(x.value, CALL_TIR)}


def mutate(
    module: tvm.IRModule, make: Callable[[tvm.IRModule, relax.Function], relax.PyExprMutator]
) -> tvm.IRModule:
    """Rewrite each graph function with a mutator of its own, which may add kernels."""
    for name, function in graph_functions(module):
        mutator = make(module, function)
        mutator.builder_.update_func(name, mutator.visit_expr(function))
        module = mutator.builder_.get()
    return module
