"""The GPU rule for gathers and elementwise work: one thread for each piece of output."""

from tvm import tirx

from topi.tir import Buffer, Code, Expr, Load, dtype_of, positions, substitute, uses

from ..analysis import Map, Step, Store, item_bytes
from ._device import WIDE_BYTES, Device, Variant, each_variant, grid, wide_loads


def gather(device: Device, step: Step) -> str | None:
    if not isinstance(stage := step.stage, Map):
        return None
    code, ahead = device.code, device.thresholds.gpu_loads_in_flight
    wide = wide_accesses(stage, [stage.value], [])

    def write(variant: Variant) -> None:
        lanes, total = variant.lanes, variant.total
        with grid(device, total, ahead) as items:
            held = code.array("held", ahead * lanes, dtype_of(stage.target))
            # Past the end a thread loads the last item again, which keeps the loads branch-free.
            places = [variant.values_at(code, tirx.min(item, total - 1)) for item in items]
            values = [device.bind(stage.value, at, variant) for at in places]
            for turn, (value, at) in enumerate(zip(values, places, strict=True)):
                for lane, each in enumerate(variant.lane_values(code, value, at)):
                    code.store(held, turn * lanes + lane, each)
            for turn, (item, at) in enumerate(zip(items, places, strict=True)):
                with code.when(item < total):
                    write_out(code, variant, substitute(stage.target, at), held, turn * lanes)

    each_variant(device, stage, wide, write)
    if not positions(stage.value):
        return "elementwise"
    return "gather rows" if wide else "gather elements"


def wide_accesses(stage: Store, values: list[Expr], extents: list[Expr]) -> list[Load]:
    """Returns the target and loads that can be 16 bytes wide, or [] if the target cannot.

    It also returns [] if neighbouring outputs differ in their indices or `extents`.
    """
    if not stage.axes:
        return []
    column, lanes = stage.axes[-1].var, WIDE_BYTES // item_bytes(stage.target)
    if uses([*extents, *(index.raw for index in positions(stage.value))], column):
        return []
    target = wide_loads(stage.target, column, lanes)
    return target and target + [x for value in values for x in wide_loads(value, column, lanes)]


def write_out(code: Code, variant: Variant, target: Load, held: Buffer, start: int) -> None:
    if variant.lanes > 1:
        variant.move(code, target, held, start, reading=False)
    else:
        variant.store(code, target, held[start])
