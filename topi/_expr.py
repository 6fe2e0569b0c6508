"""Small tools for TIR expressions, shared by the definitions and their schedules."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import tvm
import tvm_ffi
from tvm import tirx

Expr: TypeAlias = Any  # tvm.ir.Expr, whose operators TVM adds at run time
Dim: TypeAlias = Any  # a Python int, or an Expr where the length is symbolic

TRUE, FALSE = tirx.const(True, "bool"), tirx.const(False, "bool")
IF_THEN_ELSE = tirx.if_then_else(tirx.Var("condition", "bool"), 0, 1).op.name


def dtype_of(expr: Expr) -> str:
    return str(expr.ty.dtype)


def i64(value: Dim) -> Expr:
    if isinstance(value, int | tirx.IntImm):
        return tirx.IntImm("int64", int(value))
    return value.astype("int64")


def unsigned(value: Dim) -> Expr:
    """The bits of a 64-bit integer as uint64. TVM's simplifier may drop a cast, but not this."""
    if isinstance(value, int | tirx.IntImm) and int(value) >= 0:
        return tirx.const(int(value), "uint64")
    return value if dtype_of(value) == "uint64" else tirx.reinterpret("uint64", i64(value))


def variable(name: str, dtype: str = "int64") -> Expr:
    return tirx.Var(name, dtype)


def product(dims: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for dim in dims:
        total = total * (dim if isinstance(dim, int) else i64(dim))
    return total


def all_of(conditions: Iterable[Expr]) -> Expr:
    return tirx.all(TRUE, *conditions)


def any_of(conditions: Iterable[Expr]) -> Expr:
    return tirx.any(FALSE, *conditions)


def is_constant(expr: Expr, value: int) -> bool:
    return isinstance(expr, int | tirx.IntImm) and int(expr) == value


def equal(first: Expr, second: Expr) -> bool:
    return bool(tvm_ffi.structural_equal(first, second))


def simplify(expr: Expr) -> Expr:
    return tvm.sym.Analyzer().simplify(expr)


def collect(root: Any, kind: Any) -> list[Any]:
    """Every occurrence of a node of type `kind`, innermost first."""
    found: list[Any] = []
    tvm_ffi.structural_walk(root, (kind, found.append))
    return found


def distinct(exprs: Iterable[Expr]) -> list[Expr]:
    kept: list[Expr] = []
    for expr in exprs:
        if not any(equal(expr, other) for other in kept):
            kept.append(expr)
    return kept


def rewrite(root: Any, kind: Any, replace: Callable[[Any], Any]) -> Any:
    """Pass every node of type `kind` through `replace`, innermost first."""
    return tvm_ffi.structural_map(root, (kind, replace))


def substitute(root: Any, values: Mapping[Expr, Expr]) -> Any:
    return rewrite(root, tirx.Var, lambda var: values.get(var, var)) if values else root


def uses(root: Any, var: Expr) -> bool:
    return any(var.same_as(found) for found in collect(root, tirx.Var))


def is_call(expr: Expr, name: str) -> bool:
    return isinstance(expr, tvm.ir.Call) and getattr(expr.op, "name", None) == name


def calls(root: Any, name: str) -> list[Expr]:
    return distinct(call for call in collect(root, tvm.ir.Call) if is_call(call, name))


def rewrite_calls(root: Any, name: str, replace: Callable[[Expr], Expr]) -> Any:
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
