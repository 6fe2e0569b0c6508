"""Operators on constants, in NumPy, for the values that shapes and weights need during import.

Each function takes its converter's arguments, and gives what the converter's kernel gives. Where
NumPy might differ, it raises instead. That node, like any that is not listed here, goes to its
kernel, which the pipeline then runs on the constants. ONNX's own evaluator is not used, because it
departs from the specification in corners such as saturation and empty results.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from ._values import axis_in, dtype_named, replaced

Array = np.ndarray
_MAX_GROWTH = 2**16  # elements by which folding may enlarge the weights
_INTEGERS, _FLOATS = ("int32", "int64"), ("float16", "bfloat16", "float32", "float64")


def fold(operator: str, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> tuple[Array, ...]:
    """Returns the node's results, or an empty tuple if the node must go to its converter."""
    try:
        with np.errstate(all="ignore"):
            results = FOLDS[operator](*inputs, **attributes)
    except (AttributeError, LookupError, MemoryError, NotImplementedError, TypeError, ValueError):
        return ()  # if the node is invalid, the converter says why
    arrays = tuple(map(np.asarray, results if isinstance(results, list) else [results]))
    growth = sum(x.size for x in arrays) - sum(x.size for x in inputs if x is not None)
    return tuple(np.asarray(x, order="C") for x in arrays) if growth <= _MAX_GROWTH else ()


def _only_if(condition: Any) -> None:
    if not condition:
        raise NotImplementedError


def _ints(given: Any) -> tuple[int, ...]:
    return tuple(int(x) for x in np.ravel(given))


def _typed(function: Callable[..., Any], dtypes: Sequence[str] = ()) -> Callable[..., Any]:
    """Restricts `function` to operands of one type, which must be in `dtypes` if any are given."""

    def typed(*operands: Array) -> Any:
        (dtype,) = {str(x.dtype) for x in operands}
        _only_if(dtype in dtypes or not dtypes)
        _only_if(len(operands) == getattr(function, "nin", len(operands)))  # an extra one is `out`
        return function(*operands)

    return typed


def _rounded_once(function: np.ufunc) -> Callable[..., Any]:
    """Runs a float32 ufunc in float64, as NumPy's float32 ones are less exact than C's."""
    wide = _typed(function)
    return _typed(lambda *xs: wide(*map(np.float64, xs)).astype(np.float32), ["float32"])


def _extreme(function: np.ufunc) -> Callable[..., Any]:
    return _typed(lambda *xs: reduce(function, xs))


def _clip(x: Array, min: Any = None, max: Any = None) -> Any:
    for name, bound in ("Max", min), ("Min", max):
        x = x if bound is None else FOLDS[name](x, np.asarray(bound))
    return x


def _reduction(function: np.ufunc, x: Array, axes: Any = None, keepdims: int = 1) -> Any:
    _only_if(str(x.dtype) in _INTEGERS)
    return function.reduce(
        x, _ints(() if axes is None else axes) or None, x.dtype, keepdims=bool(keepdims)
    )


def _cumulative_sum(x: Array, axis: Array) -> Any:
    _only_if(str(x.dtype) in _INTEGERS and x.ndim)
    return np.cumsum(x, axis.item(), x.dtype)


def _range(start: Array, limit: Array, delta: Array) -> Any:
    steps = range(start.item(), limit.item(), delta.item())
    _only_if(not steps[_MAX_GROWTH:])
    return np.array(steps, start.dtype)


def _constant_of_shape(shape: Array, value: Any = None) -> Any:
    return np.broadcast_to(np.float32(0) if value is None else value.reshape(()), _ints(shape))


def _triangle(x: Array, k: Any = None, upper: int = 1) -> Any:
    _only_if(x.ndim > 1 and (k is None or abs(k.item()) <= _MAX_GROWTH))
    return (np.triu if upper else np.tril)(x, 0 if k is None else k.item())


def _reshape(x: Array, shape: Any, allowzero: int = 0) -> Any:
    wanted = [n if n or allowzero else x.shape[axis] for axis, n in enumerate(_ints(shape))]
    _only_if(min(wanted, default=0) >= -1)
    return x.reshape(wanted)


def _flatten(x: Array, axis: int = 1) -> Any:
    _only_if(abs(axis) <= x.ndim)
    return x.reshape([np.prod(part, dtype=int) for part in (x.shape[:axis], x.shape[axis:])])


def _tile(x: Array, repeats: Array) -> Any:
    _only_if(
        repeats.shape == (x.ndim,) and x.size * repeats.prod(dtype=float) <= x.size + _MAX_GROWTH
    )
    return np.tile(x, repeats)


def _slice(x: Array, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    count, key = np.size(starts), {}
    columns = (
        range(count) if axes is None else axes,
        starts,
        ends,
        [1] * count if steps is None else steps,
    )
    for given, start, end, step in zip(*map(_ints, columns), strict=True):
        axis = axis_in(given, x.ndim)
        # Going backwards from before the beginning, ONNX takes the first element; NumPy takes none.
        key[axis] = slice(max(start, -x.shape[axis]), end, step)
    _only_if(len(key) == count)
    return x[tuple(key.get(axis, slice(None)) for axis in range(x.ndim))]


def _split(
    x: Array, split: Any = None, axis: int = 0, num_outputs: int = 0, *, outputs: int
) -> Any:
    if split is None:
        share = -(-x.shape[axis] // outputs)
        split = [share] * (outputs - 1) + [
            x.shape[axis] - share * (outputs - 1) if num_outputs else share
        ]
    _only_if(min(sizes := _ints(split)) >= 0 and sum(sizes) == x.shape[axis])
    return np.split(x, np.cumsum(sizes)[:-1], axis)


def _gather(data: Array, indices: Array, axis: int = 0) -> Any:
    _only_if(data.ndim and indices.dtype.kind == "i")
    return np.take(data, indices, axis)


def _gather_nd(data: Array, indices: Array, batch_dims: int = 0) -> Any:
    _only_if(not batch_dims and indices.dtype.kind == "i" and indices.shape[-1])
    return data[tuple(np.moveaxis(indices, -1, 0))]


def _spread(value: Any, x: Array, axis: int, block: int) -> Array:
    """Returns a scale or a zero point in a shape that broadcasts with `x`."""
    if value is None or (not block and value.size == 1):
        return np.zeros((), np.int64) if value is None else value.reshape(())
    length = x.shape[axis := axis_in(axis, x.ndim)]
    if not block:
        return value.reshape(replaced([1] * x.ndim, axis, length))
    _only_if(list(value.shape) == replaced(x.shape, axis, -(-length // block)))
    return value.take(np.arange(length) // block, axis)


def _quantize(
    x: Array, scale: Array, zero: Any = None, axis: int = 1, block_size: int = 0, saturate: int = 1
) -> Any:
    limits = np.iinfo(np.uint8 if zero is None else zero.dtype)
    step, offset = (_spread(y, x, axis, block_size) for y in (scale, zero))
    levels = np.rint(x / step) + offset.astype(np.float32)
    _only_if(
        x.dtype == scale.dtype == np.float32 and limits.bits <= 16 and not np.isnan(levels).any()
    )
    return levels.clip(limits.min, limits.max).astype(limits.dtype)


def _dequantize(
    x: Array,
    scale: Array,
    zero: Any = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Any:
    step, offset = (_spread(y, x, axis, block_size) for y in (scale, zero))
    exact = np.float32 if x.itemsize <= 2 else np.float64
    steps = (x.astype(exact) - offset.astype(exact)).astype(np.float32, copy=False)
    dtype = dtype_named(output_dtype) if output_dtype else scale.dtype
    return (steps * step.astype(np.float32)).astype(dtype, copy=False)


_EXACT = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseNot": np.invert,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Sub": np.subtract,
    "Xor": np.logical_xor,
}
_EXACT_ON_FLOATS = {
    "Ceil": np.ceil,
    "Div": np.divide,
    "Floor": np.floor,
    "IsNaN": np.isnan,
    "Reciprocal": np.reciprocal,
    "Round": np.rint,
    "Sqrt": np.sqrt,
}
_ROUNDED = {"Cos": np.cos, "Exp": np.exp, "Log": np.log, "Pow": np.power, "Sin": np.sin}
_REDUCED = {"Max": np.maximum, "Min": np.minimum, "Prod": np.multiply, "Sum": np.add}

FOLDS: dict[str, Callable[..., Any]] = {
    **{name: _typed(function) for name, function in _EXACT.items()},
    **{name: _typed(function, _FLOATS) for name, function in _EXACT_ON_FLOATS.items()},
    **{name: _rounded_once(function) for name, function in _ROUNDED.items()},
    **{f"Reduce{name}": partial(_reduction, function) for name, function in _REDUCED.items()},
    "Clip": _clip,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis, casting="no"),
    "ConstantOfShape": _constant_of_shape,
    "CumSum": _cumulative_sum,
    "DequantizeLinear": _dequantize,
    "Expand": lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, _ints(shape))),
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherND": _gather_nd,
    "MatMul": _typed(np.matmul, ["float32", "float64"]),  # so that merged weights are packed
    "Max": _extreme(np.maximum),
    "Min": _extreme(np.minimum),
    "QuantizeLinear": _quantize,
    "Range": _range,
    "Reshape": _reshape,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": lambda x, axes=None: x.squeeze(None if axes is None else _ints(axes)),
    "Tile": _tile,
    "Transpose": lambda x, perm=None: x.transpose(perm),
    "Trilu": _triangle,
    "Unsqueeze": lambda x, axes: np.expand_dims(x, _ints(axes)),
    "Where": lambda condition, *xs: _typed(partial(np.where, condition))(*xs),
}
