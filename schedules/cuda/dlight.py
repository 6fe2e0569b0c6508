"""Functions that index nothing, matmul among them, are scheduled by TVM's dlight."""

from contextlib import suppress
from typing import Any

import tvm
from tvm import s_tir, te, tirx
from tvm.target import Target

from topi import tir
from topi.tir import Code, Stmt, i64

from ..analysis import with_locals_on_stack
from . import _runtime

__all__ = ["schedule", "skip_empty_launches"]

_MOST_BLOCKS_YZ = 65535
_FUSED = {"float32": "fmaf", "float64": "fma"}


def schedule(func: tirx.PrimFunc, target: Target) -> tirx.PrimFunc:
    from tvm.s_tir import dlight  # slow to import, and of no use on a CPU

    gpu = dlight.gpu
    rules = (gpu.Matmul(), gpu.GEMV(), gpu.Reduction(), gpu.GeneralReduction(), gpu.Fallback())
    for rule in rules:  # each leaves a function that is already scheduled as it is
        # Some decline an unusual shape by failing an assertion.
        with target, suppress(AssertionError):
            func = dlight.ApplyDefaultSchedule(rule)(tvm.IRModule({"main": func}))["main"]
    return func.with_body(_with_our_scratch(_with_valid_grids(_with_fused_products(func.body))))


def _with_fused_products(body: Stmt) -> Stmt:
    """Rewrites `total += a * b` as an explicit fused multiply-add.

    We compile without contraction, which would otherwise halve the speed of a matrix product.
    """

    def fuse(store: tirx.BufferStore) -> Stmt:
        total, name = store.value, _FUSED.get(tir.dtype_of(store.value))
        if not (name and isinstance(total, tirx.Add) and isinstance(total.b, tirx.Mul)):
            return store
        if not tir.equal(total.a, store.buffer[tuple(store.indices)]):
            return store
        fused = tirx.call_pure_extern(tir.dtype_of(total), name, total.b.a, total.b.b, total.a)
        return tirx.BufferStore(store.buffer, fused, store.indices)

    return tir.rewrite(body, tirx.BufferStore, fuse)


def _is_grid(loop: tirx.For) -> bool:
    return loop.thread_binding is not None and loop.thread_binding.thread_tag.startswith("blockIdx")


def _with_valid_grids(body: Stmt) -> Stmt:
    """Flattens each grid whose y or z axis might exceed CUDA's limit of 65,535 blocks."""
    loops = [x for x in tir.collect(body, tirx.For) if _is_grid(x)]
    inner = {x for loop in loops for x in tir.collect(loop.body, tirx.For)}
    outermost = {loop.loop_var for loop in loops if loop not in inner}
    return tir.rewrite(body, tirx.For, lambda x: _as_one_axis(x) if x.loop_var in outermost else x)


def _as_one_axis(kernel: tirx.For) -> Stmt:
    loops = [x for x in tir.collect(kernel, tirx.For) if _is_grid(x)]
    extents = {loop.thread_binding.thread_tag: i64(loop.extent) for loop in loops}
    later = (extent for tag, extent in extents.items() if tag != "blockIdx.x")
    if all(isinstance(x, tirx.IntImm) and int(x) <= _MOST_BLOCKS_YZ for x in later):
        return kernel
    code, total, axis = Code(), tir.product(extents.values()), te.thread_axis("blockIdx.x")
    with code.loop("block", total, tirx.ForKind.THREAD_BINDING, axis) as rest:
        coords = {}
        for tag, extent in sorted(extents.items()):
            coords[tag], rest = rest % tirx.max(extent, 1), rest // tirx.max(extent, 1)
        values = {
            x.loop_var: coords[x.thread_binding.thread_tag].astype(tir.dtype_of(x.loop_var))
            for x in loops
        }
        code.emit(
            tir.substitute(
                tir.rewrite(kernel, tirx.For, lambda x: x.body if _is_grid(x) else x), values
            )
        )
    return code.result()


def _with_our_scratch(body: Stmt) -> Stmt:
    """Takes the global buffers out of the root block, where TVM would serve them from its pool."""
    if not isinstance(body, s_tir.SBlockRealize):
        return body
    root, code = body.block, Code()
    scratch = [x for x in root.alloc_buffers if x.ty.storage_scope == "global"]
    if not scratch:
        return body
    kept = [x for x in root.alloc_buffers if x.ty.storage_scope != "global"]
    with _runtime.helpers(code):
        for buffer in scratch:
            code.emit(tirx.AllocBuffer(buffer))
        block = s_tir.SBlock(
            [], [], [], root.name_hint, root.body, None, kept, [], root.annotations
        )
        code.emit(s_tir.SBlockRealize([], True, block))
    return with_locals_on_stack(_runtime.with_stream_ordered_scratch(code.result()))


@tirx.transform.prim_func_pass(opt_level=0, name="takeput.SkipEmptyLaunches")
def skip_empty_launches(func: tirx.PrimFunc, module: tvm.IRModule, context: Any) -> tirx.PrimFunc:
    """Skips each launch whose grid is empty.

    TVM would launch one block, and dlight's kernels would then run out of bounds. This pass runs
    after lowering, which refuses a barrier under any `if`, even the host's.
    """

    def guard(statement: tirx.Evaluate) -> Stmt:
        call = statement.value
        if not tir.is_call(call, "tirx.call_ffi_kernel"):
            return statement
        code, tags = Code(), statement.value.attrs.launch_params
        extents = zip(tags, list(call.args)[-len(tags) :], strict=True)
        with code.when(tir.all_of(x > 0 for tag, x in extents if tag.startswith("blockIdx"))):
            code.emit(statement)
        return code.result()

    return func.with_body(tir.rewrite(func.body, tirx.Evaluate, guard))
