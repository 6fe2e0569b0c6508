"""Turns TVM's own gathers, scatters, sorts, scans and reshapes into kernels of ours."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tvm
from tvm import relax, te

from topi.compute import extern
from topi.spec import is_one
from topi.tir import POSITION, Buffer, Code, calls, equal, i64, is_call

from .. import _operators as ours
from .._kernels import Pattern
from .._nodes import CallNode, Node, shape_of
from .._scans import running, top
from .._views import VIEW, reshape_call
from ._graph import CALL_TIR


def _take(builder: relax.BlockBuilder, call: CallNode) -> Node:
    (a, indices), axis, mode = call.args, call.attrs.axis, str(call.attrs.mode)
    axis = None if axis is None else int(axis)
    if tvm.ir.is_prim_expr(indices):
        indices = builder.emit_te(lambda i: te.compute((), lambda: i.astype("int64")), indices)
    if mode == "nan":
        # In TVM's "nan" mode, a negative index is out of range too.
        wide = relax.op.astype(indices, "int64")
        negative = relax.op.less(wide, relax.const(0, "int64"))
        indices = relax.op.where(negative, relax.const(2**63 - 1, "int64"), wide)
        return ours.take(a, indices, axis, "fill", fill_value=float("nan"))
    # `fast` is TVM's default rather than a choice, and the check costs next to nothing.
    return ours.take(a, indices, axis, "raise" if mode == "fast" else mode)


def _same_call(operator: Callable[..., Node], *fields: str) -> Callable[[Any, CallNode], Node]:
    """Returns a converter for a TVM operator whose arguments and attributes mean what ours do."""
    return lambda _, call: operator(*call.args, **{x: getattr(call.attrs, x) for x in fields})


def _mean(builder: relax.BlockBuilder, call: CallNode) -> Node:
    """Marks TVM's kernel for a mean as a reduction, which its final division hides from FuseOps."""
    kernel_call = call.op.get_attr("FLegalize")(builder, call)
    name = kernel_call.args[0]
    builder.update_func(name, builder.get()[name].with_attr("op_pattern", int(Pattern.REDUCTION)))
    return kernel_call


def _running(combiner: str, builder: relax.BlockBuilder, call: CallNode) -> Node:
    (a,), axis = call.args, call.attrs.axis
    if axis is None:
        a, axis = builder.emit(relax.op.flatten(a)), 0
    return running(builder, a, int(axis), combiner, str(call.ty.dtype), bool(call.attrs.exclusive))


def _sort(builder: relax.BlockBuilder, call: CallNode) -> tuple[Node, Node]:
    (a,), axis = call.args, int(call.attrs.axis)
    return top(builder, a, axis, bool(call.attrs.descending), shape_of(a)[axis])


def _topk(builder: relax.BlockBuilder, call: CallNode) -> Node:
    (a,), attrs = call.args, call.attrs
    count = int(attrs.k) if int(attrs.k) > 0 else shape_of(a)[attrs.axis]
    values, positions = top(builder, a, int(attrs.axis), bool(attrs.largest), count)
    positions = relax.op.astype(positions, attrs.dtype)
    return {"values": values, "indices": positions}.get(
        attrs.ret_type, relax.Tuple([values, positions])
    )


def _reshape(builder: relax.BlockBuilder, call: CallNode) -> Node:
    """Legalises a reshape, and collapses a chain of reshapes into one."""
    source = call.args[0]
    while isinstance(source, relax.DataflowVar):
        earlier = builder.lookup_binding(source)
        if not is_call(earlier, CALL_TIR) or not earlier.args[0].name_hint.startswith("reshape"):
            break
        if VIEW not in builder.get()[earlier.args[0]].attrs:
            break
        source = earlier.args[1].fields[0]
    return reshape_call(builder, source, shape_of(call))


def _permute(builder: relax.BlockBuilder, call: CallNode) -> Node:
    """Legalises a transpose, as a reshape if it moves only axes of length 1."""
    shape, axes = shape_of(call.args[0]), call.attrs.axes
    order = reversed(range(len(shape))) if axes is None else (int(x) % len(shape) for x in axes)
    moved = [axis for axis in order if not is_one(shape[axis])]
    return (_reshape if moved == sorted(moved) else call.op.get_attr("FLegalize"))(builder, call)


def _concat(builder: relax.BlockBuilder, call: CallNode) -> Node:
    """Legalises a concat. Gathers of equal shape fuse with it, and write straight to the result."""
    parts, axis = list(getattr(call.args[0], "fields", ())), call.attrs.axis
    makers = (builder.lookup_binding(x) for x in parts if isinstance(x, relax.DataflowVar))
    kernels = (builder.get()[x.args[0]] for x in makers if is_call(x, CALL_TIR))
    is_stack = axis is not None and all(equal(x.ty, parts[0].ty) for x in parts)
    if not is_stack or not any(calls(kernel.body, POSITION) for kernel in kernels):
        return call.op.get_attr("FLegalize")(builder, call)
    attrs = {"op_pattern": int(Pattern.REDUCTION)}  # so it fuses only with its producers
    stack = builder.call_te(
        _stack, parts, int(axis) % call.ty.ndim, primfunc_name_hint="stack", primfunc_attrs=attrs
    )
    return reshape_call(builder, builder.emit(stack), shape_of(call))


def _stack(parts: Sequence[te.Tensor], axis: int) -> te.Tensor:
    shape = list(parts[0].shape)

    def write(code: Code, stacked: Buffer) -> None:
        for number, part in enumerate(parts):
            with code.grid(shape) as at:
                code.store(stacked, [*at[:axis], i64(number), *at[axis:]], part(*at))

    output = [*shape[:axis], len(parts), *shape[axis:]], str(parts[0].dtype)
    return extern("stack", [output], write)[0]


RESHAPES = ("relax.reshape", "relax.flatten", "relax.squeeze", "relax.expand_dims")
_CONVERTERS: dict[str, Callable[[Any, Any], Node]] = {
    **dict.fromkeys(RESHAPES, _reshape),
    "relax.permute_dims": _permute,
    "relax.concat": _concat,
    "relax.cumsum": partial(_running, "add"),
    "relax.cumprod": partial(_running, "mul"),
    "relax.sort": lambda builder, x: _sort(builder, x)[0],
    "relax.argsort": lambda builder, x: relax.op.astype(_sort(builder, x)[1], x.attrs.dtype),
    "relax.topk": _topk,
    "relax.mean": _mean,
    "relax.take": _take,
    "relax.gather_elements": _same_call(ours.gather_elements, "axis"),
    "relax.gather_nd": _same_call(ours.gather_nd, "batch_dims"),
    "relax.scatter_elements": _same_call(ours.scatter_elements, "axis", "reduction"),
    "relax.scatter_nd": _same_call(ours.scatter_nd, "reduction"),
    "relax.index_tensor": lambda _, x: ours.index(x.args[0], _fields(x.args[1])),
    "relax.index_put": lambda _, x: ours.index_put(
        x.args[0], _fields(x.args[1]), x.args[2], bool(x.attrs.accumulate)
    ),
}


def _fields(tuple_node: Node) -> tuple[Node, ...]:
    if isinstance(tuple_node, relax.Tuple):
        return tuple(tuple_node.fields)
    return tuple(relax.TupleGetItem(tuple_node, k) for k in range(len(tuple_node.ty.fields)))


def LegalizeOps(skip_ops: Sequence[str] = ()) -> tvm.transform.Pass:
    """TVM's pass, with TVM's indexing operators lowered as ours, which check their indices."""
    return relax.transform.LegalizeOps(_CONVERTERS, list(skip_ops))
