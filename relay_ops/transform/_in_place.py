"""Lets a write reuse the tensor that it would copy."""

from collections import Counter
from typing import Any

import tvm
from tvm import relax, tirx

from schedules.kernels import in_place
from topi.tir import COMBINE, collect, is_call

from .._nodes import CallNode, Node
from ._graph import CALL_TIR, kernel_calls, mutate


def WriteInPlace() -> tvm.transform.Pass:
    """A write into a kernel's result that nothing else reads reuses that buffer."""
    return _write_in_place


@tvm.transform.module_pass(opt_level=0, name="takeput.WriteInPlace")
def _write_in_place(module: tvm.IRModule, context: Any) -> tvm.IRModule:
    return relax.transform.DeadCodeElimination()(mutate(module, _InPlace))


def _is_write(kernel: tirx.PrimFunc) -> bool:
    return any(x.attr_key == COMBINE for x in collect(kernel.body, tirx.AttrStmt))


@relax.expr_functor.mutator
class _InPlace(relax.PyExprMutator):
    def __init__(self, module: tvm.IRModule, function: relax.Function) -> None:
        super().__init__(module)
        self._module = module
        mentions = Counter(collect(function.body, relax.Var))  # the definition and each use
        self._spare = {var for var in kernel_calls(function) if mentions[var] == 2}
        for view in collect(function.body, relax.VarBinding):
            is_spare = is_call(view.value, "relax.reshape") and view.value.args[0] in self._spare
            if is_spare and mentions[view.var] == 2:
                self._spare.add(view.var)

    def visit_call_(self, call: CallNode) -> Node:
        if not is_call(call, CALL_TIR) or not _is_write(self._module[call.args[0]]):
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
