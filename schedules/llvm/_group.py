"""The CPU rule for grouping ids: their sorted order, and where each segment starts."""

from topi.tir import Expr, Load, i64, substitute, variable

from ..analysis import Axis, Group, Step, Values, offset_of
from ._intrinsics import choose
from ._machine import Context
from ._positions import bind_likely_positions
from ._sort import sort_by_key
from ._threads import Share, share_out
from ._work import ELEMENT_WORK


def group(context: Context, step: Step) -> str | None:
    if not isinstance(stage := step.stage, Group):
        return None
    code = context.code

    def key_at(at: Values) -> Expr:
        return bind_likely_positions(code, substitute(stage.key, at), context.flag)

    axes = stage.axes or (Axis(variable("only"), i64(1)),)
    items = sort_by_key(context, axes, key_at, stage.count)

    def write(buffer: Load, place: Expr, value: Expr) -> None:
        code.store(buffer.source, offset_of(buffer) + place, value)

    def body(share: Share) -> None:
        with code.between("rank", *share.of(code, items.count)) as rank:
            write(stage.order, rank, items.point(rank))
        if stage.offsets is None:
            return
        # Threads divide the offsets by segment, as there may be far more segments than ids.
        first, last = share.of(code, stage.count + 1)
        # To avoid branching on sizes, store each segment's end, then carry it over empty ones.
        begin, end = (items.lower_bound(edge - 1) for edge in (first, last))
        with code.between("rank", begin, end) as rank:
            write(stage.offsets, items.key(rank) + 1, rank + 1)
        start = code.cell("start", begin)
        with code.between("segment", first, last) as segment:
            noted = stage.offsets.source[offset_of(stage.offsets) + segment]
            code.store(start, 0, choose(noted > 0, noted, start[0]))
            write(stage.offsets, segment, start[0])

    share_out(
        context, (items.count + (0 if stage.offsets is None else stage.count)) * ELEMENT_WORK, body
    )
    return "group"
