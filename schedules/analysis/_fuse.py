"""Fuses stages into the ones that read them, so that intermediate tensors are never written."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import tvm
from tvm import tirx

from topi import tir
from topi.tir import Buffer, Expr, Load, i64

from ._stages import Group, Loops, Map, Reduce, Stage, Store, loads

SameLength = Callable[[Expr, Expr], bool]
# Copies of an inlined expression double at each step of a chain that reads its inputs twice.
_MAX_INLINED_COPIES = 24
_COSTLY = "exp", "log", "log1p", "tanh", "erf", "sin", "cos", "sqrt", "pow"


def fuse(stages: list[Stage], scratch: list[Buffer], same: SameLength) -> list[Stage]:
    stages = [_without_unread_offsets(stage, stages, scratch) for stage in stages]
    for at in reversed(range(len(stages))):
        producer, later = stages[at], stages[at + 1 :]
        if not isinstance(producer, Map | Reduce) or not _can_move(producer, stages, scratch):
            continue
        reads = [(stage, load) for stage in later for load in _reads(stage, producer)]
        if isinstance(producer, Map) and _should_inline(producer, reads, same):
            stages[at:] = [_inline(producer, stage) for stage in later]
        elif isinstance(producer, Reduce) and _is_epilogue(producer, reads, same):
            reader, load = reads[0]
            stages[at:] = [_absorb(producer, s, load) if s is reader else s for s in later]
    return stages


def _without_unread_offsets(stage: Stage, stages: list[Stage], scratch: list[Buffer]) -> Stage:
    if not isinstance(stage, Group) or stage.offsets is None:
        return stage
    offsets, later = stage.offsets.source, stages[stages.index(stage) + 1 :]
    is_read = tir.uses([other.parts() for other in later], offsets)
    return stage if is_read or not tir.uses(scratch, offsets) else replace(stage, offsets=None)


def _can_move(producer: Store, stages: list[Stage], scratch: list[Buffer]) -> bool:
    """Whether the producer would give the same values at any later point."""
    buffer = producer.target.source
    touched = [load.source for load in loads(producer.parts())]
    later = stages[stages.index(producer) + 1 :]
    writers = sum(buffer.same_as(written) for stage in stages for written in stage.written())
    return (
        writers == 1
        and any(buffer.same_as(candidate) for candidate in scratch)
        and all(isinstance(x, tirx.Var | tirx.IntImm) for x in producer.target.indices)
        and not any(x.same_as(y) for stage in later for x in stage.written() for y in touched)
    )


def _reads(stage: Stage, producer: Store) -> list[Load]:
    return tir.distinct(x for x in loads(stage.parts()) if x.source.same_as(producer.target.source))


def _should_inline(producer: Map, reads: list[tuple[Stage, Load]], same: SameLength) -> bool:
    if any(_ignores_a_position(producer, load) for _, load in reads):
        return False
    is_gather = bool(tir.calls(producer.value, tir.POSITION))
    copies = sum(_mentions(x, load) * (1 if is_gather else _copies_by_rule(x)) for x, load in reads)
    if copies > _MAX_INLINED_COPIES and not _only_moves(producer.value):
        return False
    if is_gather:
        # The reader must visit every index, to check it, and indices must not depend on others.
        return bool(reads) and all(
            _covers(stage, load, same)
            and (not _is_costly(producer.value) or _reads_once(stage, load))
            and not isinstance(stage, Loops)
            and not _reads_in([x.raw for x in tir.positions(stage.parts())], load)
            for stage, load in reads
        )
    if _only_moves(producer.value):
        return True
    expensive = any(
        call.op.name != "tirx.reinterpret" for call in tir.collect(producer.value, tvm.ir.Call)
    )
    return len(reads) <= 1 and all(
        _covers(stage, load, same) and (not expensive or _reads_once(stage, load))
        for stage, load in reads
    )


def _is_costly(root: object) -> bool:
    """Whether `root` calls `exp` or a similarly slow function."""
    names = (getattr(call.op, "name", "") for call in tir.collect(root, tvm.ir.Call))
    return any(name.removeprefix("tirx.") in _COSTLY for name in names)


def _copies_by_rule(stage: Stage) -> int:
    """Estimates how often a rule repeats a stage's expressions to unroll, test and prefetch."""
    return 4 if tir.calls(stage.parts(), tir.POSITION) else 1


def _mentions(stage: Stage, load: Load) -> int:
    return sum(found.source.same_as(load.source) for found in loads(stage.parts()))


def _ignores_a_position(producer: Map, load: Load) -> bool:
    """Whether inlining would drop an index with its check, as it does on a broadcast axis."""
    return any(
        tir.calls(index, tir.POSITION)
        and not (isinstance(own, tirx.Var) and tir.uses(producer.value, own))
        for own, index in zip(producer.target.indices, load.indices, strict=True)
    )


def _only_moves(value: Expr) -> bool:
    while isinstance(value, tirx.Cast):
        value = value.value
    return isinstance(value, tvm.ir.TensorLoad | tirx.IntImm | tirx.FloatImm)


def _reads_in(roots: Sequence[Expr], load: Load) -> bool:
    return any(found.source.same_as(load.source) for found in loads(roots))


def _covers(stage: Stage, load: Load, same: SameLength) -> bool:
    """Whether `load` visits all of its buffer, and nothing beyond it, over the stage's axes."""
    extents: dict[Expr, Expr] = {axis.var: axis.extent for axis in stage.all_axes()}
    for index, dim in zip(load.indices, load.source.ty.shape, strict=True):
        extent = _span(index, extents, same)
        if extent is None or not same(extent, i64(dim)):
            return False
    return True


def _span(index: Expr, extents: dict[Expr, Expr], same: SameLength) -> Expr | None:
    """How many values `index` takes, if it is an axis, or several in row-major order."""
    if isinstance(index, tirx.Add) and isinstance(index.a, tirx.Mul):
        outer, inner = _span(index.a.a, extents, same), _span(index.b, extents, same)
        if outer is None or inner is None or not same(inner, index.a.b):
            return None
        return outer * inner
    return i64(1) if tir.is_constant(index, 0) else extents.pop(index, None)


def _reads_once(stage: Stage, load: Load) -> bool:
    return sum(isinstance(index, tirx.Var) for index in load.indices) == len(stage.all_axes())


def _bindings(producer: Store, load: Load) -> dict[Expr, Expr]:
    pairs = zip(producer.target.indices, load.indices, strict=True)
    return {var: i64(index) for var, index in pairs if isinstance(var, tirx.Var)}


def _inline(producer: Map, stage: Stage) -> Stage:
    def expand(load: Load) -> Expr:
        if not load.source.same_as(producer.target.source):
            return load
        return tir.substitute(producer.value, _bindings(producer, load))

    if not _reads(stage, producer):
        return stage
    return stage.map(lambda part: tir.rewrite(part, tvm.ir.TensorLoad, expand))


def _is_epilogue(producer: Reduce, reads: list[tuple[Stage, Load]], same: SameLength) -> bool:
    if len(reads) != 1:
        return False
    stage, load = reads[0]
    in_order = [index for index in load.indices if isinstance(index, tirx.Var)]
    return (
        isinstance(stage, Map)
        and not tir.calls(stage.value, tir.POSITION)
        and _covers(stage, load, same)
        and tir.equal(in_order, [axis.var for axis in stage.axes])
    )


def _absorb(producer: Reduce, reader: Stage, load: Load) -> Reduce:
    assert isinstance(reader, Map)
    moved = producer.map(lambda part: tir.substitute(part, _bindings(producer, load)))
    finish = tir.rewrite(
        reader.value, tvm.ir.TensorLoad, lambda x: moved.finish if tir.equal(x, load) else x
    )
    return replace(moved, axes=reader.axes, target=reader.target, finish=finish)
