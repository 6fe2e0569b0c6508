"""Dividing work among threads."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import tvm
from tvm import tirx

from topi.tir import Code, Expr, i64

from ._intrinsics import keep_rolled, shift_down
from ._machine import LINE_BYTES, Context

SHARES = 1024  # work is divided into this many parts, enough for any core count
_CHUNKS_PER_THREAD = 8  # a thread claims its fair share of the work in this many chunks
_REGIONS = 8  # each region of the work has its own count of claimed shares


@dataclass(frozen=True)
class Share:
    """One thread's part of the work: shares `first` up to `last`, out of SHARES."""

    first: Expr
    last: Expr

    def of(self, code: Code, total: Expr) -> tuple[Expr, Expr]:
        if self is WHOLE:
            return i64(0), total
        begin, end = (shift_down(total * edge, SHARES) for edge in (self.first, self.last))
        return code.let("begin", begin), code.let("end", end)


WHOLE = Share(i64(0), i64(SHARES))


@contextmanager
def threads(code: Code) -> Iterator[Share]:
    """Run the body once on each thread of TVM's pool."""
    with code.attribute("pragma_parallel_launch_point", tirx.const(1, "int32")):
        given, last = code.cell("given", i64(0)), code.cell("last", i64(0))
        # TIR cannot name its thread, but the iterations that a thread is given tell its share.
        with code.loop("share", SHARES, tirx.ForKind.PARALLEL) as share:
            code.store(given, 0, given[0] + 1)
            code.store(last, 0, share + 1)
        with code.when(given[0] > 0):
            yield Share(code.let("first", last[0] - given[0]), code.let("last", last[0]))


def in_chunks(code: Code, body: Callable[[Share], None]) -> None:
    """Runs `body` on chunks that threads claim, so one that starts late or runs slowly does less.

    A thread starts in the region of its fair share, which its caches may hold from the last call.
    """
    width, pitch = SHARES // _REGIONS, LINE_BYTES // 8
    claimed = code.array("claimed", _REGIONS * pitch, "int64")
    for region in range(_REGIONS):
        code.store(claimed, region * pitch, i64(region * width))
    with threads(code) as fair, code.loop("turn", _REGIONS) as turn:
        keep_rolled(code)
        chunk = code.let(
            "chunk",
            shift_down(fair.last - fair.first + (_CHUNKS_PER_THREAD - 1), _CHUNKS_PER_THREAD),
        )
        own = code.once("region", shift_down(fair.first, width) + turn & _REGIONS - 1)
        counter, end = tirx.address_of(claimed[own * pitch]), (own + 1) * width
        claim = tirx.call_extern("int64", "takeput_claim", counter, chunk)
        first = code.cell("first", claim)
        with code.repeat_while(first[0] < end):
            start = code.let("start", first[0])
            body(Share(start, code.let("stop", tirx.min(start + chunk, end))))
            code.store(first, 0, claim)


def share_out(context: Context, work: Expr, body: Callable[[Share], None]) -> None:
    """Run `body` on all threads, or on this one alone where `work` is small."""
    code, is_large = context.code, work >= context.thresholds.parallel_work
    threads_if(code, is_large, lambda: in_chunks(code, body), lambda: body(WHOLE))


def threads_if(
    code: Code, condition: Expr, parallel: Callable[[], None], serial: Callable[[], None]
) -> None:
    """Runs `parallel` if `condition` holds, or else `serial`. Each becomes a separate function.

    TVM weights every loop and every then-branch as a million to one. Beside such neighbours, LLVM
    would take the serial loops for cold code and spill their registers.
    """

    def outlined() -> None:
        with code.attribute("compute_scope", tvm.ir.StringImm("serial")):
            serial()
        # TVM leaves its debug location in the function that just ended. Any statement resets it.
        code.evaluate(tirx.call_llvm_intrin("void", "llvm.donothing"))

    code.branch(condition, parallel, outlined)
