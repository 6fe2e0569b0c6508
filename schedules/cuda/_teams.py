"""Reductions along a row of memory, such as the dot product of two gathered rows.

A team of neighbouring threads takes each output, so that its loads coalesce.
"""

from tvm import tirx

from topi import tir
from topi.tir import Expr, Load, i64

from ..analysis import Fold, item_bytes, loads, offset_of, size, stride
from . import _atomics
from ._device import (
    WARP,
    WIDE_BYTES,
    Device,
    Variant,
    ceiling,
    in_whole_warps,
    is_aligned,
    wide_loads,
)

_PIECES_PER_THREAD = 2  # in a short row, so that a thread has several loads in flight


def suits(fold: Fold) -> bool:
    """Whether an output's terms are contiguous in memory, and adjacent outputs' terms are not."""
    stage = fold.stage
    if len(stage.over) != 1 or not stage.axes:
        return False
    (member,), column = stage.over, stage.axes[-1].var
    is_dense = not loads(member.extent) and not any(
        tir.uses(member.extent, x.var) for x in stage.axes
    )
    moving = [x for x in loads(fold.term) if tir.uses(offset_of(x), member.var)]
    return (
        is_dense
        and tir.dtype_of(stage.total) in _atomics.SHUFFLED_TYPES
        and not tir.uses([index.raw for index in tir.positions(fold.term)], member.var)
        and bool(_contiguous_loads(fold))
        and not any(tir.is_constant(stride(load, column), 1) for load in moving)
    )


def fits(fold: Fold) -> Expr:
    return size(fold.stage.over) <= WARP * tir.BLOCK_TERMS


def reduce(device: Device, fold: Fold) -> None:
    code, stage, (member,) = device.code, fold.stage, fold.stage.over
    lanes = WIDE_BYTES // max(map(item_bytes, _contiguous_loads(fold)))
    # A thread takes the same terms with and without wide loads, so alignment changes no result.
    piece = code.let(
        "piece", tirx.Select((member.extent & (lanes - 1)).equal(0), i64(lanes), i64(1))
    )
    pieces = code.let("pieces", tirx.truncdiv(member.extent, piece))
    is_short = lambda bits: (i64(_PIECES_PER_THREAD) << (bits & 63)) < pieces  # noqa: E731
    team_bits = code.bisect(0, WARP.bit_length() - 1, is_short) & 63
    team, outputs = code.let("team", i64(1) << team_bits), Variant(stage.axes)

    def write(variant: Variant) -> None:
        # Spare threads repeat the last output.
        with in_whole_warps(device, outputs.total * team) as item:
            output, own = code.let("output", item >> team_bits), code.let("own", item & (team - 1))
            at = outputs.values_at(code, code.let("output", tirx.min(output, outputs.total - 1)))
            term, total = device.bind(fold.term, at), code.cell("total", fold.identity)
            with (
                code.loop("turn", ceiling(pieces - own, team)) as turn,
                code.loop("lane", piece if variant.lanes == 1 else 1) as lane,
            ):
                here = at | {member.var: code.let("member", (turn * team + own) * piece + lane)}
                for value in variant.lane_values(code, term, here):
                    code.store(total, 0, fold.merge(total[0], value))
            with code.loop("level", team_bits) as level:
                other = code.cell(
                    "other", _atomics.shuffle_down(total[0], team >> (level + 1 & 63))
                )
                code.store(total, 0, fold.merge(total[0], other[0]))
            with code.when(tirx.all(own.equal(0), output < outputs.total)):
                code.store(total, 0, fold.merge(tir.substitute(stage.initial, at), total[0]))
                finished = tir.substitute(stage.finish, at | {stage.total: total[0]})
                variant.store(code, tir.substitute(stage.target, at), finished)

    wide = wide_loads(fold.term, member.var, lanes)
    code.branch(
        is_aligned(stage, member, wide, lanes),
        lambda: write(Variant(stage.over, lanes)),
        lambda: write(Variant(stage.over)),
    )


def _contiguous_loads(fold: Fold) -> list[Load]:
    (member,) = fold.stage.over
    return [load for load in loads(fold.term) if tir.is_constant(stride(load, member.var), 1)]
