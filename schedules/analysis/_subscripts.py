"""Finds the gathers in tensor expressions that are not ours, and marks them as ours are."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tvm
from tvm import s_tir, tirx

from topi.tir import (
    IF_THEN_ELSE,
    POSITION,
    REQUIRE,
    USERS_POSITION,
    Call,
    Expr,
    Load,
    Position,
    Stmt,
    Var,
    all_of,
    calls,
    collect,
    constant,
    dtype_of,
    equal,
    guarded,
    is_call,
    position,
    positions,
    rewrite,
    rewrite_calls,
    uses,
    without_checks,
)

from ._stages import loads


def with_gathers_marked(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Each subscript that is made from a loaded value becomes a position under `strict`."""
    blocks = collect(func.body, s_tir.SBlock)
    foreign = [x for x in blocks if isinstance(x.body, tirx.BufferStore) and _is_foreign(x)]
    ragged = [x.var for block in foreign for x in block.iter_vars if loads(x.dom)]
    changed = {block.body: _marked_store(block.body, ragged) for block in foreign}
    changed = {old: new for old, new in changed.items() if new is not None}
    if not changed and not ragged:
        return func

    def marked_loop(loop: tirx.For) -> Stmt:
        if calls(loop.extent, REQUIRE) or not loads(bounds := [loop.min, loop.extent]):
            return loop
        first, extent = _marked(bounds, [])
        return tirx.For(loop.loop_var, first, extent, loop.kind, loop.body, loop.thread_binding)

    body = rewrite(func.body, tirx.BufferStore, lambda store: changed.get(store, store))
    return func.with_body(rewrite(body, tirx.For, marked_loop) if ragged else body)


def _is_foreign(block: s_tir.SBlock) -> bool:
    """Our own definitions have made their checks."""
    parts = [block.body, *(x.dom for x in block.iter_vars)]
    return not calls(parts, REQUIRE) and all(x.operator == USERS_POSITION for x in positions(parts))


def _marked_store(store: tirx.BufferStore, ragged: list[Var]) -> Stmt | None:
    target, value = _marked([store.buffer[tuple(store.indices)], store.value], ragged)
    if not positions([target, value]):
        return None
    return tirx.BufferStore(store.buffer, _with_conditions(value), target.indices)


def _marked(roots: list[Any], ragged: Sequence[Var]) -> Any:
    """`ragged` are the variables of the loops whose bounds are loaded."""

    def subscript(load: Load, axis: int) -> Expr:
        index, length = load.indices[axis], load.source.ty.shape[axis]
        is_data = bool(loads(index)) or any(uses(index, var) for var in ragged)
        if not is_data or is_call(index.value if isinstance(index, tirx.Cast) else index, POSITION):
            return index
        name = load.source.name.encode("ascii", "backslashreplace").decode().replace("%", "%%")
        return position(index, length, "strict", USERS_POSITION, f"axis {axis} of {name}")

    def marked(load: Load) -> Expr:
        found = load.source[tuple(subscript(load, k) for k in range(len(load.indices)))]
        kept = (x >= 0 for x in found.indices if is_call(x, POSITION) and Position.of(x).drops)
        return (
            guarded(all_of(kept), found, constant(0, dtype_of(load))) if positions(found) else load
        )

    return rewrite(roots, tvm.ir.TensorLoad, marked)


def _with_conditions(value: Expr) -> Expr:
    """A position in a branch is checked only where that branch is taken."""

    def parts_of(node: Any) -> Sequence[Expr]:
        if isinstance(node, tirx.Select):
            return node.condition, node.true_value, node.false_value
        return node.args if is_call(node, IF_THEN_ELSE) else ()

    def only_condition(node: Expr) -> Expr:
        parts = parts_of(node)
        return tirx.call_pure_extern(dtype_of(node), "choice", parts[0]) if parts else node

    certain = calls(rewrite(value, (tirx.Select, tvm.ir.Call), only_condition), POSITION)

    def within(condition: Expr, side: Expr) -> Expr:
        def conditional(call: Call) -> Expr:
            if any(equal(call, x) for x in certain):
                return call
            index = Position.of(call)  # the condition may be what keeps its loads in range
            raw = guarded(condition, index.raw, constant(0, dtype_of(index.raw)))
            return replace(index, raw=raw).only_if(condition).marker()

        return rewrite_calls(side, POSITION, conditional)

    def branch(node: Expr) -> Expr:
        if not (parts := parts_of(node)) or not positions(list(parts[1:])):
            return node
        condition, then, otherwise = parts
        plain = without_checks(condition)
        return tirx.if_then_else(condition, within(plain, then), within(tirx.Not(plain), otherwise))

    return rewrite(value, (tirx.Select, tvm.ir.Call), branch)
