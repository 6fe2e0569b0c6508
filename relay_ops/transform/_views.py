"""Replaces reshapes by views, which run no kernel."""

from collections import defaultdict
from functools import partial
from typing import Any

import tvm
from tvm import relax

from topi.tir import collect, is_call

from .._kernels import Pattern
from .._nodes import CallNode, Node
from .._views import VIEW
from ._graph import CALL_TIR, graph_functions, mutate
from ._moves import Move

_IN_PLACE = "relax.call_tir_inplace"


def make_views(*, after_fusion: bool) -> tvm.transform.Pass:
    """Returns the pass that replaces reshape kernels by views.

    Before fusion, it leaves those that need no division and can fuse the kernels on either side.
    """

    @tvm.transform.module_pass(opt_level=0, name="takeput.MakeViews")
    def run(module: tvm.IRModule, context: Any) -> tvm.IRModule:
        calls = collect([function for _, function in graph_functions(module)], relax.Call)
        if not any(_is_reshape(module, call) for call in calls):
            return module
        module = relax.transform.AnnotateTIROpPattern()(module) if not after_fusion else module
        viewer = partial(_Viewer, after_fusion=after_fusion)
        return relax.transform.DeadCodeElimination()(mutate(module, viewer))

    return run


def _is_reshape(module: tvm.IRModule, node: Any) -> bool:
    return is_call(node, CALL_TIR) and VIEW in module[node.args[0]].attrs


@relax.expr_functor.mutator
class _Viewer(relax.PyExprMutator):
    def __init__(self, module: tvm.IRModule, function: relax.Function, after_fusion: bool) -> None:
        super().__init__(module)
        self._module, self._after_fusion = module, after_fusion
        bindings = collect(function.body, (relax.VarBinding, relax.MatchCast))
        self._values: dict[Node, Any] = {x.var: x.value for x in bindings}
        self._readers: dict[Node, list[Any]] = defaultdict(list)  # None stands for the caller
        for binding in bindings:
            for operand in collect(binding.value, relax.Var):
                self._readers[operand].append(binding.var)
        for result in collect(function.body.body, relax.Var):
            self._readers[result].append(None)
        writes: list[Any] = [x for x in self._values.values() if is_call(x, _IN_PLACE)]
        self._overwritten = {
            self._root(x.args[1].fields[int(k)]) for x in writes for k in x.attrs.inplace_indices
        }

    def visit_var_binding_(self, binding: relax.VarBinding) -> None:
        var, call = binding.var, binding.value
        if not _is_reshape(self._module, call) or self._fuses(var, call):
            return super().visit_var_binding_(binding)
        view = relax.op.reshape(self.visit_expr(call.args[1].fields[0]), call.ty.shape)
        if self._must_copy(var):
            copy = relax.op.astype(self.builder_.emit(view), call.ty.dtype)
            view = copy.op.get_attr("FLegalize")(self.builder_, self.builder_.normalize(copy))
        self.builder_.emit_normalized(relax.VarBinding(var, self.builder_.normalize(view)))

    def _is_view(self, value: Any) -> bool:
        return _is_reshape(self._module, value) or is_call(value, "relax.reshape")

    def _root(self, node: Node) -> Node:
        """Follows views back to the tensor that owns the memory."""
        while self._is_view(self._values.get(node)):
            value = self._values[node]
            node = value.args[1].fields[0] if is_call(value, CALL_TIR) else value.args[0]
        return node

    def _must_copy(self, var: Node) -> bool:
        """Whether a view would outlive a write to its memory, or expose a weight or an input."""
        root = self._root(var)
        if root in self._overwritten and not isinstance(var, relax.DataflowVar):
            return True
        while isinstance(value := self._values.get(root), relax.TupleGetItem):
            root = value.tuple_value
        return not is_call(value, CALL_TIR) and self._escapes(var)

    def _escapes(self, var: Node) -> bool:
        """Whether anything but a kernel reads `var`. A later reshape is judged separately."""
        values = (self._values.get(reader) for reader in self._readers[var])
        return not all(is_call(value, CALL_TIR) for value in values)

    def _fuses(self, var: Node, call: CallNode) -> bool:
        source = call.args[1].fields[0]
        if self._after_fusion or not isinstance(var, relax.DataflowVar):
            return False
        before, own = self._pattern(source), self._pattern(var)
        is_epilogue = before == Pattern.MATMUL and own <= Pattern.BROADCAST
        if not isinstance(source, relax.DataflowVar) or (
            before > Pattern.INJECTIVE and not is_epilogue
        ):
            return False
        earlier = self._values[source]
        if _is_reshape(self._module, earlier) and not self._fuses(source, earlier):
            return False
        move = Move.of(call, self._module.__getitem__)
        joins = all(self._pattern(x) <= Pattern.REDUCTION for x in self._readers[var])
        return joins and not (move and move.divides)

    def _pattern(self, var: Node) -> int:
        if not is_call(call := self._values.get(var), CALL_TIR):
            return Pattern.OPAQUE
        return int(self._module[call.args[0]].attrs.get("op_pattern", Pattern.OPAQUE))
