"""The CPU rules, in the order in which they are tried."""

from collections.abc import Callable

from tvm import tirx

from topi.tir import collect, fresh_copy, substitute, uses

from ..analysis import Loops, Step, loads, size, total_bytes
from . import (
    _accumulate,
    _dot,
    _elements,
    _gather,
    _group,
    _matmul,
    _packed,
    _pass,
    _private,
    _reduce,
    _row_step,
    _scatter,
)
from ._loops import points
from ._machine import Context
from ._masks import skipping_false
from ._threads import Share, share_out

# A rule writes the loops of a stage and returns its name, or declines and returns None.
Rule = Callable[[Context, Step], str | None]
_LOOP_BODY_WORK = 1024  # a guess at what one point of a hand-written loop costs


def _parallel_loops(context: Context, step: Step) -> str | None:
    if not isinstance(stage := step.stage, Loops):
        return None

    def body(share: Share) -> None:
        with points(context.code, stage.axes, share) as at:
            context.code.emit(skipping_false(fresh_copy(substitute(stage.body, at))))

    # A loop with few points may still do much work, so count the bytes that it reads too.
    own = [x.buffer for x in collect(stage.body, tirx.AllocBuffer)]
    read = [x for x in dict.fromkeys(x.source for x in loads(stage.body)) if not uses(own, x)]
    share_out(context, sum(map(total_bytes, read), size(stage.axes) * _LOOP_BODY_WORK), body)
    return "parallel loops"


IN_ORDER: tuple[Rule, ...] = (
    _pass.one_pass,
    _gather.elementwise,
    _packed.gather_packed_rows,
    _gather.gather_rows,
    _elements.gather_elements,
    _matmul.matmul,
    _packed.reduce_packed_rows,
    _dot.sum_along_rows,
    _reduce.reduce_groups,
    _reduce.reduce_rows,
    _row_step.row_step,
    _private.first_winners,
    _accumulate.accumulate,
    _scatter.scatter,
    _group.group,
    _parallel_loops,
)
