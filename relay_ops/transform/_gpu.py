"""Makes a graph wait for its GPU as seldom as it can, and always on the caller's stream."""

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relax, tirx

from schedules.kernels import DEFERS_CHECKS, NOTE_WORDS, begin_checks, finish_checks, read_integers
from topi.tir import i64

from .._nodes import CallNode, Node
from ._graph import mutate

_TENSOR_TO_SHAPE = "vm.builtin.tensor_to_shape"
_METADATA_ONLY_PREFIXES = ("vm.builtin.", "ffi.")


@tvm.transform.module_pass(opt_level=0, name="takeput.GatherChecks")
def gather_checks(module: tvm.IRModule, context: Any) -> tvm.IRModule:
    """Makes a function's kernels record failed checks in shared buffers, read when it returns.

    It runs after CallTIRRewrite. It also copies lengths and conditions to the host, because TVM
    would read them on the default stream.
    """
    return mutate(module, _Gatherer)


@relax.expr_functor.mutator
class _Gatherer(relax.PyExprMutator):
    def __init__(self, module: tvm.IRModule, function: relax.Function) -> None:
        super().__init__(module)
        self._module, self._body = module, function.body
        self._notes: list[Node] = []

    def visit_seq_expr_(self, scope: Any) -> Node:
        if not scope.same_as(self._body):
            return super().visit_seq_expr_(scope)
        builder = self.builder_
        builder._begin_binding_block()
        words = relax.op.builtin.alloc_tensor(relax.ShapeExpr([NOTE_WORDS]), "int64", 0)
        self._notes = [builder.emit(words), self._on_host(1, relax.TensorType([1], "int64"))]
        self._run(begin_checks())
        first = builder._end_block()
        visited: Any = super().visit_seq_expr_(scope)
        builder._begin_binding_block()
        self._run(finish_checks())
        return relax.SeqExpr([first, *visited.blocks, builder._end_block()], visited.body)

    def visit_if_(self, choice: Any) -> Node:
        condition = self._read(self.visit_expr(choice.cond))
        return relax.If(condition, *map(self.visit_expr, (choice.true_branch, choice.false_branch)))

    def visit_call_(self, call: CallNode) -> Node:
        call = self.visit_expr_post_order(call)
        callee: Any = call.op
        if isinstance(callee, tvm.ir.GlobalVar):
            if isinstance(function := self._module[callee], relax.Function):
                self._run(finish_checks())
            elif DEFERS_CHECKS in function.attrs:
                return self._call(callee, call.args)
        elif isinstance(callee, relax.ExternFunc) and callee.global_symbol == _TENSOR_TO_SHAPE:
            return relax.Call(callee, [self._read(call.args[0])], call.attrs, call.ty_args)
        elif _may_read_on_host(callee):
            self._run(finish_checks(always_wait=True))
        return call

    def _read(self, tensor: Node) -> Node:
        """Copies `tensor` to an int64 vector on the host, which TVM also accepts as a condition.

        If its shape is dynamic, this waits for the GPU and returns `tensor` itself.
        """
        if not isinstance(tensor.ty, relax.TensorType):
            return tensor
        shape = list(getattr(tensor.ty.shape, "values", [None]))
        if not all(isinstance(length, tirx.IntImm) for length in shape):
            self._run(finish_checks(always_wait=True))
            return tensor
        lengths = list(map(int, shape))
        copy = self._on_host(lengths[0] if len(lengths) == 1 else 1, tensor.ty)
        self._run(read_integers(lengths, str(tensor.ty.dtype)), tensor, copy)
        return copy

    def _on_host(self, length: int, ty: relax.TensorType) -> Node:
        size = relax.Tuple([relax.prim_value(i64(length))])
        heap = relax.op.call_builtin_with_ctx("vm.builtin.alloc_shape_heap", size, ty_args=ty)
        return self.builder_.emit(heap)

    def _run(self, helper: tirx.PrimFunc, *arguments: Node) -> None:
        self.builder_.emit(self._call(self.builder_.add_func(helper, "checks"), arguments))

    def _call(self, kernel: Any, arguments: Sequence[Node]) -> Node:
        """Calls `kernel` by name, since its type in the module lacks the buffers for failures."""
        callee = relax.ExternFunc(kernel.name_hint)
        return relax.Call(callee, [*arguments, *self._notes], None, [relax.TupleType([])])


def _may_read_on_host(callee: Any) -> bool:
    """Whether `callee` may read a tensor's elements without waiting for the caller's stream."""
    if isinstance(callee, relax.ExternFunc):
        return not callee.global_symbol.startswith(_METADATA_ONLY_PREFIXES)
    return isinstance(callee, tvm.ir.Op) and callee.get_attr("FCallPacked") is not None
