"""The operators behind many embedding tables that lie end to end in one array."""

from dataclasses import dataclass

from ._checks import Checks
from ._operator import Data, Indices, Operator, OptionalValues, Values
from ._plans import Fusion, Helper, Plan, Result
from ._tensors import Operand, Tensor

MAX_UPDATED_WIDTH = 1 << 14  # a row's gradient is summed on a thread's stack


@dataclass(frozen=True, eq=False)
class RowUpdate(Plan):
    """A scatter that sums each row's gradients, and then takes one step of an optimiser."""

    table: Tensor
    accumulators: Tensor | None
    rows: Tensor
    gradients: Tensor
    sources: Tensor
    weights: Tensor | None
    lr: Operand
    eps: Operand
    width: int

    fusion, gives_list = Fusion.NONE, True

    @property
    def results(self) -> tuple[Result, ...]:
        updated = (x for x in (self.table, self.accumulators) if x is not None)
        return tuple(Result(x.shape, x.dtype, x) for x in updated)


@Operator
def table_rows(check: Checks, indices: Data, offsets: Indices, layout: Indices) -> Helper:
    """For each id of a batch: the shard that holds its row, its row there, and its bag.

    `offsets` lists the bags table by table and ends with a last offset; the result numbers them
    sample by sample. `layout` gives each table's length, its rows per shard, and its first row in a
    shard. An id that is out of range for its table gets row -1.
    """
    shapes = check.indices("indices", indices), check.indices("offsets", offsets)
    if any(len(shape) != 1 for shape in shapes):
        raise check.error(ValueError, f"indices and offsets must be vectors, not {shapes}")
    check.same_shapes(check.indices("layout", layout)[1:], (3,), "layout must have three columns")
    check.at_most(1, layout.shape[0], "there must be a table")
    check.at_most(1, offsets.shape[0], "there must be a last offset")
    return Helper("table_rows", (indices, offsets, layout), (indices.shape,) * 3)


@Operator
def update_rows(
    check: Checks,
    table: Data,
    rows: Indices,
    gradients: Values,
    sources: Indices,
    lr: Values,
    eps: Values = 0,
    weights: OptionalValues = None,
    accumulators: OptionalValues = None,
    *,
    width: int,
) -> RowUpdate:
    """One step of SGD on `table`, or with `accumulators` one of row-wise Adagrad on both.

    `gradients[sources[i]] * weights[i]` is added to the gradient of row `rows[i]`, in order of `i`.
    """
    if table.dtype not in ("float32", "float64"):
        raise check.error(TypeError, f"table must be float32 or float64, not {table.dtype}")
    if not 0 < check.integer("width", width) <= MAX_UPDATED_WIDTH:
        raise check.error(ValueError, f"width must be from 1 to {MAX_UPDATED_WIDTH}, not {width}")
    for name, matrix in ("table", table), ("gradients", gradients):
        shape = check.values(name, matrix, table.dtype)
        check.same_shapes(shape[1:], (width,), f"{name} {shape} must have rows of {width}")
    vectors = [check.indices("rows", rows), check.indices("sources", sources)]
    if weights is not None:
        vectors.append(check.values("weights", weights, table.dtype))
    for shape in vectors:
        message = f"rows, sources and weights must be vectors of one length, not {vectors}"
        check.same_shapes(shape, rows.shape[:1] or (1,), message)
    if accumulators is not None:
        shape = check.values("accumulators", accumulators, table.dtype)
        check.same_shapes(shape, table.shape[:1], "there must be one accumulator for each row")
    check.scalar("lr", lr, table.dtype)
    check.scalar("eps", eps, table.dtype)
    assert isinstance(gradients, Tensor)
    return RowUpdate(table, accumulators, rows, gradients, sources, weights, lr, eps, width)
