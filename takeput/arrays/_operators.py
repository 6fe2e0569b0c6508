"""The operators on arrays. Their meaning and their errors are those of `topi.spec`."""

from typing import Any

from topi import spec
from topi.spec import DROPPING_MODES

from ._dispatch import run
from ._encoded import EncodedTable
from ._holders import A, Operand
from ._pytorch import on_tensors, wants_gradient


def take(
    a: A,
    indices: Operand,
    axis: int | None = None,
    mode: str = "raise",
    *,
    batch_dims: int = 0,
    fill_value: Operand = 0,
    out: A | None = None,
    sparse: bool = False,
) -> A:
    """Slices of `a` along `axis`, or elements of the flattened `a`, as `np.take`.

    `a` may be a quantised table. With `sparse`, on axis 0, a tensor's gradient is sparse.
    """
    fill = fill_value if isinstance(mode, str) and mode in DROPPING_MODES else None
    if isinstance(a, EncodedTable):
        return a.take(indices, axis, mode, batch_dims, fill, out)
    if sparse and _needs_sparse_gradient("take", a, out):
        return on_tensors().sparse_take(a, indices, axis, mode, batch_dims, fill)
    return run(spec.take, (a, indices, fill), (axis, mode, batch_dims), out)


def take_along_axis(
    a: A,
    indices: Operand,
    axis: int | None,
    mode: str = "raise",
    *,
    fill_value: Operand = 0,
    out: A | None = None,
) -> A:
    """As `np.take_along_axis`: off the axis, a size of 1 broadcasts."""
    fill = fill_value if isinstance(mode, str) and mode in DROPPING_MODES else None
    return run(spec.take_along_axis, (a, indices, fill), (axis, mode), out)


def gather_elements(
    a: A,
    indices: Operand,
    axis: int = 0,
    mode: str = "raise",
    *,
    fill_value: Operand = 0,
    out: A | None = None,
) -> A:
    """As `torch.gather` and ONNX GatherElements: the result has the shape of `indices`."""
    fill = fill_value if isinstance(mode, str) and mode in DROPPING_MODES else None
    return run(spec.gather_elements, (a, indices, fill), (axis, mode), out)


def gather_nd(
    a: A,
    indices: Operand,
    batch_dims: int = 0,
    mode: str = "raise",
    *,
    fill_value: Operand = 0,
    out: A | None = None,
) -> A:
    """As ONNX GatherND: coordinates lie along the last axis of `indices`."""
    fill = fill_value if isinstance(mode, str) and mode in DROPPING_MODES else None
    return run(spec.gather_nd, (a, indices, fill), (batch_dims, mode), out)


def embedding_bag(
    table: A,
    indices: Operand,
    offsets: Operand | None = None,
    reduce: str = "sum",
    weights: Operand | None = None,
    mode: str = "raise",
    *,
    padding_idx: int | None = None,
    include_last_offset: bool = False,
    keep_dtype: bool = False,
    sparse: bool = False,
    out: A | None = None,
    deterministic: bool = False,
) -> A:
    """The sum, mean or max of each bag of rows: a row of `indices`, or a run between `offsets`.

    `table` may be quantised. `padding_idx`, `include_last_offset` and `sparse` are PyTorch's.
    The result has NumPy's type for the reduction, or with `keep_dtype` the table's.
    """
    options = reduce, mode, padding_idx, include_last_offset
    if isinstance(table, EncodedTable):
        return table.embedding_bag(indices, offsets, weights, options, out, deterministic)
    if sparse and _needs_sparse_gradient("embedding_bag", table, out):
        return on_tensors().sparse_bags(table, (indices, offsets, weights), options, deterministic)
    operands = table, indices, offsets, weights
    return run(spec.embedding_bag, operands, (*options, keep_dtype), out, deterministic)


def _needs_sparse_gradient(name: str, table: Any, out: Any) -> bool:
    learns = wants_gradient(table)
    if learns and out is not None:
        raise ValueError(f"{name}: a call with a sparse gradient cannot have out")
    return learns


def put(
    a: A,
    indices: Operand,
    values: Operand,
    accumulate: bool = False,
    mode: str = "raise",
    *,
    out: A | None = None,
    deterministic: bool = False,
) -> A:
    """Write into the flattened `a`: as many `values` as `indices`, in any shape, or one."""
    return run(spec.put, (a, indices, values), (accumulate, mode), out, deterministic)


def put_(
    a: A,
    indices: Operand,
    values: Operand,
    accumulate: bool = False,
    mode: str = "raise",
    *,
    deterministic: bool = False,
) -> A:
    """`put`, in place. Returns `a`."""
    return run(spec.put, (a, indices, values), (accumulate, mode), a, deterministic)


def index_add(
    a: A,
    axis: int,
    index: Operand,
    source: Operand,
    alpha: Operand = 1,
    mode: str = "raise",
    *,
    out: A | None = None,
    deterministic: bool = False,
) -> A:
    """Add `alpha * source` to the slices `index` of `a` along `axis`."""
    scale = None if type(alpha) in (int, float) and alpha == 1 else alpha
    return run(spec.index_add, (a, index, source, scale), (axis, mode), out, deterministic)


def index_copy(
    a: A, axis: int, index: Operand, source: Operand, mode: str = "raise", *, out: A | None = None
) -> A:
    """Replace the slices `index` of `a` along `axis` with those of `source`."""
    return run(spec.index_copy, (a, index, source), (axis, mode), out)


def index_fill(
    a: A, axis: int, index: Operand, value: Operand, mode: str = "raise", *, out: A | None = None
) -> A:
    """Fill the slices `index` of `a` along `axis` with `value`."""
    return run(spec.index_fill, (a, index, value), (axis, mode), out)


def index_reduce(
    a: A,
    axis: int,
    index: Operand,
    source: Operand,
    reduce: str,
    include_self: bool = True,
    mode: str = "raise",
    *,
    out: A | None = None,
    deterministic: bool = False,
) -> A:
    """Reduce `source` into the slices `index` of `a` along `axis`: sum, prod, mean, max or min."""
    attributes = axis, reduce, include_self, mode
    return run(spec.index_reduce, (a, index, source), attributes, out, deterministic)


def scatter_elements(
    a: A,
    indices: Operand,
    updates: Operand,
    axis: int = 0,
    reduction: str = "update",
    mode: str = "raise",
    *,
    include_self: bool = True,
    out: A | None = None,
    deterministic: bool = False,
) -> A:
    """As ONNX ScatterElements, with the reductions update, add, mul, min, max and mean."""
    attributes = axis, reduction, mode, include_self
    return run(spec.scatter_elements, (a, indices, updates), attributes, out, deterministic)


def scatter_nd(
    a: A,
    indices: Operand,
    updates: Operand,
    reduction: str = "update",
    mode: str = "raise",
    *,
    out: A | None = None,
    deterministic: bool = False,
) -> A:
    """As ONNX ScatterND, with the reductions update, add, mul, min, max and mean."""
    return run(spec.scatter_nd, (a, indices, updates), (reduction, mode), out, deterministic)
