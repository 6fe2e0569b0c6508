"""Small tools for TIR expressions, shared by the definitions and their schedules."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeGuard, TypeVar, cast

import tvm
import tvm_ffi
from tvm import tirx

from ..spec import Dim, is_float
from ._types import Buffer, CallExpr, Expr, Var

Root = TypeVar("Root")  # a node, or a list of them

TRUE: Expr = tirx.const(True, "bool")
FALSE: Expr = tirx.const(False, "bool")
IF_THEN_ELSE = tirx.if_then_else(tirx.Var("condition", "bool"), 0, 1).op.name


def dtype_of(expr: Expr | Buffer) -> str:
    return str(expr.ty.dtype)


def i64(value: Dim) -> Expr:
    if isinstance(value, int | tirx.IntImm):
        return tirx.IntImm("int64", int(value))
    return cast(Expr, value).astype("int64")


def constant(number: float, dtype: str) -> Expr:
    exact = float(number) if is_float(dtype) else bool(number) if dtype == "bool" else int(number)
    return tirx.const(exact, dtype)


def guarded(condition: Expr, value: Expr, otherwise: Expr) -> Expr:
    """Returns `value` where `condition` holds, else `otherwise`. Only one side is evaluated."""
    return value if is_constant(condition, 1) else tirx.if_then_else(condition, value, otherwise)


def static(dim: Dim) -> Dim:
    """Returns `dim` as a Python int if it is a constant, and unchanged otherwise."""
    return int(dim) if isinstance(dim, tirx.IntImm) else dim


def unsigned(value: Dim) -> Expr:
    """Reinterprets a 64-bit integer as uint64. A plain cast could be dropped by the simplifier."""
    if isinstance(value, int | tirx.IntImm):
        return tirx.const(int(value) % 2**64, "uint64")
    expr = cast(Expr, value)
    return expr if dtype_of(expr) == "uint64" else tirx.reinterpret("uint64", i64(expr))


def bits_of(value: Expr) -> Expr:
    """Like `unsigned`, but safe for a value that may later be folded to a constant.

    TVM treats a reinterpreted constant 0 as a null pointer.
    """
    is_safe = isinstance(value, tirx.IntImm) or collect(value, tvm.ir.TensorLoad)
    return unsigned(value if is_safe else tirx.BitwiseOr(value, constant(0, dtype_of(value))))


def variable(name: str, dtype: str = "int64") -> Var:
    return tirx.Var(name, dtype)


def product(dims: Iterable[Dim]) -> Expr:
    total = i64(1)
    for dim in dims:
        total = total * i64(dim)
    return total


def all_of(conditions: Iterable[Expr]) -> Expr:
    return tirx.all(TRUE, *conditions)


def any_of(conditions: Iterable[Expr]) -> Expr:
    return tirx.any(FALSE, *conditions)


def is_constant(expr: Dim, value: int) -> bool:
    return isinstance(expr, int | tirx.IntImm) and int(expr) == value


def equal(first: object, second: object) -> bool:
    return bool(tvm_ffi.structural_equal(first, second))


def simplify(expr: Expr) -> Expr:
    return tvm.sym.Analyzer().simplify(expr)


def collect(root: object, kind: Any) -> list[Any]:
    """Every occurrence of a node of type `kind`, innermost first."""
    found: list[Any] = []
    tvm_ffi.structural_walk(root, (kind, found.append))
    return found


def distinct(exprs: Iterable[Root]) -> list[Root]:
    kept: list[Root] = []
    for expr in exprs:
        if not any(equal(expr, other) for other in kept):
            kept.append(expr)
    return kept


def rewrite(root: Root, kind: Any, replace: Callable[[Any], Any]) -> Root:
    """Pass every node of type `kind` through `replace`, innermost first."""
    return tvm_ffi.structural_map(root, (kind, replace))


def substitute(root: Root, values: Mapping[Any, Expr | Buffer]) -> Root:
    return rewrite(root, tirx.Var, lambda var: values.get(var, var)) if values else root


def uses(root: object, var: Expr | Buffer) -> bool:
    return any(var.same_as(found) for found in collect(root, tirx.Var))


def is_call(expr: object, name: str) -> TypeGuard[CallExpr]:
    return isinstance(expr, tvm.ir.Call) and getattr(expr.op, "name", None) == name


def calls(root: object, name: str) -> list[CallExpr]:
    return distinct(call for call in collect(root, tvm.ir.Call) if is_call(call, name))


def rewrite_calls(root: Root, name: str, replace: Callable[[CallExpr], Expr]) -> Root:
    return rewrite(root, tvm.ir.Call, lambda call: replace(call) if is_call(call, name) else call)


def ravel_index(coords: Sequence[Expr], shape: Sequence[Dim]) -> Expr:
    flat = i64(0)
    for coord, dim in zip(coords, shape, strict=True):
        flat = flat * i64(dim) + i64(coord)
    return flat


def unravel_index(flat: Expr, shape: Sequence[Dim]) -> list[Expr]:
    """One expression per axis for the row-major position `flat`, which must lie inside `shape`."""
    rest = i64(flat)
    coords = []
    for dim in reversed(list(shape)[1:]):
        divisor = i64(1 if is_constant(dim, 0) else dim)  # TVM refuses to fold a division by zero
        coords.append(rest % divisor)
        rest = rest // divisor
    return [rest, *reversed(coords)] if len(shape) else []
