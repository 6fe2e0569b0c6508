"""CPU rules for reductions: of groups of rows, and along the rows of a model."""

import tvm

from topi.tir import collect, dtype_of, is_constant, positions, substitute

from ..analysis import Fold, Reduce, Step, bind_positions, every, offset_of
from ._lanes import add_along, wide_type
from ._loops import points
from ._machine import Context
from ._threads import Share, share_out
from ._totals import Totals
from ._work import reduction_work

# The loop of `_totals` copies its index expressions a hundred times. With those of a bilinear
# sample, which have more nodes than this, it would take half a minute to compile.
_MOST_INDEX_NODES = 300


def reduce_groups(context: Context, step: Step) -> str | None:
    if not isinstance(stage := step.stage, Reduce):
        return None
    raws = [index.raw for index in positions(stage.value)]
    if len(collect(raws, tvm.ir.Expr)) > _MOST_INDEX_NODES:
        return None
    if not (totals := Totals.of(context, Fold.of(stage))):
        return None
    totals.run()
    if is_constant(totals.column.extent, 1):
        return "gather-reduce elements"
    return "gather-reduce rows" if positions(stage.value) else "reduce columns"


def reduce_rows(context: Context, step: Step) -> str | None:
    """Reduces each output separately, with the inner loop along its last reduced axis."""
    if not isinstance(stage := step.stage, Reduce):
        return None
    code, fold = context.code, Fold.of(stage) if stage.over else None
    wide = wide_type(fold) if fold else dtype_of(stage.total)

    def body(share: Share) -> None:
        with points(code, stage.axes, share) as at:
            total = code.cell("total", substitute(stage.initial, at).astype(wide))
            with every(code, stage.over[:-1] if fold else stage.over, at) as step:
                if fold:
                    run = stage.over[-1]
                    term, length = substitute([fold.term, run.extent], at | step)
                    add_along(context, fold, total, term, run.var, 0, length)
                else:
                    value = substitute(stage.value, at | step | {stage.total: total[0]})
                    code.store(total, 0, bind_positions(code, value, context.flag))
            done = at | {stage.total: total[0].astype(dtype_of(stage.total))}
            offset, finish = substitute([offset_of(stage.target), stage.finish], done)
            code.store(stage.target.source, offset, finish)

    share_out(context, reduction_work(stage), body)
    return "gather-reduce elements" if positions(stage.value) else "reduce rows"
