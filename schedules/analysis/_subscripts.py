"""Finds the gathers in a user's own tensor expressions, and adds position markers to them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tvm
from tvm import s_tir, tirx

from topi import tir
from topi.tir import CallExpr, Expr, Load, Position, Stmt, Var, i64

from ._stages import loads

_STATEMENTS = tirx.BufferStore, tirx.Bind  # a reduction with several results has both


def with_gathers_marked(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Each subscript that is made from a loaded value becomes a position under `strict`."""
    blocks = [x for x in tir.collect(func.body, s_tir.SBlock) if _is_foreign(x)]
    ragged = [x.var for block in blocks for x in block.iter_vars if loads(x.dom)]
    statements = [x for block in blocks for x in tirx.stmt_list(block.body)]
    loaded = ragged + [x.var for x in statements if isinstance(x, tirx.Bind)]
    changed = {x: new for x in statements if (new := _marked_statement(x, loaded)) is not None}
    if not changed and not ragged:
        return func

    def marked_loop(loop: tirx.For) -> Stmt:
        if tir.calls(loop.extent, tir.REQUIRE) or not loads(bounds := [loop.min, loop.extent]):
            return loop
        first, extent = _marked(bounds, [])
        return tirx.For(loop.loop_var, first, extent, loop.kind, loop.body, loop.thread_binding)

    body = tir.rewrite(func.body, _STATEMENTS, lambda x: changed.get(x, x))
    return func.with_body(tir.rewrite(body, tirx.For, marked_loop) if ragged else body)


def _is_foreign(block: s_tir.SBlock) -> bool:
    """Whether `block` is a user's `te.compute`, rather than a definition with checks of its own."""
    if not all(isinstance(x, _STATEMENTS) for x in tirx.stmt_list(block.body)):
        return False
    parts = [block.body, *(x.dom for x in block.iter_vars)]
    return not tir.calls(parts, tir.REQUIRE) and all(
        x.operator == tir.USERS_POSITION for x in tir.positions(parts)
    )


def _marked_statement(node: Any, loaded: list[Var]) -> Stmt | None:
    is_store = isinstance(node, tirx.BufferStore)
    value, *target = _marked(
        [node.value, *([node.buffer[tuple(node.indices)]] if is_store else [])], loaded
    )
    if not tir.positions([value, *target]):
        return None
    value = _with_conditions(value)
    return (
        tirx.BufferStore(node.buffer, value, target[0].indices)
        if is_store
        else tirx.Bind(node.var, value)
    )


def _marked(roots: list[Any], loaded: Sequence[Var]) -> Any:
    """Wraps each data-dependent subscript in `roots` in a position marker.

    `loaded` lists the variables that hold loaded values, or loop between loaded bounds.
    """

    def subscript(load: Load, axis: int) -> Expr:
        index, length = load.indices[axis], i64(load.source.ty.shape[axis])
        if (own := _position_in(index)) is not None and tir.equal(Position.of(own).length, length):
            return index
        if not (
            loads(index) or tir.positions(index) or any(tir.uses(index, var) for var in loaded)
        ):
            return index
        name = load.source.name.encode("ascii", "backslashreplace").decode().replace("%", "%%")
        return tir.position(index, length, "strict", tir.USERS_POSITION, f"axis {axis} of {name}")

    def marked(load: Load) -> Expr:
        found = load.source[tuple(subscript(load, k) for k in range(len(load.indices)))]
        own = (x for x in map(_position_in, load.indices) if x is not None)
        kept = tir.all_of(x >= 0 for x in own if Position.of(x).drops)
        return (
            tir.guarded(kept, found, tir.constant(0, tir.dtype_of(load)))
            if tir.positions(found)
            else load
        )

    return tir.rewrite(roots, tvm.ir.TensorLoad, marked)


def _position_in(index: Expr) -> CallExpr | None:
    """Returns `index` without its casts if it is a position marker, and otherwise None."""
    while isinstance(index, tirx.Cast) and tir.dtype_of(index) in ("int32", "int64"):
        index = index.value
    return index if tir.is_call(index, tir.POSITION) else None


def _with_conditions(value: Expr) -> Expr:
    """Makes each position in a branch conditional, so it is checked only in that branch."""

    def parts_of(node: Any) -> Sequence[Expr]:
        if isinstance(node, tirx.Select):
            return node.condition, node.true_value, node.false_value
        return node.args if tir.is_call(node, tir.IF_THEN_ELSE) else ()

    def only_condition(node: Expr) -> Expr:
        parts = parts_of(node)
        return tirx.call_pure_extern(tir.dtype_of(node), "choice", parts[0]) if parts else node

    certain = tir.calls(
        tir.rewrite(value, (tirx.Select, tvm.ir.Call), only_condition), tir.POSITION
    )

    def within(condition: Expr, side: Expr) -> Expr:
        def conditional(call: CallExpr) -> Expr:
            if any(tir.equal(call, x) for x in certain):
                return call
            index = Position.of(call)  # the condition may be what keeps its loads in range
            raw = tir.guarded(condition, index.raw, tir.constant(0, tir.dtype_of(index.raw)))
            return replace(index, raw=raw).only_if(condition).marker()

        return tir.rewrite_calls(side, tir.POSITION, conditional)

    def branch(node: Expr) -> Expr:
        if not (parts := parts_of(node)) or not tir.positions(list(parts[1:])):
            return node
        condition, then, otherwise = parts
        plain = tir.without_checks(condition)
        return tirx.if_then_else(condition, within(plain, then), within(tirx.Not(plain), otherwise))

    return tir.rewrite(value, (tirx.Select, tvm.ir.Call), branch)
