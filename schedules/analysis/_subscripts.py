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
    i64,
    is_call,
    position,
    positions,
    rewrite,
    rewrite_calls,
    uses,
    without_checks,
)

from ._stages import loads

_STATEMENTS = tirx.BufferStore, tirx.Bind  # a reduction with several results has both


def with_gathers_marked(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Each subscript that is made from a loaded value becomes a position under `strict`."""
    blocks = [x for x in collect(func.body, s_tir.SBlock) if _is_foreign(x)]
    ragged = [x.var for block in blocks for x in block.iter_vars if loads(x.dom)]
    statements = [x for block in blocks for x in tirx.stmt_list(block.body)]
    loaded = ragged + [x.var for x in statements if isinstance(x, tirx.Bind)]
    changed = {x: new for x in statements if (new := _marked_statement(x, loaded)) is not None}
    if not changed and not ragged:
        return func

    def marked_loop(loop: tirx.For) -> Stmt:
        if calls(loop.extent, REQUIRE) or not loads(bounds := [loop.min, loop.extent]):
            return loop
        first, extent = _marked(bounds, [])
        return tirx.For(loop.loop_var, first, extent, loop.kind, loop.body, loop.thread_binding)

    body = rewrite(func.body, _STATEMENTS, lambda x: changed.get(x, x))
    return func.with_body(rewrite(body, tirx.For, marked_loop) if ragged else body)


def _is_foreign(block: s_tir.SBlock) -> bool:
    """Whether it is one element of a `te.compute`. Our own definitions have made their checks."""
    if not all(isinstance(x, _STATEMENTS) for x in tirx.stmt_list(block.body)):
        return False
    parts = [block.body, *(x.dom for x in block.iter_vars)]
    return not calls(parts, REQUIRE) and all(x.operator == USERS_POSITION for x in positions(parts))


def _marked_statement(node: Any, loaded: list[Var]) -> Stmt | None:
    is_store = isinstance(node, tirx.BufferStore)
    value, *target = _marked(
        [node.value, *([node.buffer[tuple(node.indices)]] if is_store else [])], loaded
    )
    if not positions([value, *target]):
        return None
    value = _with_conditions(value)
    return (
        tirx.BufferStore(node.buffer, value, target[0].indices)
        if is_store
        else tirx.Bind(node.var, value)
    )


def _marked(roots: list[Any], loaded: Sequence[Var]) -> Any:
    """`loaded` are the variables that hold loaded values, or run between them."""

    def subscript(load: Load, axis: int) -> Expr:
        index, length = load.indices[axis], i64(load.source.ty.shape[axis])
        if (own := _position_in(index)) is not None and equal(Position.of(own).length, length):
            return index
        if not (loads(index) or positions(index) or any(uses(index, var) for var in loaded)):
            return index
        name = load.source.name.encode("ascii", "backslashreplace").decode().replace("%", "%%")
        return position(index, length, "strict", USERS_POSITION, f"axis {axis} of {name}")

    def marked(load: Load) -> Expr:
        found = load.source[tuple(subscript(load, k) for k in range(len(load.indices)))]
        own = (x for x in map(_position_in, load.indices) if x is not None)
        kept = all_of(x >= 0 for x in own if Position.of(x).drops)
        return guarded(kept, found, constant(0, dtype_of(load))) if positions(found) else load

    return rewrite(roots, tvm.ir.TensorLoad, marked)


def _position_in(index: Expr) -> Call | None:
    """The marker that a subscript is, in whatever type."""
    while isinstance(index, tirx.Cast) and dtype_of(index) in ("int32", "int64"):
        index = index.value
    return index if is_call(index, POSITION) else None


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
