"""From tensors to flat memory: adjacent axes merged, and one int64 offset for each access."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import tvm
from tvm import tirx

from topi._code import Buffer, Code, Stmt
from topi._expr import (
    Expr,
    collect,
    dtype_of,
    equal,
    i64,
    is_call,
    is_constant,
    product,
    rewrite,
    simplify,
    substitute,
    unsigned,
    uses,
)
from topi._modes import POSITION

from ._fuse import SameLength
from ._stages import DIVISIONS, Axes, Axis, Loops, S, Stage, keep_axes, loads, truncating

# What TIR cannot say: TVM's type legalisation rejects a pointer read as an integer, there are no
# atomics on a CPU, and nothing marks a store as streaming or a choice as unpredictable. Nor can a
# loop be kept from unrolling, but LLVM will not split one of unknown length at a convergent call.
_HOST_HELPERS = """
define i64 @takeput_address(ptr %pointer) {
  %address = ptrtoint ptr %pointer to i64
  ret i64 %address
}
define i32 @takeput_stream(ptr %to, ptr %from) {
  %piece = load <4 x i32>, ptr %from, align 1
  store <4 x i32> %piece, ptr %to, align 16, !nontemporal !0
  ret i32 0
}
define i64 @takeput_claim(ptr %counter, i64 %amount) {
  %before = atomicrmw add ptr %counter, i64 %amount monotonic
  ret i64 %before
}
define i64 @takeput_choose(i64 %condition, i64 %then, i64 %otherwise) {
  %holds = icmp ne i64 %condition, 0
  %choice = select i1 %holds, i64 %then, i64 %otherwise, !unpredictable !{}
  ret i64 %choice
}
define i32 @takeput_copy(ptr %to, ptr %from, i64 %bytes) {
  call void @llvm.memcpy.p0.p0.i64(ptr %to, ptr %from, i64 %bytes, i1 false)
  ret i32 0
}
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
define i32 @takeput_keep_rolled() {
  call void @llvm.sideeffect() convergent
  ret i32 0
}
declare void @llvm.sideeffect()
!0 = !{i32 1}
"""


def item_bytes(expr: Expr) -> int:
    """The size of the type of an expression, or of the elements of a buffer."""
    dtype = expr.ty.dtype
    return int(tvm.DataType(str(dtype)).bits + 7) // 8


def offset_of(load: Expr) -> Expr:
    return load.indices[0]


def stride(load: Expr, var: Expr) -> Expr:
    """How far a flat load moves for one step of `var`; not a constant where that varies."""
    offset = offset_of(load)
    return simplify(substitute(offset, {var: var + 1}) - offset) if uses(offset, var) else i64(0)


def address(load: Expr) -> Expr:
    """Where a load reads, as an integer. Host code only, inside `host_helpers`."""
    return tirx.call_pure_extern("int64", "takeput_address", tirx.address_of(load))


def element_at(code: Code, place: Expr, dtype: str) -> Buffer:
    """A buffer of the one element at the `address` `place`. Write it by `copy_element` alone.

    TVM tells LLVM that no two buffers overlap, so plain accesses to two cells may be reordered.
    """
    cell = tirx.decl_buffer([i64(1)], dtype, "cell", data_alignment=1, layout=None)
    code.emit(tirx.DeclBuffer(cell, data=tirx.reinterpret("handle", unsigned(place))))
    return cell


def copy_element(code: Code, target: Expr, source: Expr) -> None:
    """Copy between two loads, in order with every other access that may overlap either."""
    pointers = (tirx.address_of(load) for load in (target, source))
    code.evaluate(tirx.call_extern("int32", "takeput_copy", *pointers, i64(item_bytes(target))))


def host_helpers(code: Code) -> Any:
    return code.attribute("pragma_import_llvm", tvm.ir.StringImm(_HOST_HELPERS))


def with_locals_on_stack(body: Stmt) -> Stmt:
    """TVM would serve the local arrays of host code from the device's workspace, call by call."""
    kernels = [x for x in collect(body, tirx.For) if x.kind == tirx.ForKind.THREAD_BINDING]
    on_device = {allocation.buffer for allocation in collect(kernels, tirx.AllocBuffer)}

    def place(allocation: Stmt) -> Stmt:
        buffer = allocation.buffer
        if buffer in on_device or buffer.ty.storage_scope != "local":
            return allocation
        words = -(-int(total_bytes(buffer)) // 8)
        return tirx.DeclBuffer(buffer, data=tirx.tvm_stack_alloca("shape", words))

    return rewrite(body, tirx.AllocBuffer, place)


def with_element_alignment(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """TVM assumes 64-byte aligned buffers, and vector code then crashes on ordinary arrays."""
    return with_params(func, {x: redeclare(x) for x in func.params if tirx.is_buffer_var(x)})


def with_params(func: tirx.PrimFunc, replacements: dict[Buffer, Buffer]) -> tirx.PrimFunc:
    params = [replacements.get(param, param) for param in func.params]
    return tirx.PrimFunc(params, substitute(func.body, replacements), func.ret_type, func.attrs)


def redeclare(
    buffer: Buffer, strides: Sequence[Expr] | None = None, dtype: str | None = None
) -> Buffer:
    return tirx.decl_buffer(
        buffer.ty.shape,
        dtype or dtype_of(buffer),
        buffer.name,
        strides=buffer.ty.strides if strides is None else strides,
        elem_offset=buffer.ty.elem_offset,
        data_alignment=item_bytes(buffer),
        layout=None,
    )


def merge_axes(stage: S, same: SameLength) -> S:
    """Join neighbouring axes that every access walks as one, which lengthens rows and runs."""
    if isinstance(stage, Loops):
        return stage
    for name in ("axes", "over"):
        for outer, inner in reversed(list(pairwise(getattr(stage, name, ())))):
            inner = next(axis for axis in stage.all_axes() if axis.var.same_as(inner.var))
            if _walk_as_one(stage, outer, inner, same):
                # The inner coordinate runs past its axis, which a flat offset does not mind.
                zero, joined = {outer.var: i64(0)}, {inner.var: outer.var}
                stage = stage.map(lambda part: substitute(part, zero | joined))  # noqa: B023
                stage = _lengthen(stage, name, outer, inner)
    return stage


def _lengthen(stage: S, name: str, outer: Axis, inner: Axis) -> S:
    longer = Axis(outer.var, outer.extent * inner.extent)
    axes = tuple(longer if a.var.same_as(outer.var) else a for a in getattr(stage, name))
    return keep_axes(replace(stage, **{name: axes}), lambda axis: not axis.var.same_as(inner.var))


def _walk_as_one(stage: Stage, outer: Axis, inner: Axis, same: SameLength) -> bool:
    parts, together = stage.parts(), 0
    for load in loads(parts):
        shape = load.source.ty.shape
        moving = [k for k, index in enumerate(load.indices) if not is_constant(index, 0)]
        for first, second in pairwise(moving):
            if load.indices[first].same_as(outer.var) and load.indices[second].same_as(inner.var):
                # An earlier merge left zeros in the axes that the inner one now spans.
                spanned = i64(product(shape[first + 1 : second + 1]))
                together += not load.source.ty.strides and same(spanned, inner.extent)
    variables = collect(parts, tirx.Var)
    return all(sum(var.same_as(a.var) for var in variables) == together for a in (outer, inner))


class Memory:
    """A flat alias for each buffer of a function."""

    def __init__(self, params: Sequence[Buffer], scratch: Sequence[Buffer]) -> None:
        self._params = [param for param in params if tirx.is_buffer_var(param)]
        self._scalars = {param for param in params if not tirx.is_buffer_var(param)}
        self._scratch = list(scratch)
        self._flat = {buffer: _flat_alias(buffer) for buffer in (*self._params, *scratch)}
        self._original = {flat: buffer for buffer, flat in self._flat.items()}

    def declare_params(self, code: Code) -> None:
        for param in self._params:
            code.emit(tirx.DeclBuffer(self._flat[param], data=tirx.buffer_data(param)))

    def allocate_scratch(self, code: Code) -> None:
        for buffer in self._scratch:
            flat = self._flat[buffer]
            if dtype_of(flat) == "bfloat16":  # TVM would widen its elements under our addresses
                bits = code.array(flat.name, count(flat), "uint16", "global")
                code.emit(tirx.DeclBuffer(flat, data=tirx.buffer_data(bits)))
            else:
                code.emit(tirx.AllocBuffer(flat))

    def is_compact(self, flat: Buffer) -> bool:
        return not self._original[flat].ty.strides

    @property
    def has_scratch(self) -> bool:
        return bool(self._scratch)

    def reach(self, flat: Buffer) -> Expr:
        """A bound on the element count and on the size of any offset."""
        buffer = self._original[flat]
        pairs = zip(buffer.ty.shape, buffer.ty.strides, strict=False)
        return sum((i64(dim) * tirx.abs(i64(step)) for dim, step in pairs), count(flat))

    def _cheaper(self, division: Expr) -> Expr:
        """Positions and loop variables are not negative."""
        dividend = division.a
        while isinstance(dividend, tirx.Div | tirx.Mod):
            dividend = dividend.a
        counts = isinstance(dividend, tirx.Var) and dividend not in self._scalars
        return truncating(division) if counts or is_call(dividend, POSITION) else division

    def flatten(self, root: Any) -> Any:
        def offset(buffer: Buffer, indices: Sequence[Expr]) -> Expr:
            return rewrite(_offset(buffer, indices), DIVISIONS, self._cheaper)

        def load(node: Expr) -> Expr:
            flat = self._flat.get(node.source)
            return node if flat is None else flat[offset(node.source, node.indices)]

        def store(node: Any) -> Any:
            flat = self._flat.get(node.buffer)
            if flat is None:
                return node
            return tirx.BufferStore(flat, node.value, [offset(node.buffer, node.indices)])

        return rewrite(rewrite(root, tvm.ir.TensorLoad, load), tirx.BufferStore, store)


def row_number(target: Expr, along: Axes) -> tuple[Expr, Expr]:
    """A dense number for the row that `target` lies in, given the axes that run along the row."""
    kept: list[tuple[Expr, Expr]] = []
    dropping = False
    for index, dim in reversed(list(zip(target.indices, target.source.ty.shape, strict=True))):
        merged_away = dropping and is_constant(index, 0)
        runs_along = not loads(index) and any(uses(index, axis.var) for axis in along)
        dropping = merged_away or runs_along
        kept += [] if dropping else [(i64(index), i64(dim))]
    number = i64(0)
    for index, dim in reversed(kept):
        number = _append(number, dim, index)
    return number, i64(product(dim for _, dim in kept))


def count(flat: Buffer) -> Expr:
    return flat.ty.shape[0]


def total_bytes(flat: Buffer) -> Expr:
    return count(flat) * item_bytes(flat)


def _flat_alias(buffer: Buffer) -> Buffer:
    length = i64(product(buffer.ty.shape))
    alignment = buffer.ty.data_alignment
    return tirx.decl_buffer(
        [length], dtype_of(buffer), buffer.name, data_alignment=alignment, layout=None
    )


def _offset(buffer: Buffer, indices: Sequence[Expr]) -> Expr:
    offset = i64(0)
    if buffer.ty.strides:
        for index, step in zip(indices, buffer.ty.strides, strict=True):
            offset += i64(index) * i64(step)
    else:
        for index, dim in zip(indices, buffer.ty.shape, strict=True):
            offset = _append(offset, i64(dim), i64(index))
    offset += i64(buffer.ty.elem_offset)
    return simplify(offset) if collect(offset, DIVISIONS) else offset


def _append(outer: Expr, dim: Expr, index: Expr) -> Expr:
    """`outer * dim + index`. A quotient and its remainder rejoin, even for a symbolic `dim`."""
    if isinstance(outer, tirx.FloorDiv) and equal(outer.b, dim) and equal(index, outer.a % dim):
        return outer.a
    return outer * dim + index
