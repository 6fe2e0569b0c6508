"""The CPU rule for an optimiser's step.

Gradients are sorted by row. The thread that has a row's first gradient sums them and updates it.
"""

from dataclasses import dataclass

from tvm import tirx

from topi import tir
from topi.tir import Buffer, Expr, Load, i64

from ..analysis import RowStep, Step, Values, item_bytes, offset_of
from ._machine import LINE_BYTES, Context
from ._positions import bind_likely_positions
from ._prefetch import Upcoming, indexed_loads
from ._sort import Sorted, sort_by_key
from ._threads import Share, share_out
from ._work import MISS_WORK

_SQUARE_LANES = 16
_PREFETCHED_BYTES = 16 << 10
_MOST_ROWS_AHEAD = 32


def row_step(context: Context, step: Step) -> str | None:
    if not isinstance(stage := step.stage, RowStep):
        return None
    assert step.rows
    code, (row, rows) = context.code, step.rows

    def key_at(at: Values) -> Expr:
        return bind_likely_positions(code, tir.substitute([row, stage.value], at), context.flag)[0]

    members = sort_by_key(context, (stage.member,), key_at, rows)
    work = members.count * (3 * stage.width * item_bytes(stage.target) + 4 * MISS_WORK)
    share_out(context, work, _StepWriter(context, step, stage, members).update)
    return "step rows"


@dataclass(frozen=True)
class _StepWriter:
    context: Context
    step: Step
    stage: RowStep
    members: Sorted

    def update(self, share: Share) -> None:
        code, stage, members = self.context.code, self.stage, self.members
        with code.between("rank", *share.of(code, members.count)) as rank:
            self._prefetch(rank)
            row = code.let("row", members.key(rank))
            with code.when(tir.guarded(rank > 0, members.key(rank - 1) != row, tir.TRUE)):
                total = self._summed(rank, row)
                squares = None if stage.accumulator is None else self._squares(total)
                rate = stage.rate_for(code, row, squares)
                with code.loop("column", stage.width) as column:
                    old = self._element(row, column)
                    code.store(old.source, offset_of(old), old - rate * total[column])

    def _element(self, row: Expr, column: Expr) -> Load:
        assert self.step.target_in_row
        return tir.substitute(self.step.target_in_row(row), {self.stage.column.var: column})

    def _summed(self, first: Expr, row: Expr) -> Buffer:
        code, stage, members = self.context.code, self.stage, self.members
        total = code.array("total", stage.width, tir.dtype_of(stage.value))
        cursor = code.cell("cursor", first)

        def has_more(end: Expr) -> Expr:
            return tir.guarded(cursor[0] < end, members.key(cursor[0]).equal(row), tir.FALSE)

        def add(is_first: bool) -> None:
            at = {stage.member.var: code.let("member", members.point(cursor[0]))}
            term = bind_likely_positions(code, tir.substitute(stage.value, at))
            with code.loop("column", stage.width) as column:
                term = tir.substitute(term, {stage.column.var: column})
                code.store(total, column, term if is_first else total[column] + term)
            code.store(cursor, 0, cursor[0] + 1)

        def add_block() -> None:
            end = code.let("end", tirx.min(cursor[0] + tir.BLOCK_TERMS, members.count))
            add(is_first=True)
            with code.repeat_while(has_more(end)):
                add(is_first=False)

        add_block()
        with code.when(has_more(members.count)):
            joined = code.array("joined", stage.width, "float64")
            with code.loop("column", stage.width) as column:
                code.store(joined, column, total[column].astype("float64"))
            with code.repeat_while(has_more(members.count)):
                add_block()
                with code.loop("column", stage.width) as column:
                    code.store(joined, column, joined[column] + total[column].astype("float64"))
            with code.loop("column", stage.width) as column:
                code.store(total, column, joined[column].astype(tir.dtype_of(total)))
        return total

    def _squares(self, total: Buffer) -> Expr:
        """Returns the sum of squares of `total`, by partial sums so that LLVM can vectorise it."""
        code, width = self.context.code, self.stage.width
        lanes = min(_SQUARE_LANES, 1 << width.bit_length() - 1)
        partials = code.array("partials", lanes, tir.dtype_of(total))
        with code.loop("lane", lanes) as lane:
            code.store(partials, lane, total[lane] * total[lane])
        with code.grid([width // lanes - 1, lanes]) as (block, lane):
            term = total[(block + 1) * lanes + lane]
            code.store(partials, lane, partials[lane] + term * term)
        with code.loop("lane", width % lanes) as lane:
            term = total[width // lanes * lanes + lane]
            code.store(partials, lane, partials[lane] + term * term)
        while lanes := lanes // 2:
            with code.loop("lane", lanes) as lane:
                code.store(partials, lane, partials[lane] + partials[lane + lanes])
        return partials[0]

    def _prefetch(self, rank: Expr) -> None:
        code, stage, size = self.context.code, self.stage, item_bytes(self.stage.target)
        if not (ahead := min(_PREFETCHED_BYTES // (stage.width * size), _MOST_ROWS_AHEAD)):
            return
        later = code.let("later", tirx.min(rank + ahead, self.members.count - 1))
        row = code.let("later", self.members.key(later))
        at = {stage.member.var: code.let("later", self.members.point(later))}
        rows = Upcoming.at(code, indexed_loads([stage.value]), at, far=True)
        rows.accesses.append(self._element(row, stage.column.var))
        for column in sorted({*range(0, stage.width, LINE_BYTES // size), stage.width - 1}):
            rows.prefetch({stage.column.var: i64(column)})
        if stage.accumulator is not None:
            Upcoming(code, [stage.accumulator_of(row)], far=True).prefetch({})
