"""The scatter primitive: a copy of the data, then the plain loop over the indices."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

from tvm import te
from tvm.ir import StringImm

from .. import tir
from ..spec import Access, Shape, Write, accumulates, accumulator
from ..tir import Accumulation, Buffer, Code, Coords, Expr, combine, i64
from ._reader import Reader, defines
from ._tensors import extern, full


@dataclass(frozen=True)
class UpdateLoop:
    """A scatter's updates: one for each point of `shape` where `exists` holds."""

    shape: Shape
    exists: Callable[[Coords], Expr]
    target: Callable[[Coords], list[Expr]]
    value: Callable[[Coords, str], Expr]  # in the given type
    reduction: str
    include_self: bool = True
    is_total: bool = False


@defines
def write(reader: Reader, plan: Write) -> list[te.Tensor]:
    shape, dtype = plan.data.shape, plan.data.dtype
    data = plan.data.value if plan.initial is None else full(shape, plan.initial, dtype)
    return [scattered(reader.name, data, shape, [_updates_of(reader, plan)])]


def scattered(name: str, data: te.Tensor, shape: Shape, batches: Sequence[UpdateLoop]) -> te.Tensor:
    """Returns a copy of `data` with each of the `batches` of updates applied in turn."""
    dtype = str(data.dtype)
    outputs, wide = [(shape, dtype)], [x for x in batches if accumulates(dtype, x.reduction)]
    if wide:
        outputs += [(shape, accumulator(dtype, wide[0].reduction)), (shape, "int64")]

    def body(code: Code, out: Buffer, *scratch: Buffer) -> None:
        with code.grid(shape) as coords:
            code.store(out, coords, data(*coords))
        for updates in batches:
            with code.attribute(tir.TOTAL, tir.TRUE) if updates.is_total else nullcontext():
                loops = _ScatterWriter(code, updates, dtype)
                loops.accumulate(out, *scratch) if updates in wide else loops.update(out)

    return extern(name, outputs, body)[0]


def _updates_of(reader: Reader, plan: Write) -> UpdateLoop:
    selection = plan.selection

    def exists(coords: Coords) -> Expr:
        return tir.guarded(reader.holds, reader.reaches(selection, coords, plan.values), tir.FALSE)

    def value(coords: Coords, dtype: str) -> Expr:
        def read(access: Access) -> Expr:
            return reader.element(access, coords, plan.data.dtype).astype(dtype)

        found = read(plan.values)
        return found if plan.scale is None else combine("mul", found, read(plan.scale))

    target, how = partial(reader.locate, selection.access), (plan.include_self, plan.is_total)
    return UpdateLoop(selection.shape, exists, target, value, plan.reduction, *how)


def winners_of_vector(reader: Reader, plan: Write) -> list[te.Tensor]:
    """For each destination of a min or max of a vector, its first winner's position, or -1."""

    def body(code: Code, out: Buffer) -> None:
        with code.grid(plan.data.shape) as coords:
            code.store(out, coords, i64(-1))
        loops = _ScatterWriter(code, _updates_of(reader, plan), plan.data.dtype)
        with (
            loops.each_update() as (at, (row,)),
            code.attribute(tir.WINNER, StringImm(plan.reduction)),
        ):
            value, best = (loops.updates.value(x, loops.dtype) for x in (at, [out[row]]))
            code.evaluate(out[row])
            code.evaluate(value)
            with code.when(
                tir.guarded(out[row] >= 0, tir.beats(plan.reduction, value, best), tir.TRUE)
            ):
                code.store(out, row, at[0])

    return extern(reader.name, [(plan.data.shape, "int64")], body)


@dataclass(frozen=True)
class _ScatterWriter:
    code: Code
    updates: UpdateLoop
    dtype: str

    @contextmanager
    def each_update(self) -> Iterator[tuple[Coords, list[Expr]]]:
        """The coordinates of each update that is not dropped, and those of its destination."""
        with self.code.grid(self.updates.shape) as at, self.code.when(self.updates.exists(at)):
            yield at, self.updates.target(at)

    def combine(self, out: Buffer, target: list[Expr], combiner: str, value: Expr) -> None:
        with self.code.attribute(tir.COMBINE, StringImm(combiner)):
            self.code.evaluate(value)  # lets a schedule read the update before it is combined
            self.code.store(out, target, combine(combiner, out[tuple(target)], value))

    def update(self, out: Buffer) -> None:
        reduction, dtype = self.updates.reduction, self.dtype
        if not self.updates.include_self and reduction != "update":
            with self.each_update() as (_, target):
                self.combine(out, target, "update", tir.identity(reduction, dtype))
        with self.each_update() as (coords, target):
            self.combine(out, target, reduction, self.updates.value(coords, dtype))

    def accumulate(self, out: Buffer, totals: Buffer, counts: Buffer) -> None:
        """Keep wide totals in scratch, and round each once. Schedules need no such scratch."""
        code, updates = self.code, self.updates
        how = Accumulation(updates.reduction, updates.include_self, self.dtype)
        with code.attribute(tir.UNSCHEDULED, tir.TRUE), self.each_update() as (_, target):
            code.store(totals, target, how.initial(out[tuple(target)]))
            code.store(counts, target, i64(0))
        with (
            self.each_update() as (coords, target),
            code.attribute(tir.ACCUMULATE, i64(int(updates.include_self))),
            code.attribute(tir.COMBINE, StringImm(updates.reduction)),
        ):
            at, value = tuple(target), updates.value(coords, how.wide)
            code.evaluate(out[at])
            code.evaluate(value)
            code.store(totals, target, combine(how.combiner, totals[at], value))
            code.store(counts, target, counts[at] + 1)
        with code.attribute(tir.UNSCHEDULED, tir.TRUE), self.each_update() as (_, target):
            code.store(out, target, how.finish(totals[tuple(target)], counts[tuple(target)]))
