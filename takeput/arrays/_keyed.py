"""`a[key]` and `a[key] = values` on arrays."""

from math import prod
from typing import Any

from numpy import dtype, ndarray

from topi import spec

from .. import runtime
from ..runtime import short_path
from ._dispatch import checked, run, run_unrecorded
from ._holders import A, Holder, holder_of, torch_holder
from ._keys import ALL, ParsedKey, parse, placed_parts, split_unchecked, view_of
from ._operands import as_data, as_out, as_values
from ._overlap import check_out, is_same_view, refuse_overlap
from ._pytorch import dynamo_is_tracing, under_dynamo

_BOOL = dtype(bool)
_NARROW_ROW_BYTES = 16  # for wider rows, listing a mask's positions adds little to the cost


def index(a: A, key: object, *, out: A | None = None) -> A:
    """`a[key]`, by NumPy's rules. A key of integers and slices gives a view where one exists."""
    if dynamo_is_tracing():
        return under_dynamo().traced_index(a, key, out)
    result: A
    if type(key) is ndarray and key.dtype is _BOOL and out is None:
        if (result := _read_mask_by_short_path(a, key)) is not None:
            return result
    elif (result := _read_by_short_path(a, key, out)) is not None:
        return result
    data, holder = as_data("index", a), holder_of(a)
    if out is None and _applies_mask_directly(holder, data, key):
        starts = run_unrecorded(spec.mask_starts, (key,), ())
        return run_unrecorded(spec.mask_read, (data, key, starts, starts[-1].item()), ())
    parsed = parse("index", holder, data, key)
    if out is None and parsed.is_basic:
        result = view_of("index", holder, data, parsed, parsed.as_view)
    else:
        view = view_of("index", holder, data, parsed, parsed.window)
        result = run(spec.index, (view, *parsed.arguments), (parsed.form,), out)
    return result


def index_put(
    a: A,
    key: object,
    values: Any,
    accumulate: bool = False,
    *,
    out: A | None = None,
    deterministic: bool = False,
) -> A:
    """`a` after `a[key] = values`; with `accumulate`, after `np.add.at(a, key, values)`."""
    if dynamo_is_tracing():
        return under_dynamo().traced_index_put(a, key, values, accumulate, out, deterministic)
    result: A
    if type(key) is not int and (split := split_unchecked(key)) and split[1] is None:
        operands, attributes = (a, *split[2], values), (split[0], accumulate)
        recipes = runtime.kernels.recipes
        result = short_path.run(spec.index_put, operands, attributes, out, deterministic, recipes)
        if result is not None:
            return result
    name, data, holder = "index_put", as_data("index_put", a), holder_of(a)
    parsed = parse(name, holder, data, key, one_value=type(values) in (int, float, bool))
    rest, attributes = (*parsed.arguments, values), (parsed.form, accumulate)
    if parsed.window is None and not (parsed.is_basic and out is a):
        result = run(spec.index_put, (data, *rest), attributes, out, deterministic)
        return result
    if out is not a and holder.is_traced((data, *rest, out)):
        view = view_of(name, holder, data, parsed, parsed.window)
        written = run(spec.index_put, (view, *rest), attributes, None, deterministic)
        result = torch_holder().with_window(data, parsed.window, written, out)
        return result
    if out is None:
        result = _copy(data, None)
    elif out is a or is_same_view(holder, as_out(name, holder, out, data), data):
        result = out
    else:
        _refuse_before_copying(holder, data, parsed, values, accumulate, out)
        result = _copy(data, out)
    view = view_of(name, holder, result, parsed, parsed.window)
    if parsed.is_basic and view.ndim > 1 and not holder.is_contiguous(view):
        view, rest, attributes = _in_memory_order(holder, result, parsed, values, accumulate)
    run(spec.index_put, (view, *rest), attributes, view, deterministic)
    return result


def _applies_mask_directly(holder: Holder[Any], data: Any, key: Any) -> bool:
    """Whether `key` is a mask that is better applied directly than by a list of its positions."""
    if type(key) is not holder.type or holder.dtype_name(key) != "bool" or not key.ndim:
        return False
    if holder.must_record((data, key)) or {holder.device(x) for x in (data, key)} != {"cpu"}:
        return False
    row = data.shape[key.ndim :]
    is_narrow = holder.is_contiguous(data) and prod(row) * data.itemsize < _NARROW_ROW_BYTES
    return key.shape == data.shape[: key.ndim] and (not row or is_narrow)


def _read_mask_by_short_path(a: Any, mask: ndarray) -> Any:
    """Returns `a[mask]` by the short path, or None. The mask must have the shape of `a`."""
    recipes = runtime.kernels.recipes
    if type(a) is not ndarray or a.shape != mask.shape:
        return None
    if (starts := short_path.run(spec.mask_starts, (mask,), (), None, False, recipes)) is None:
        return None
    operands = a, mask, starts, starts.item(-1)
    return short_path.run(spec.mask_read, operands, (), None, False, recipes)


def _read_by_short_path(a: Any, key: Any, out: Any) -> Any:
    """Returns `a[key]` by the short path, or None if the key must go through `parse`."""
    if type(key) is int or not (split := split_unchecked(key)):
        return None
    form, window, arguments = split
    if window is not None:
        try:
            a = a[window] if type(a) in map(type, arguments) else None
        except (IndexError, TypeError, ValueError, OverflowError, RuntimeError):
            return None
    operands, recipes = (a, *arguments), runtime.kernels.recipes
    return short_path.run(spec.index, operands, (form,), out, False, recipes)


def _refuse_before_copying(
    holder: Holder[Any], data: Any, key: ParsedKey, values: Any, accumulate: bool, out: Any
) -> None:
    """Raises any error that the write into a view of `out` would, before `out` is changed."""
    name, view = "index_put", view_of("index_put", holder, data, key, key.window)
    values = as_values(name, values, holder, data)
    call = checked(spec.index_put, (view, *key.arguments, values), (key.form, accumulate))
    check_out(name, holder, out, data.shape, holder.dtype_name(data))
    for label, operand in ("a", data), ("values", values), *(("key", x) for x in key.arguments):
        if isinstance(operand, holder.type):
            refuse_overlap(name, holder, out, operand, label)
    assert isinstance(call.plan, spec.Write)
    if not key.is_basic and not call.plan.selection.masks:  # a read checks the same indices
        sliced = {
            axis for x, axis in placed_parts(name, holder, data, key.parts) if isinstance(x, slice)
        }
        thin = view[(*(slice(1) if axis in sliced else ALL for axis in range(data.ndim)), ...)]
        run(spec.index, (thin, *key.arguments), (key.form,))


def _in_memory_order(
    holder: Holder[Any], data: Any, key: ParsedKey, values: Any, accumulate: bool
) -> tuple[Any, tuple[Any, ...], tuple[Any, ...]]:
    """Returns a write's view, operands and attributes, with the axes sorted into memory order."""
    name = "index_put"
    view = view_of(name, holder, data, key, key.as_view)
    strides = holder.byte_strides(view)
    order = sorted(range(view.ndim), key=lambda axis: -abs(strides[axis]))
    if isinstance(values := as_values(name, values, holder, data), holder.type):
        checked(spec.index_put, (view, values), ("", accumulate))
        values = values[(0,) * (values.ndim - view.ndim) + (...,)]
        values = holder.transpose(holder.broadcast(values, view.shape), order)
    return holder.transpose(view, order), (values,), ("", accumulate)


def _copy(source: A, out: A | None) -> A:
    copy: A = run(spec.index, (source,), ("",), out)
    return copy
