"""Reduces a run of terms to one total, using partial totals in vector lanes."""

from tvm import tirx

from topi.spec import Dim
from topi.tir import BLOCK_TERMS, Buffer, Code, Expr, Var, dtype_of, i64, positions, substitute

from ..analysis import Fold, item_bytes
from ._intrinsics import keep_rolled, shift_down
from ._machine import Context
from ._positions import bind_likely_positions

_PARTIAL_VECTORS = 4  # independent totals that hide the latency of an addition
_GATHERED_TERMS = 4  # per loop iteration, since the loop's branch costs as much as a term


def wide_type(fold: Fold) -> str:
    """Returns the type of a scalar running total: float64, at no extra cost, for a blocked sum."""
    return "float64" if fold.has_blocks else dtype_of(fold.stage.total)


def add_along(
    context: Context, fold: Fold, total: Buffer, term: Expr, var: Var, first: Dim, last: Expr
) -> None:
    """Merges `term` over a range of `var` into the cell `total`, which has the wide type."""
    code, dtype = context.code, dtype_of(fold.stage.total)
    done = code.cell("done", i64(first))
    if not positions(term) and not fold.in_order and dtype != "bool":
        lanes = context.machine.vector_bytes // item_bytes(fold.stage.total)
        width = lanes * _PARTIAL_VECTORS
        with code.repeat_while(done[0] + width <= last):
            start, partials = code.let("start", done[0]), code.array("partial", width, dtype)
            turns = shift_down(last - start, width)
            turns = code.let("turns", tirx.min(turns, BLOCK_TERMS) if fold.has_blocks else turns)
            with code.lanes(width) as lane:
                code.store(partials, lane, fold.identity)
            with code.loop("turn", turns) as turn:
                keep_rolled(code)
                with code.unrolled("vector", _PARTIAL_VECTORS) as vector, code.lanes(lanes) as lane:
                    slot = vector * lanes + lane
                    value = substitute(term, {var: start + turn * width + slot})
                    code.store(partials, slot, fold.merge(partials[slot], value))
            joined = code.let("joined", merged_lanes(code, fold, partials, width))
            code.store(total, 0, fold.merge(total[0], joined.astype(dtype_of(total))))
            code.store(done, 0, start + turns * width)

    def add(member: Expr) -> None:
        value = bind_likely_positions(code, substitute(term, {var: member}), context.flag)
        code.store(total, 0, fold.merge(total[0], value.astype(dtype_of(total))))

    if len(positions(term)) == 1:
        with code.repeat_while(done[0] + _GATHERED_TERMS <= last):
            keep_rolled(code)
            start = code.let("start", done[0])
            for step in range(_GATHERED_TERMS):
                add(start + step)
            code.store(done, 0, start + _GATHERED_TERMS)
    with code.between("member", code.let("rest", done[0]), last) as member:
        keep_rolled(code)
        add(member)


def merged_lanes(code: Code, fold: Fold, vector: Buffer, lanes: int) -> Expr:
    if lanes == 1:
        return vector[0]
    half = code.array("half", lanes // 2, dtype_of(vector))
    with code.lanes(lanes // 2) as lane:
        code.store(half, lane, fold.merge(vector[lane], vector[lane + lanes // 2]))
    return merged_lanes(code, fold, half, lanes // 2)
