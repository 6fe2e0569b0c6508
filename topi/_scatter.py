"""The scatter primitive: a copy of the data, then the plain loop over the indices."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
from tvm import te, tirx
from tvm.ir import StringImm

from ._code import Buffer, Code
from ._expr import TRUE, Expr, dtype_of, i64, product
from ._plan import Access, Coords, extern, guarded
from ._rule import element, is_float, shape_of
from ._wrapping import wrapping

COMBINE = "takeput.combine"  # the attribute that tells a schedule which combiner a loop applies
EITHER = "takeput.either"  # marks an if/else on lengths whose sides are whole loop nests
_COUNT_BITS = 32
REDUCTIONS = ("update", "add", "mul", "min", "max", "mean")
Update = Callable[[Coords], Expr]


def combine(combiner: str, old: Expr, new: Expr) -> Expr:
    """One step of a scatter. On a tie, min and max keep what was there."""
    dtype = dtype_of(old)
    if combiner == "update":
        return new
    if combiner == "divide":
        # A row that no index names has a count of 0 or 1, and keeps its very bits.
        return tirx.Select(new > 1, _quotient(old, tirx.max(new, 1)).astype(dtype), old)
    if dtype == "bool":
        return tirx.Or(old, new) if combiner in ("add", "max") else tirx.And(old, new)
    if combiner in ("add", "mul"):
        exact = tirx.Add if combiner == "add" else tirx.Mul
        return exact(old, new) if is_float(dtype) else wrapping(exact, old, new)
    better = new > old if combiner == "max" else new < old
    if is_float(dtype):
        return tirx.Select(
            _is_nan(new.astype(accumulator(dtype))), new, tirx.Select(better, new, old)
        )
    return tirx.Select(better, new, old)


def _quotient(total: Expr, count: Expr) -> Expr:
    dtype = dtype_of(total)
    if is_float(dtype):
        return total.astype(accumulator(dtype)) / count.astype(accumulator(dtype))
    return total // count.astype(dtype) if dtype == "uint64" else i64(total) // count


def _is_nan(value: Expr) -> Expr:
    """By its bits: TVM folds `x != x` to false, and does not vectorise `isnan`."""
    limits = np.finfo(dtype_of(value))
    bits = f"int{limits.bits}"
    infinity = tirx.const(((1 << limits.nexp) - 1) << limits.nmant, bits)
    return (tirx.reinterpret(bits, value) & tirx.max_value(bits)) > infinity


def accumulator(dtype: str) -> str:
    return "float32" if dtype in ("float16", "bfloat16") else dtype


def identity(combiner: str, dtype: str) -> Expr:
    if combiner in ("add", "mul") or dtype == "bool":
        return element(combiner in ("mul", "min"), (), dtype)
    if is_float(dtype):
        return element(float("inf" if combiner == "min" else "-inf"), (), dtype)
    return tirx.max_value(dtype) if combiner == "min" else tirx.min_value(dtype)


def scatter(
    data: te.Tensor, access: Access, update: Update, reduction: str, include_self: bool = True
) -> te.Tensor:
    """`data`, with `update(c)` combined into the source of each `c` of `access` in turn."""
    shape, dtype = shape_of(data), str(data.dtype)
    combiner = "add" if reduction == "mean" else reduction
    outputs = [(shape, dtype)]
    if reduction == "mean":
        outputs.append((access.rows(shape).source_shape, "int64"))

    def write(code: Code, out: Buffer, *scratch: Buffer) -> None:
        with code.grid(shape) as coords:
            code.store(out, coords, data(*coords))
        if not include_self and combiner != "update":
            _loop(code, out, access, lambda coords: identity(combiner, dtype), "update")
        _loop(code, out, access, update, combiner)
        if reduction == "mean":
            _divide_by_counts(code, out, access, include_self, *scratch)

    return extern(access.rule.name, outputs, write)


def _loop(code: Code, out: Buffer, access: Access, update: Update, combiner: str) -> None:
    with (
        code.grid(access.shape) as coords,
        code.when(tirx.if_then_else(access.rule.holds(), access.reaches(coords), False)),
        code.attribute(COMBINE, StringImm(combiner)),
    ):
        target, value = list(access.locate(coords)), update(coords)
        code.evaluate(value)  # shows a schedule the update apart from its combination
        code.store(out, target, combine(combiner, out[tuple(target)], value))


def _divide_by_counts(
    code: Code, out: Buffer, access: Access, include_self: bool, tally: Buffer
) -> None:
    """Count the updates of each row in `tally`, and divide the row once.

    Where the updates are fewer than the rows, only their rows are visited, even in `tally`. Its
    upper half then names a row's last update, which is the one to divide.
    """
    rows, own = access.rows(out.ty.shape), i64(int(include_self))
    updates, row_count = (i64(product(x)) for x in (rows.access.shape, rows.source_shape))
    upper_one = 1 << _COUNT_BITS  # always through i64: TVM reads a bare 2**32 - 1 as -1
    few = updates < tirx.min(row_count, i64(upper_one // 2))

    def tally_at(coords: Coords) -> Expr:
        row = rows.row_of(coords)
        return guarded(rows.access.reaches(row), tally[tuple(rows.access.locate(row))], i64(-1))

    def is_last(coords: Coords) -> Expr:
        return (tally_at(coords) >> _COUNT_BITS).equal(rows.turn(rows.row_of(coords)))

    def reset_written() -> None:
        _loop(code, tally, rows.access, lambda row: rows.turn(row) * i64(upper_one) + own, "update")

    def reset_all() -> None:
        with code.grid(rows.source_shape) as row:
            code.store(tally, row, own)

    def divide_written() -> None:
        last_only = replace(access, only_where=is_last)
        _loop(code, out, last_only, lambda c: tally_at(c) & i64(upper_one - 1), "divide")

    def divide_all() -> None:
        whole = Access(access.rule, rows.span, lambda coords: coords)
        _loop(code, out, whole, lambda coords: tally[tuple(rows.source_row_of(coords))], "divide")

    _either(code, few, reset_written, reset_all)
    _loop(code, tally, rows.access, lambda row: i64(1), "add")
    _either(code, few, divide_written, divide_all)


def _either(code: Code, condition: Expr, *sides: Callable[[], None]) -> None:
    with nullcontext() if isinstance(condition, tirx.IntImm) else code.attribute(EITHER, TRUE):
        code.branch(condition, *sides)
