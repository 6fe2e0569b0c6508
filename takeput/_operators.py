"""The operators on arrays. Their meaning and their errors are `topi`'s."""

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

from numpy import ndarray

import topi
from topi._plan import Plan, rule_of

from ._dispatch import as_arrays, plan_of, run
from ._holders import SIGNATURES, Array, holder_of
from ._kernels import Operation
from ._operands import DATA, INDEX, POINTS, VALUE
from ._shortcuts import learn, shortcuts

_PARTS = {"a": DATA, "table": DATA, "indices": INDEX, "index": INDEX, "offsets": INDEX}


@cache
def _operation(name: str, operands: str, attributes: str) -> Operation:
    """The `topi` operator `name`, with these arguments as arrays and those fixed in the kernel."""
    rule: Callable[..., Plan] = rule_of(getattr(topi, name))
    parts = {operand: _PARTS.get(operand, VALUE) for operand in operands.split()}
    if name.endswith("_nd"):
        parts["indices"] = POINTS
    names = [*parts, *attributes.split()]
    return Operation(name, parts, lambda *values: rule(**dict(zip(names, values, strict=True))))


def _reader(name: str, attributes: str) -> Callable[..., Array]:
    """A read whose `fill_value` is an operand only where it is used."""
    plain = _operation(name, "a indices", f"mode {attributes}")
    filling = _operation(name, "a indices fill_value", f"mode {attributes}")

    def read(a: Array, indices: Any, fill_value: Any, out: Array | None, *fixed: Any) -> Array:
        if fixed[0] == "fill":
            return run(filling, (a, indices, fill_value), fixed, out)
        return run(plain, (a, indices), fixed, out)

    return read


_TAKE = _operation("take", "a indices", "mode axis batch_dims")
_PLAIN_BAGS = _operation("embedding_bag", "table indices", "reduce mode")
_take = _reader("take", "axis batch_dims")
_take_along_axis = _reader("take_along_axis", "axis")
_gather_elements = _reader("gather_elements", "axis")
_gather_nd = _reader("gather_nd", "batch_dims")


def take(
    a: Array,
    indices: Any,
    axis: int | None = None,
    mode: str = "raise",
    *,
    batch_dims: int = 0,
    fill_value: Any = 0,
    out: Array | None = None,
) -> Array:
    """Slices of `a` along `axis`, or elements of the flattened `a`, as `np.take`."""
    # Small lookups are the commonest calls of all, so a repeated one skips every layer below.
    key: Hashable = None
    if out is None and type(a) is type(indices):
        try:
            if type(a) is ndarray:
                key = a.shape, indices.shape, a.dtype, indices.dtype, axis, mode, batch_dims
                call, kernel, types, allocate = shortcuts[key]
                result = allocate()
                if call(kernel, types, id(a), id(indices), id(result)):
                    return result
            elif type(a) in SIGNATURES and not (a.requires_grad or a.is_neg()):
                key = (
                    a.shape, a.stride(), a.dtype, a.is_cpu,
                    indices.shape, indices.stride(), indices.dtype, indices.is_cpu,
                    axis, mode, batch_dims,
                )  # fmt: skip
                kernel, allocate = shortcuts[key]
                result = allocate()
                kernel(a, indices, result)
                return result
        except (KeyError, TypeError, RuntimeError):
            pass  # a new call, or one that the rule will refuse by name
    result = _take(a, indices, fill_value, out, mode, axis, batch_dims)
    if key is not None and mode != "fill":
        learn(key, _TAKE, a, indices, (mode, axis, batch_dims))
    return result


def take_along_axis(
    a: Array,
    indices: Any,
    axis: int | None,
    mode: str = "raise",
    *,
    fill_value: Any = 0,
    out: Array | None = None,
) -> Array:
    """As `np.take_along_axis`: off the axis, a size of 1 broadcasts."""
    operation, holder = _operation("take_along_axis", "a indices", "mode axis"), holder_of(a)
    a, indices = as_arrays(operation, (a, indices), holder)
    if axis is not None and 1 in (*a.shape, *indices.shape):
        shape = list(plan_of(operation, (a, indices), (mode, axis)).shape)
        indices = holder.broadcast(indices, shape)
        shape[axis] = a.shape[axis]
        a = holder.broadcast(a, shape)
    return _take_along_axis(a, indices, fill_value, out, mode, axis)


def gather_elements(
    a: Array,
    indices: Any,
    axis: int = 0,
    mode: str = "raise",
    *,
    fill_value: Any = 0,
    out: Array | None = None,
) -> Array:
    """As `torch.gather` and ONNX GatherElements: the result has the shape of `indices`."""
    return _gather_elements(a, indices, fill_value, out, mode, axis)


def gather_nd(
    a: Array,
    indices: Any,
    batch_dims: int = 0,
    mode: str = "raise",
    *,
    fill_value: Any = 0,
    out: Array | None = None,
) -> Array:
    """As ONNX GatherND: coordinates lie along the last axis of `indices`."""
    return _gather_nd(a, indices, fill_value, out, mode, batch_dims)


def embedding_bag(
    table: Array,
    indices: Any,
    offsets: Any = None,
    reduce: str = "sum",
    weights: Any = None,
    mode: str = "raise",
    *,
    out: Array | None = None,
    deterministic: bool = False,
) -> Array:
    """The sum, mean or max of each bag of rows: a row of `indices`, or a run between `offsets`."""
    if offsets is None and weights is None:
        return run(_PLAIN_BAGS, (table, indices), (reduce, mode), out, deterministic)
    given = {"table": table, "indices": indices, "offsets": offsets, "weights": weights}
    operands = {name: value for name, value in given.items() if value is not None}
    operation = _operation("embedding_bag", " ".join(operands), "reduce mode")
    return run(operation, list(operands.values()), (reduce, mode), out, deterministic)


def put(
    a: Array,
    indices: Any,
    values: Any,
    accumulate: bool = False,
    mode: str = "raise",
    *,
    out: Array | None = None,
    deterministic: bool = False,
) -> Array:
    """Write into the flattened `a`: as many `values` as `indices`, in any shape, or one."""
    operation = _operation("put", "a indices values", "accumulate mode")
    data, indices, values = as_arrays(operation, (a, indices, values), holder_of(a))
    if set(values.shape) == {1} and set(indices.shape) - {1}:
        values = values.reshape(())
    return run(operation, (data, indices, values), (bool(accumulate), mode), out, deterministic)


def put_(
    a: Array,
    indices: Any,
    values: Any,
    accumulate: bool = False,
    mode: str = "raise",
    *,
    deterministic: bool = False,
) -> Array:
    """`put`, in place. Returns `a`."""
    return put(a, indices, values, accumulate, mode, out=a, deterministic=deterministic)


def index_add(
    a: Array,
    axis: int,
    index: Any,
    source: Any,
    alpha: Any = 1,
    mode: str = "raise",
    *,
    out: Array | None = None,
    deterministic: bool = False,
) -> Array:
    """Add `alpha * source` to the slices `index` of `a` along `axis`."""
    scale = () if isinstance(alpha, int | float) and alpha == 1 else (alpha,)
    operation = _operation("index_add", "a index source" + " alpha" * len(scale), "axis mode")
    return run(operation, (a, index, source, *scale), (axis, mode), out, deterministic)


def index_copy(
    a: Array, axis: int, index: Any, source: Any, mode: str = "raise", *, out: Array | None = None
) -> Array:
    """Replace the slices `index` of `a` along `axis` with those of `source`."""
    operation = _operation("index_copy", "a index source", "axis mode")
    return run(operation, (a, index, source), (axis, mode), out)


def index_fill(
    a: Array, axis: int, index: Any, value: Any, mode: str = "raise", *, out: Array | None = None
) -> Array:
    """Fill the slices `index` of `a` along `axis` with `value`."""
    operation = _operation("index_fill", "a index value", "axis mode")
    return run(operation, (a, index, value), (axis, mode), out)


def index_reduce(
    a: Array,
    axis: int,
    index: Any,
    source: Any,
    reduce: str,
    include_self: bool = True,
    mode: str = "raise",
    *,
    out: Array | None = None,
    deterministic: bool = False,
) -> Array:
    """Reduce `source` into the slices `index` of `a` along `axis`: prod, mean, amax or amin."""
    operation = _operation("index_reduce", "a index source", "axis reduce include_self mode")
    attributes = (axis, reduce, bool(include_self), mode)
    return run(operation, (a, index, source), attributes, out, deterministic)


def scatter_elements(
    a: Array,
    indices: Any,
    updates: Any,
    axis: int = 0,
    reduction: str = "update",
    mode: str = "raise",
    *,
    include_self: bool = True,
    out: Array | None = None,
    deterministic: bool = False,
) -> Array:
    """As ONNX ScatterElements, with the reductions update, add, mul, min, max and mean."""
    operation = _operation(
        "scatter_elements", "a indices updates", "axis reduction mode include_self"
    )
    attributes = (axis, reduction, mode, bool(include_self))
    return run(operation, (a, indices, updates), attributes, out, deterministic)


def scatter_nd(
    a: Array,
    indices: Any,
    updates: Any,
    reduction: str = "update",
    mode: str = "raise",
    *,
    out: Array | None = None,
    deterministic: bool = False,
) -> Array:
    """As ONNX ScatterND, with the reductions update, add, mul, min, max and mean."""
    operation = _operation("scatter_nd", "a indices updates", "reduction mode")
    return run(operation, (a, indices, updates), (reduction, mode), out, deterministic)
