"""The scatter primitive: a copy of the data, then the plain loop over the indices."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

from tvm import te
from tvm.ir import StringImm

from ..spec import Access, Write, accumulator
from ..tir import (
    ACCUMULATE,
    COMBINE,
    FALSE,
    TOTAL,
    TRUE,
    UNSCHEDULED,
    WINNER,
    Accumulation,
    Buffer,
    Code,
    Coords,
    Expr,
    beats,
    combine,
    guarded,
    i64,
    identity,
)
from ._reader import Reader
from ._tensors import extern, full


def write(reader: Reader, plan: Write) -> list[te.Tensor]:
    shape, dtype = plan.data.shape, plan.data.dtype
    data = plan.data.value if plan.initial is None else full(shape, plan.initial, dtype)
    outputs = [(shape, dtype)]
    if plan.accumulates:
        outputs += [(shape, accumulator(dtype, plan.reduction)), (shape, "int64")]

    def body(code: Code, out: Buffer, *scratch: Buffer) -> None:
        with code.grid(shape) as coords:
            code.store(out, coords, data(*coords))
        with code.attribute(TOTAL, TRUE) if plan.is_total else nullcontext():
            loops = _Loops(code, reader, plan)
            loops.accumulate(out, *scratch) if plan.accumulates else loops.update(out)

    return extern(reader.name, outputs, body)[:1]


def winners_of_vector(reader: Reader, plan: Write) -> list[te.Tensor]:
    """For each destination of a min or max of a vector, its first winner's position, or -1."""

    def body(code: Code, out: Buffer) -> None:
        with code.grid(plan.data.shape) as coords:
            code.store(out, coords, i64(-1))
        loops = _Loops(code, reader, plan)
        with loops.each_update() as (at, (row,)), code.attribute(WINNER, StringImm(plan.reduction)):
            value, best = (loops.value(x, plan.data.dtype) for x in (at, [out[row]]))
            code.evaluate(out[row])
            code.evaluate(value)
            with code.when(guarded(out[row] >= 0, beats(plan.reduction, value, best), TRUE)):
                code.store(out, row, at[0])

    return extern(reader.name, [(plan.data.shape, "int64")], body)


@dataclass(frozen=True)
class _Loops:
    code: Code
    reader: Reader
    plan: Write

    @contextmanager
    def each_update(self) -> Iterator[tuple[Coords, list[Expr]]]:
        """The coordinates of each update that is not dropped, and those of its destination."""
        reader, selection = self.reader, self.plan.selection
        with self.code.grid(selection.shape) as coords:
            exists = reader.reaches(selection, coords, self.plan.values)
            with self.code.when(guarded(reader.holds, exists, FALSE)):
                yield coords, reader.locate(selection.access, coords)

    def value(self, coords: Coords, dtype: str) -> Expr:
        def read(access: Access) -> Expr:
            return self.reader.element(access, coords, self.plan.data.dtype).astype(dtype)

        value, scale = read(self.plan.values), self.plan.scale
        return value if scale is None else combine("mul", value, read(scale))

    def combine(self, out: Buffer, target: list[Expr], combiner: str, value: Expr) -> None:
        with self.code.attribute(COMBINE, StringImm(combiner)):
            self.code.evaluate(value)  # shows a schedule the update apart from its combination
            self.code.store(out, target, combine(combiner, out[tuple(target)], value))

    def update(self, out: Buffer) -> None:
        reduction, dtype = self.plan.reduction, self.plan.data.dtype
        if not self.plan.include_self and reduction != "update":
            with self.each_update() as (_, target):
                self.combine(out, target, "update", identity(reduction, dtype))
        with self.each_update() as (coords, target):
            self.combine(out, target, reduction, self.value(coords, dtype))

    def accumulate(self, out: Buffer, totals: Buffer, counts: Buffer) -> None:
        """Keep wide totals in scratch, and round each once. Schedules need no such scratch."""
        code, plan = self.code, self.plan
        how = Accumulation(plan.reduction, plan.include_self, plan.data.dtype)
        with code.attribute(UNSCHEDULED, TRUE), self.each_update() as (_, target):
            code.store(totals, target, how.initial(out[tuple(target)]))
            code.store(counts, target, i64(0))
        with (
            self.each_update() as (coords, target),
            code.attribute(ACCUMULATE, i64(int(plan.include_self))),
            code.attribute(COMBINE, StringImm(plan.reduction)),
        ):
            at, value = tuple(target), self.value(coords, how.wide)
            code.evaluate(out[at])
            code.evaluate(value)
            code.store(totals, target, combine(how.combiner, totals[at], value))
            code.store(counts, target, counts[at] + 1)
        with code.attribute(UNSCHEDULED, TRUE), self.each_update() as (_, target):
            code.store(out, target, how.finish(totals[tuple(target)], counts[tuple(target)]))
