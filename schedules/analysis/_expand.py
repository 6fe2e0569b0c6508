"""Expands the formulas, after the rules have written a function's loops.

TVM copies a bound value into every use when it generates code, so nested formulas would take it
minutes. Hence a value that is used twice goes through a cell, which costs nothing once compiled.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from topi import tir
from topi.tir import Code, Expr, Stmt

_MAX_INLINE_DEPTH = 2  # for formulas in a vectorised branch, which cannot use cells
_STATEMENTS = tirx.BufferStore, tirx.Bind, tirx.Evaluate, tirx.IfThenElse, tirx.For
# On a CPU these become polynomials, which repeat their argument as formulas do.
_POLYNOMIALS = [f"tirx.{x}" for x in ("exp", "tanh", "erf", "log", "log1p", "sin", "cos")]
Rounded = Callable[[Expr], Expr]


def with_formulas_expanded(body: Stmt, rounded: Rounded) -> Stmt:
    """Expands every formula in `body`. `rounded` wraps each float product to prevent an FMA."""
    if not _needs_cells(body):
        return body

    def statement(node: Any) -> Stmt:
        is_loop, is_branch = isinstance(node, tirx.For), isinstance(node, tirx.IfThenElse)
        own = node.condition if is_branch else node
        if (is_loop and node.kind != tirx.ForKind.VECTORIZED) or not _needs_cells(own):
            return node
        cells = _Cells(Code(), rounded, node if is_loop else None)
        if is_loop:
            is_one_store = isinstance(node.body, tirx.BufferStore)
            cells.in_lanes(cells.lowered(node.body) if is_one_store else node.body)
        elif is_branch:
            cells.code.emit(tirx.IfThenElse(cells.lowered(own), node.then_case, node.else_case))
        else:
            cells.code.emit(cells.lowered(node))
        return cells.code.result()

    return _in_place(tvm_ffi.structural_map(body, (_STATEMENTS, statement), order="pre"), rounded)


@dataclass(frozen=True)
class _Cells:
    """Computes the parts of one statement ahead of it. In a vector `loop`, a cell has lanes."""

    code: Code
    rounded: Rounded
    loop: Any = None

    def lowered(self, root: Any) -> Any:
        whole: dict[Expr, Expr] = {}

        def visit(call: Any) -> Expr:
            if tir.is_call(call, tir.FORMULA):
                return tir.written_out(
                    call, list(map(self.lowered, call.args[1:])), self._cell, self.rounded
                )
            if _is_polynomial(call):
                argument = self.lowered(call.args[0])
                is_deep = _depth(list(call.args)) or _is_emulated(call)
                argument = self._cell(argument) if is_deep else argument
                value = tirx.call_intrin(tir.dtype_of(call), call.op.name, argument)
                # TVM cannot vectorise a product in which a polynomial is the same in all lanes.
                return value if self.loop is None or self._varies(value) else self._cell(value)
            if not tir.is_call(call, tir.IF_THEN_ELSE) or not _needs_cells(list(call.args[1:])):
                return call
            if not self._varies(call):
                return self._branched(call)
            whole[stand_in := tirx.Var("choice", call.ty)] = call  # its loads need its condition
            return stand_in

        return tir.substitute(
            tvm_ffi.structural_map(root, (tvm.ir.Call, visit), order="pre"), whole
        )

    def in_lanes(self, body: Stmt) -> None:
        loop, is_deep = self.loop, _depth(body) > _MAX_INLINE_DEPTH
        kind = tirx.ForKind.SERIAL if is_deep else loop.kind
        body = body if is_deep else _in_place(body, self.rounded)
        self.code.emit(tir.fresh_copy(tirx.For(loop.loop_var, loop.min, loop.extent, kind, body)))

    def _varies(self, value: Expr) -> bool:
        return self.loop is not None and tir.uses(value, self.loop.loop_var)

    def _cell(self, value: Expr) -> Expr:
        if isinstance(value, tirx.IntImm):
            return value
        if not self._varies(value):
            return self.code.cell("value", value)[0]
        if tir.dtype_of(value) == "bool":  # a vector of them has no form in memory
            return value
        lanes, lane = (
            self.code.array("values", self.loop.extent, tir.dtype_of(value)),
            self.loop.loop_var,
        )
        self.in_lanes(tirx.BufferStore(lanes, value, [lane]))
        return lanes[lane]

    def _branched(self, call: Any) -> Expr:
        condition, *sides = call.args
        result = self.code.array("choice", 1, tir.dtype_of(call))
        stores = (lambda x=x: self.code.store(result, 0, self.lowered(x)) for x in sides)
        self.code.branch(self.lowered(condition), *stores)
        return result[0]


def _in_place(root: Any, rounded: Rounded) -> Any:
    return tir.rewrite_calls(
        root, tir.FORMULA, lambda x: tir.written_out(x, x.args[1:], lambda y: y, rounded)
    )


def _is_polynomial(call: Any) -> bool:
    return getattr(call.op, "name", "") in _POLYNOMIALS


def _needs_cells(root: object) -> bool:
    is_emulated = any(map(_is_emulated, tir.collect(root, tvm.ir.Call)))
    return is_emulated or tir.has_formula(root) or _depth(root) > _MAX_INLINE_DEPTH


def _is_emulated(call: Any) -> bool:
    """Whether `call` is a float32 polynomial whose argument involves an emulated type.

    Without a cell it could not bind that argument, and would fall back to the C library.
    """
    return _is_polynomial(call) and tir.dtype_of(call) == "float32" and tir.has_emulated_type(call)


def _depth(root: object) -> int:
    """How deeply the functions that repeat their arguments are nested."""
    depths: dict[Expr, int] = {}
    for call in tir.collect(root, tvm.ir.Call):  # innermost first
        if tir.repeats_arguments(call) or _is_polynomial(call):
            inner = (depths.get(x, 0) for x in tir.collect(list(call.args), tvm.ir.Call))
            depths[call] = 1 + max(inner, default=0)
    return max(depths.values(), default=0)
