"""A parallel scatter for rows that are replaced.

Only the last update of a row matters. Once those are known, they cannot conflict, and each thread
takes a range of them, whose values it reads in order.
"""

from tvm import tirx

from topi import tir
from topi.tir import Buffer, Expr, i64

from ..analysis import address, bind_positions, stride
from ._intrinsics import finish_streaming, shift_down
from ._machine import STREAM_UNIT_BYTES
from ._prefetch import Upcoming, indexed_loads, rows_ahead
from ._rows import Row, worth_streaming
from ._threads import Share, in_chunks
from ._updates import Updates

_WORD_BITS = 64


def applies(updates: Updates) -> Expr:
    """Whether rows are replaced, and a bit for each destination row is cheap to clear."""
    if updates.stage.combiner != "update" or len(updates.outer) != 1 or not updates.tail:
        return tir.FALSE
    return updates.row_count <= updates.outer[0].extent * updates.row_bytes


def scatter(updates: Updates) -> None:
    code, stage, (run,) = updates.context.code, updates.stage, updates.outer
    winners, first = _last_updates(updates)
    streams = code.let("streams", _streams(updates, run.extent - first))
    ahead = code.let("ahead", rows_ahead(updates.context.machine, updates.row_bytes))

    def replace_row(turn: Expr) -> None:
        later = {run.var: code.let("later", winners[tirx.min(turn + ahead, run.extent - 1)])}
        here = {run.var: code.let("update", winners[turn])}
        target, value = bind_positions(code, tir.substitute((stage.target, stage.value), here))

        def upcoming(*accesses: Expr) -> Upcoming:
            return Upcoming.at(code, indexed_loads(list(accesses)), later)

        start = address(target.source[updates.row_start(target)])
        code.branch(
            tirx.all(streams, (start & (STREAM_UNIT_BYTES - 1)).equal(0)),
            lambda: updates.each_row(target, value, upcoming(stage.value), Row.stream),
            lambda: updates.apply(target, value, tir.TRUE, upcoming(stage.value, stage.target)),
        )

    def body(share: Share) -> None:
        with code.between("turn", *share.of(code, run.extent - first)) as turn:
            replace_row(first + turn)
        with code.when(streams):
            finish_streaming(code)

    in_chunks(code, body)


def _last_updates(updates: Updates) -> tuple[Buffer, Expr]:
    """Returns an array that ends with each row's last update, in order, and where those start."""
    context, stage, (run,) = updates.context, updates.stage, updates.outer
    code, words = context.code, shift_down(updates.row_count + (_WORD_BITS - 1), _WORD_BITS)
    seen = code.array("seen", words, "uint64", "global")
    winners = code.array("winners", run.extent, "int64", "global")
    first = code.cell("first", run.extent)
    with code.loop("word", words) as word:
        code.store(seen, word, tir.unsigned(0))
    with code.loop("back", run.extent) as back:
        step = code.let("update", run.extent - 1 - back)
        here = tir.substitute([updates.row_number, stage.guard, stage.value], {run.var: step})
        row, guard, _ = bind_positions(code, here, context.flag)
        with code.when(guard):
            word = code.let("word", shift_down(row, _WORD_BITS))
            bit = code.let("bit", tir.unsigned(1) << tir.unsigned(row & (_WORD_BITS - 1)))
            code.store(winners, first[0] - 1, step)
            code.store(first, 0, first[0] - i64((seen[word] & bit).equal(0)))
            code.store(seen, word, seen[word] | bit)
    return winners, code.let("first", first[0])


def _streams(updates: Updates, rows: Expr) -> Expr:
    """Whether enough rows are replaced for non-temporal stores, which do not read the old lines."""
    target, context = updates.stage.target, updates.context
    if len(updates.tail) != 1 or not tir.is_constant(stride(target, updates.tail[0].var), 1):
        return tir.FALSE
    return tir.all_of(
        [
            worth_streaming(context, target, rows * updates.row_bytes),
            updates.row_bytes >= context.thresholds.streamed_row_bytes,
            (updates.row_bytes & (STREAM_UNIT_BYTES - 1)).equal(0),
        ]
    )
