"""Many tables in one array: where a batch's ids lie, and an optimiser's step on those rows."""

from collections.abc import Iterator
from contextlib import contextmanager

from tvm import te, tirx

from .. import tir
from ..spec import Dim, RowUpdate, Tensor
from ..tir import Buffer, Code, Expr, i64
from ._reader import Reader, defines, element, helper
from ._tensors import extern


@helper
def table_rows(reader: Reader, indices: Tensor, offsets: Tensor, layout: Tensor) -> list[te.Tensor]:
    size, tables, count = i64(indices.shape[0]), i64(layout.shape[0]), i64(offsets.shape[0]) - 1

    def edge(bag: Expr) -> Expr:
        """Whatever the offsets hold, the bags cover the ids and stay among them."""
        clamped = tirx.max(tirx.min(i64(offsets.value(bag)), size), 0)
        return tirx.Select(bag.equal(0), i64(0), tirx.Select(bag.equal(count), size, clamped))

    def write(code: Code, shards: Buffer, rows: Buffer, bags: Buffer) -> None:
        with code.loop(
            "bag", tir.guarded(reader.holds, count, i64(0)), tirx.ForKind.PARALLEL
        ) as bag:
            batch = code.let("batch", tirx.truncdiv(count + tables - 1, tables))
            table = code.let("table", tirx.truncdiv(bag, batch))
            length, held, start = (
                code.let("layout", i64(layout.value(table, k))) for k in range(3)
            )
            number = code.let("number", (bag - table * batch) * tables + table)
            with code.between("member", code.let("first", edge(bag)), edge(bag + 1)) as member:
                index = code.let("index", i64(indices.value(member)))
                is_valid = tir.unsigned(index) < tir.unsigned(length)
                is_later = tirx.all(is_valid, index >= held)
                quotient = tirx.truncdiv(index, tirx.max(held, 1))
                shard = code.let("shard", tir.guarded(is_later, quotient, i64(0)))
                code.store(shards, member, shard)
                code.store(
                    rows, member, tir.guarded(is_valid, start + index - shard * held, i64(-1))
                )
                code.store(bags, member, number)

    return extern(reader.name, [((size,), "int64")] * 3, write)


@defines
def update_rows(reader: Reader, plan: RowUpdate) -> list[te.Tensor]:
    dtype, (rows, _), width = plan.table.dtype, plan.table.shape, plan.width
    outputs = [(result.shape, result.dtype) for result in plan.results]
    scratch = [((rows, width), dtype), ((rows,), "bool")]
    rate, eps = (element(number, (), dtype) for number in (plan.lr, plan.eps))

    def checked(name: str, indices: Tensor, length: Dim, member: Expr) -> Expr:
        return tir.position(indices.value(member), length, "strict", reader.name, name)

    def write(code: Code, *buffers: Buffer) -> None:
        table, *accumulators, totals, is_due = buffers

        @contextmanager
        def each_member(*columns: int) -> Iterator[list[Expr]]:
            """The member's row, the member, and any column."""
            with code.grid([plan.rows.shape[0], *columns]) as at, code.when(reader.holds):
                yield [checked("the table", plan.rows, rows, at[0]), *at]

        for result, output in zip(plan.results, buffers, strict=False):
            assert result.updates
            with code.grid(result.shape) as coords:
                code.store(output, coords, result.updates.value(*coords))
        with code.attribute(tir.UNSCHEDULED, tir.TRUE), each_member(width) as (row, _, column):
            code.store(totals, [row, column], tir.constant(0, dtype))
            code.store(is_due, row, tir.TRUE)
        with each_member(width) as (row, member, column), code.attribute(tir.ROW_STEP, tir.TRUE):
            source = checked("the gradients", plan.sources, plan.gradients.shape[0], member)
            term = plan.gradients.value(source, column)
            term = term if plan.weights is None else term * plan.weights.value(member)
            for shown in table[row, column], term, rate, eps, *(x[row] for x in accumulators):
                code.evaluate(shown)
            code.store(totals, [row, column], totals[row, column] + term)
        with (
            code.attribute(tir.UNSCHEDULED, tir.TRUE),
            each_member() as (row, _),
            code.when(is_due[row]),
        ):
            code.store(is_due, row, tir.FALSE)
            own_rate = rate
            for accumulator in accumulators:
                squares = code.cell("squares", tir.constant(0, dtype))
                with code.loop("column", width) as column:
                    code.store(squares, 0, squares[0] + totals[row, column] * totals[row, column])
                own_rate = tir.adagrad_rate(code, accumulator[row], squares[0], width, rate, eps)
            with code.loop("column", width) as column:
                code.store(
                    table, [row, column], table[row, column] - own_rate * totals[row, column]
                )

    return extern(reader.name, outputs + scratch, write)[: len(outputs)]
