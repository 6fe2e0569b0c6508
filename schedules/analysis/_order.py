"""Orders a stage's loops by the strides of what it writes, or of what it gathers."""

from dataclasses import replace

from tvm import tirx

from topi.tir import is_constant, positions, uses

from ._stages import Axes, Map, Reduce, Scatter, Stage, loads


def in_memory_order(stage: Stage, private: Axes) -> Stage:
    """`stage`, with its loops reversed if the first axis of its target is the dense one.

    `private` are a scatter's axes whose points never write to the same element.
    """
    if isinstance(stage, Reduce):
        return _along_gathered_rows(stage)
    if type(stage) not in (Map, Scatter):
        return stage
    assert isinstance(stage, Map | Scatter)
    # Updates that may collide keep their order, and strides must not change a total's bits.
    if isinstance(stage, Scatter) and (stage.is_total or len(stage.axes) - len(private) > 1):
        return stage
    strides, indices = stage.target.source.ty.strides, stage.target.indices
    if len(strides) < 2 or not isinstance(strides[0], tirx.IntImm) or int(strides[0]) <= 0:
        return stage
    if isinstance(strides[1], tirx.IntImm):
        return stage
    # The words of one element stay innermost.
    has_words = stage.axes and is_constant(strides[-1], 1) and uses(indices[-1], stage.axes[-1].var)
    cut = len(stage.axes) - bool(has_words)
    return replace(stage, axes=stage.axes[:cut][::-1] + stage.axes[cut:])


def _along_gathered_rows(stage: Reduce) -> Reduce:
    """The axes that run along a gathered row go last, so that each row is read in one piece."""
    raws, extents = [x.raw for x in positions(stage.value)], [x.extent for x in stage.over]
    rows = [
        load.indices[k + 1 :]
        for load in loads(stage.value)
        for k, index in enumerate(load.indices)
        if positions(index)
    ]
    free = [x for x in stage.axes if uses(rows, x.var) and not uses([*raws, *extents], x.var)]
    return replace(stage, axes=(*(x for x in stage.axes if x not in free), *free))
