"""Calls of kernels that are written in `topi`."""

import enum
from collections.abc import Callable
from typing import Any

from tvm import relax, s_tir, te, tirx

from topi.tir import collect

from ._nodes import Builder, Node

PREFIX = "takeput"


class Pattern(enum.IntEnum):
    """TVM's op patterns, which decide what FuseOps may fuse."""

    BROADCAST = 1
    INJECTIVE = 2
    REDUCTION = 3
    MATMUL = 4  # fuses with the elementwise operators after it
    OPAQUE = 8


def kernel_call(
    builder: Builder, name: str, pattern: Pattern, define: Callable[..., Any], *arguments: Any
) -> Node:
    attrs = {"op_pattern": int(pattern)}
    hint = f"{PREFIX}_{name}"
    return builder.call_te(define, *arguments, primfunc_name_hint=hint, primfunc_attrs=attrs)


def emit_helper(builder: Builder, define: Callable[..., Any], *arguments: Any) -> Node:
    """Emits a call of the kernel that `define` builds, marked so that it fuses with nothing."""
    return builder.emit(kernel_call(builder, define.__name__, Pattern.OPAQUE, define, *arguments))


class Placeholders:
    """Maps a graph's tensors to `te` placeholders, and builds calls of kernels that read them."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._tensors: dict[Node, te.Tensor] = {}
        self._nodes: dict[int, Node] = {}  # by the hash of a tensor, as `==` refuses 0-d ones

    def __getitem__(self, node: Node) -> te.Tensor:
        if node not in self._tensors:
            tensor = te.placeholder(list(node.ty.shape.values), str(node.ty.dtype))
            self._tensors[node], self._nodes[hash(tensor)] = tensor, node
        return self._tensors[node]

    def call(self, name: str, result: te.Tensor, pattern: Pattern | None) -> Any:
        """Returns a call of a kernel that computes `result`. TVM infers a `pattern` of None."""
        inputs = list(_inputs(result, {}).values())
        func = te.create_prim_func([*inputs, result], "int64").without_attr("global_symbol")
        bound = {dim for tensor in (*inputs, result) for dim in tensor.shape}
        bound |= {
            axis.var for block in collect(func.body, s_tir.SBlock) for axis in block.iter_vars
        }
        lengths = collect([list(x.ty.shape) for x in func.params], tirx.Var)
        used = dict.fromkeys([*tirx.analysis.undefined_vars(func.body, func.params), *lengths])
        free = [x for x in used if x not in bound and not tirx.is_buffer_var(x)]
        params = [*func.params[:-1], *free, func.params[-1]]
        func = s_tir.renew_defs(tirx.PrimFunc(params, func.body, func.ret_type, func.attrs))
        if pattern is not None:
            func = func.with_attr("op_pattern", int(pattern))
        nodes = [self._nodes[hash(tensor)] for tensor in inputs]
        device = next((node.ty.vdevice for node in nodes if node.ty.vdevice is not None), None)
        ty = relax.TensorType(list(result.shape), str(result.dtype), device)
        return relax.call_tir(self._builder.add_func(func, name), [*nodes, *free], ty)


def _inputs(tensor: te.Tensor, found: dict[int, te.Tensor]) -> dict[int, te.Tensor]:
    if isinstance(tensor.op, te.PlaceholderOp):
        found[hash(tensor)] = tensor
    for source in tensor.op.input_tensors:
        _inputs(source, found)
    return found
