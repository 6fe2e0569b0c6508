"""Reads the loops of a PrimFunc as a list of stages."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeGuard

import tvm
from tvm import s_tir, tirx

from topi import tir
from topi.spec import accumulator, is_integer
from topi.tir import Buffer, Code, Expr, Load, Root, Stmt, Var, i64

from ._stages import (
    Accumulate,
    Axes,
    Axis,
    Group,
    Loops,
    Map,
    Reduce,
    RowStep,
    S,
    Scatter,
    Stage,
    Winners,
    keep_axes,
    loads,
)

_ARITHMETIC = tirx.Add | tirx.Sub | tirx.Mul | tirx.FloorDiv | tirx.FloorMod | tirx.Min | tirx.Max


class UnknownFormError(Exception):
    """The function holds a statement that is none of the stages. The message says which."""


def parse(func: tirx.PrimFunc) -> tuple[list[Stage], list[Buffer]]:
    """The stages of `func`, and the scratch buffers between them."""
    scratch: list[Buffer] = []
    return [_without_unit_axes(stage) for stage in _walk(func.body, (), scratch)], scratch


def _walk(node: Stmt, axes: Axes, scratch: list[Buffer]) -> Iterator[Stage]:
    if isinstance(node, tirx.SeqStmt) and not axes:
        for child in node.seq:
            yield from _walk(child, axes, scratch)
    elif isinstance(node, tirx.For) and node.step is None:
        var = tir.variable(node.loop_var.name)
        body = tir.substitute(node.body, {node.loop_var: var.astype(tir.dtype_of(node.loop_var))})
        start, extent = node.min, i64(node.extent)
        if not tir.is_constant(start, 0):
            extent = i64(tir.simplify(start + node.extent)) - i64(start)
        axes = (*axes, Axis(var, extent))
        if node.kind == tirx.ForKind.SERIAL:
            for stage in _walk(body, axes, scratch):
                stage = stage if tir.dtype_of(node.loop_var) == "int64" else stage.map(_widened)
                yield (
                    stage
                    if tir.is_constant(start, 0)
                    else _shifted(stage, var, _widened(i64(start)))
                )
        elif (
            node.kind == tirx.ForKind.PARALLEL
            and len(axes) == 1
            and _is_plain(body)
            and tir.is_constant(start, 0)
        ):
            yield Loops(axes, body)
        else:
            raise UnknownFormError(f"the loop over {var.name} is already scheduled")
    elif _is_attribute(node, tir.UNSCHEDULED) and not axes:
        pass
    elif _is_attribute(node, tir.TOTAL) and not axes:
        for stage in _walk(node.body, (), scratch):
            yield replace(stage, is_total=True) if isinstance(stage, Scatter) else stage
    elif _is_attribute(node, tir.GROUP):
        yield _group(node, axes)
    elif _is_attribute(node, tir.EITHER) and not axes:
        choice, holds = node.body, node.body.condition
        for side, only_if in (choice.then_case, holds), (choice.else_case, tirx.Not(holds)):
            yield from (replace(stage, only_if=only_if) for stage in _walk(side, (), scratch))
    elif isinstance(node, s_tir.SBlockRealize):
        yield from _walk_block(node, axes, scratch)
    elif isinstance(node, tirx.BufferStore):
        yield _map(node, axes)
    else:
        yield _scatter(node, axes)


def _widened(root: Root) -> Root:
    """Rewrites arithmetic on 32-bit indices and lengths in 64 bits, as casts would hide strides."""

    def wide(value: Any) -> Expr:
        if (
            isinstance(value, tirx.Cast)
            and not loads(value)
            and is_integer(tir.dtype_of(value.value))
        ):
            return wide(value.value) if tir.dtype_of(value) in ("int32", "int64") else i64(value)
        if isinstance(value, _ARITHMETIC) and not loads(value) and tir.dtype_of(value) == "int32":
            return type(value)(wide(value.a), wide(value.b))
        return i64(value)

    def change(node: Any) -> Expr:
        if isinstance(node, tirx.Cast):
            return wide(node) if tir.dtype_of(node) == "int64" else node
        return node.source[tuple(map(wide, node.indices))]

    return tir.rewrite(root, (tirx.Cast, tvm.ir.TensorLoad), change)


def _shifted(stage: Stage, var: Var, start: Expr) -> Stage:
    if not isinstance(stage, Reduce) or any(var.same_as(axis.var) for axis in stage.axes):
        raise UnknownFormError(f"the loop over {var.name} does not start at 0")
    return stage.map(lambda part: tir.substitute(part, {var: start + var}))


def _walk_block(node: s_tir.SBlockRealize, axes: Axes, scratch: list[Buffer]) -> Iterator[Stage]:
    block = node.block
    if (
        block.match_buffers
        or not tir.is_constant(node.predicate, 1)
        or (axes and block.alloc_buffers)
    ):
        raise UnknownFormError(f"the block {block.name_hint} has a predicate or buffers of its own")
    scratch.extend(block.alloc_buffers)
    bindings = list(zip(block.iter_vars, node.iter_values, strict=True))
    values = {it.var: value for it, value in bindings}
    body = tir.substitute(block.body, values)
    if block.init is None:
        yield from _walk(body, axes, scratch)
        return
    reduced = [value for it, value in bindings if it.iter_type == tirx.IterVar.CommReduce]
    over = tuple(axis for axis in axes if tir.uses(reduced, axis.var))
    spatial = tuple(axis for axis in axes if axis not in over)
    yield _reduce(tir.substitute(block.init, values), body, spatial, over)


def _map(store: tirx.BufferStore, axes: Axes) -> Map:
    target = store.buffer[tuple(store.indices)]
    if tir.uses(store.value, store.buffer) and not tir.equal(store.value, target):
        raise UnknownFormError(f"a loop reads {store.buffer.name}, which it also writes")
    _require_distinct_targets(target, axes)
    return Map(axes, target, store.value)


def _require_distinct_targets(target: Load, axes: Axes) -> None:
    indices = [
        i64(index.value if isinstance(index, tirx.Cast) else index) for index in target.indices
    ]
    wide = [axis.var for axis in axes if not tir.is_constant(axis.extent, 1)]
    if not all(any(index.same_as(var) for index in indices) for var in wide):
        raise UnknownFormError(f"two iterations may write one element of {target.source.name}")


def _scatter(node: Stmt, axes: Axes) -> Scatter:
    guard = tir.TRUE
    if isinstance(node, tirx.IfThenElse) and node.else_case is None:
        guard, node = node.condition, node.then_case
    if _is_attribute(node, tir.WINNER):
        target, value, _ = tirx.stmt_list(node.body)
        return Winners(axes, target.value, value.value, guard, str(node.value.value))
    if _is_attribute(node, tir.ROW_STEP):
        target, term, rate, eps, *accumulator = (x.value for x in tirx.stmt_list(node.body)[:-1])
        return RowStep(axes, target, term, guard, "add", rate, eps, next(iter(accumulator), None))
    if _is_attribute(node, tir.ACCUMULATE):
        old, *shown, total, _ = tirx.stmt_list(node.body.body)
        reduction, include_self = str(node.body.value.value), bool(int(node.value))
        combiner, averages = "mul" if reduction == "mul" else "add", reduction == "mean"
        update = _update(shown, total)
        return Accumulate(axes, old.value, update, guard, combiner, averages, include_self)
    if not _is_attribute(node, tir.COMBINE):
        raise UnknownFormError(f"it holds a statement of the kind {type(node).__name__}")
    *shown, store = tirx.stmt_list(node.body)
    target = store.buffer[tuple(store.indices)]
    return Scatter(axes, target, _update(shown, store), guard, str(node.value.value))


def _update(shown: list[tirx.Evaluate], store: tirx.BufferStore) -> Expr:
    """Returns a scatter's update, or 0 if it is missing: TVM drops an `Evaluate` of integer 0."""
    return shown[0].value if shown else tirx.const(0, tir.dtype_of(store.buffer))


def _group(node: tirx.AttrStmt, axes: Axes) -> Group:
    order, counting = tirx.stmt_list(node.body)
    offsets = counting.buffer
    count = i64(offsets.ty.shape[0]) - 1
    return Group(axes, counting.indices[0], count, order.value, offsets[i64(0)])


def _is_attribute(node: Stmt, key: str) -> TypeGuard[tirx.AttrStmt]:
    return isinstance(node, tirx.AttrStmt) and node.attr_key == key


def _reduce(init: Stmt, step: Stmt, axes: Axes, over: Axes) -> Stage:
    if not isinstance(step, tirx.BufferStore) or not isinstance(init, tirx.BufferStore):
        if not _is_plain(step):
            raise UnknownFormError("a reduction holds blocks or scheduled loops")
        code = Code()
        code.emit(init)
        with code.grid([axis.extent for axis in over]) as steps:
            code.emit(tir.substitute(step, dict(zip((a.var for a in over), steps, strict=True))))
        return Loops(axes, code.result())
    target = step.buffer[tuple(step.indices)]
    _require_distinct_targets(target, axes)
    dtype = tir.dtype_of(target)
    if isinstance(step.value, tirx.Add) and tir.equal(step.value.a, target):
        total = tir.variable("total", accumulator(dtype))
        value = tirx.Add(total, step.value.b.astype(accumulator(dtype)))
    else:
        total = tir.variable("total", dtype)
        value = tir.rewrite(
            step.value, tvm.ir.TensorLoad, lambda x: total if tir.equal(x, target) else x
        )
    return Reduce(
        axes,
        target,
        value,
        over,
        total,
        init.value.astype(tir.dtype_of(total)),
        total.astype(dtype),
    )


def _is_plain(body: Stmt) -> bool:
    loops = tir.collect(body, tirx.For)
    return not tir.collect(body, s_tir.SBlock) and all(x.kind == tirx.ForKind.SERIAL for x in loops)


def _without_unit_axes(stage: S) -> S:
    if isinstance(stage, RowStep | Winners):
        return stage
    zeros = {axis.var: i64(0) for axis in stage.all_axes() if tir.is_constant(axis.extent, 1)}
    return keep_axes(
        stage.map(lambda part: tir.substitute(part, zeros)), lambda a: a.var not in zeros
    )
