"""Graph passes on legalised modules: what may fuse, and which writes can work in place."""

from collections import Counter, defaultdict
from typing import Any

import tvm
from tvm import relax

from schedules._program import in_place
from topi._expr import collect, is_call

from ._registry import BROADCAST, INJECTIVE, PREFIX, REDUCTION, Node

_CALL_TIR = "relax.call_tir"


def kernel_calls(function: relax.Function) -> dict[Node, Node]:
    """Each variable that a kernel computes, with its call."""
    bindings = collect(function.body, relax.VarBinding)
    return {b.var: b.value for b in bindings if is_call(b.value, _CALL_TIR)}


def graph_functions(module: tvm.IRModule) -> list[tuple[Any, relax.Function]]:
    return [(name, f) for name, f in module.functions_items() if isinstance(f, relax.Function)]


@tvm.transform.module_pass(opt_level=0)
def let_gathers_join_reductions(module: tvm.IRModule, context: Any) -> tvm.IRModule:
    """FuseOps moves only elementwise work into a reduction, so gathers bound for one pose as such.

    Other gathers do not, or they would also join the matmul whose result they are added to.
    """
    module = module.clone()

    for name, kernel in module.functions_items():
        if name.name_hint.rstrip("0123456789") == "mean":  # its division hides that it is one
            module[name] = kernel.with_attr("op_pattern", REDUCTION)

    def pattern(call: Node) -> int:
        return int(module[call.args[0]].attrs.get("op_pattern", 0))

    for _, function in graph_functions(module):
        calls = kernel_calls(function)
        readers = defaultdict(list)
        for var, call in calls.items():
            for argument in call.args[1].fields:
                readers[argument].append(var)
        joins: dict[Node, bool] = {}  # whether only elementwise work leads on to a reduction
        for var, call in reversed(calls.items()):
            onward = bool(readers[var]) and all(joins[reader] for reader in readers[var])
            if onward and pattern(call) == INJECTIVE and _is_gather_or_layout(call):
                module[call.args[0]] = module[call.args[0]].with_attr("op_pattern", BROADCAST)
            joins[var] = pattern(call) == REDUCTION or (onward and pattern(call) <= BROADCAST)
    return module


def _is_gather_or_layout(call: Node) -> bool:
    return str(call.args[0].name_hint).startswith((PREFIX, "expand_dims", "conform"))


@tvm.transform.module_pass(opt_level=0)
def write_in_place(module: tvm.IRModule, context: Any) -> tvm.IRModule:
    """A write into a kernel's result that nothing else reads reuses that buffer."""
    for name, function in graph_functions(module):
        mutator = _InPlace(module, function)
        mutator.builder_.update_func(name, mutator.visit_expr(function))
        module = mutator.builder_.get()
    return relax.transform.DeadCodeElimination()(module)


@relax.expr_functor.mutator
class _InPlace(relax.PyExprMutator):
    def __init__(self, module: tvm.IRModule, function: relax.Function) -> None:
        super().__init__(module)
        self._module = module
        mentions = Counter(collect(function.body, relax.Var))  # a definition, then each use
        self._spare = {var for var in kernel_calls(function) if mentions[var] == 2}

    def visit_call_(self, call: Node) -> Node:
        if not is_call(call, _CALL_TIR) or PREFIX not in call.args[0].name_hint:
            return super().visit_call_(call)
        kernel, arguments = self._module[call.args[0]], call.args[1].fields
        for position, argument in enumerate(arguments):
            if argument in self._spare and isinstance(call.ty, relax.TensorType):
                reusing = in_place(kernel, kernel.params[position])
                if reusing is not None:
                    name = self.builder_.add_func(reusing, f"{call.args[0].name_hint}_in_place")
                    inputs = self.visit_expr(call.args[1])
                    return relax.op.call_tir_inplace(name, inputs, position, call.ty)
        return super().visit_call_(call)


def kernel_names(module: tvm.IRModule) -> list[str]:
    """The kernel of each call in the graph, in order."""
    bodies = [function.body for _, function in graph_functions(module)]
    launches = (
        x
        for x in collect(bodies, relax.Call)
        if is_call(x, _CALL_TIR) or is_call(x, f"{_CALL_TIR}_inplace")
    )
    return [str(call.args[0].name_hint) for call in launches]
