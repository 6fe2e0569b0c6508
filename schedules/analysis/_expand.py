"""Writes the formulas out, once a function's loops are written.

TVM copies a bound value into every use when it generates code, so nested formulas would take it
minutes. Hence a value that is used twice goes through a cell, which costs nothing once compiled.
"""

from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from topi.tir import (
    FORMULA,
    IF_THEN_ELSE,
    Code,
    Expr,
    Stmt,
    collect,
    dtype_of,
    has_formula,
    is_call,
    repeats_arguments,
    rewrite_calls,
    substitute,
    uses,
    written_out,
)

_DEEPEST_IN_VECTORS = 2  # a vector loop can have no cells
_STATEMENTS = tirx.BufferStore, tirx.Bind, tirx.Evaluate, tirx.IfThenElse, tirx.For


def with_formulas_expanded(body: Stmt, rounded: Callable[[Expr], Expr]) -> Stmt:
    """`rounded` is given each product of floats, to keep it from being fused into a sum."""
    if not has_formula(body):
        return body

    def in_place(root: Any) -> Any:
        return rewrite_calls(
            root, FORMULA, lambda call: written_out(call, call.args[1:], lambda x: x, rounded)
        )

    def statement(node: Any) -> Stmt:
        code = Code()
        if isinstance(node, tirx.For):
            if node.kind != tirx.ForKind.VECTORIZED or not has_formula(node.body):
                return node
            is_one_store = isinstance(node.body, tirx.BufferStore)
            inner = _lowered(code, node.body, rounded, node.loop_var) if is_one_store else node.body
            is_deep = _depth(inner) > _DEEPEST_IN_VECTORS
            kind, inner = (tirx.ForKind.SERIAL, inner) if is_deep else (node.kind, in_place(inner))
            code.emit(tirx.For(node.loop_var, node.min, node.extent, kind, inner))
        elif isinstance(node, tirx.IfThenElse):
            if not has_formula(node.condition):
                return node
            condition = _lowered(code, node.condition, rounded)
            code.emit(tirx.IfThenElse(condition, node.then_case, node.else_case))
        elif has_formula(node):
            code.emit(_lowered(code, node, rounded))
        else:
            return node
        return code.result()

    return in_place(tvm_ffi.structural_map(body, (_STATEMENTS, statement), order="pre"))


def _lowered(
    code: Code, root: Any, rounded: Callable[[Expr], Expr], lane: Expr | None = None
) -> Any:
    """`root` without the formulas that `code` now computes: all that do not use `lane`."""

    def let(value: Expr) -> Expr:
        is_simple = isinstance(value, tirx.Var | tirx.IntImm | tirx.FloatImm)
        return value if is_simple else code.cell("value", value)[0]

    lazy: list[tuple[Expr, Expr]] = []

    def visit(call: Any) -> Expr:
        is_fixed = lane is None or not uses(call, lane)
        if is_call(call, FORMULA) and is_fixed:
            arguments = [_lowered(code, x, rounded) for x in call.args[1:]]
            return written_out(call, arguments, let, rounded)
        if not is_call(call, IF_THEN_ELSE) or not has_formula(list(call.args[1:])):
            return call
        condition, *sides = call.args
        if not is_fixed:  # what its sides read may not be there, so it stays whole
            lazy.append((tirx.Var("choice", call.ty), call))
            return lazy[-1][0]
        result = code.array("choice", 1, dtype_of(call))
        stores = (lambda x=x: code.store(result, 0, _lowered(code, x, rounded)) for x in sides)
        code.branch(_lowered(code, condition, rounded), *stores)
        return result[0]

    return substitute(tvm_ffi.structural_map(root, (tvm.ir.Call, visit), order="pre"), dict(lazy))


def _depth(root: object) -> int:
    """How deeply the formulas that repeat their arguments are nested."""
    depths: dict[Expr, int] = {}
    for call in filter(repeats_arguments, collect(root, tvm.ir.Call)):  # innermost first
        inner = (depths.get(x, 0) for x in collect(list(call.args), tvm.ir.Call))
        depths[call] = 1 + max(inner, default=0)
    return max(depths.values(), default=0)
