"""`a[key]` and `a[key] = values` on arrays.

Slices are applied as views, and masks are listed by a kernel. What is left for the indexing kernel
holds no number, so one kernel serves every key of the same form.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

import topi
from topi import _masks
from topi._key import Listed, check_integer, parts_of, place
from topi._plan import Computed, Plan, rule_of
from topi._rule import Rule, Spec

from ._dispatch import as_out, plan_of, run
from ._holders import NUMPY, Array, Holder, holder_of, is_tensor
from ._kernels import Operation
from ._operands import DATA, INDEX, VALUE, as_data, as_indices, as_values
from ._overlap import check_out, is_same_view, refuse_overlap

# What a kernel's key is made of. An int stands for a listed mask over that many axes.
_FORMS = {"all": slice(None), "reversed": slice(None, None, -1), "new": None, "...": ..., "0": 0}
_ARRAY = "array"
Form = tuple[str | int, ...]


def index(a: Array, key: Any, *, out: Array | None = None) -> Array:
    """`a[key]`, by NumPy's rules. A key of integers and slices gives a view where one exists."""
    data = as_data("index", a)
    selection = _select("index", data, key)
    if out is None and not selection.arrays and "reversed" not in selection.form:
        drop = (0 if part == "0" else _FORMS[str(part)] for part in selection.form)
        return selection.view[tuple(drop)]
    return run(_operation("index", selection.form), (selection.view, *selection.arrays), (), out)


def index_put(
    a: Array,
    key: Any,
    values: Any,
    accumulate: bool = False,
    *,
    out: Array | None = None,
    deterministic: bool = False,
) -> Array:
    """`a` after `a[key] = values`; with `accumulate`, after `np.add.at(a, key, values)`."""
    name, data = "index_put", as_data("index_put", a)
    holder = holder_of(data)
    values = as_values(name, values, holder, data)
    destination = None if out is None else as_out(name, holder, out, data)
    in_place = destination is not None and is_same_view(holder, destination, data)
    result = destination if in_place else _copy(data, None)
    selection = _select(name, result, key)
    if destination is not None and not in_place:
        check_out(name, holder, destination, data.shape, data)
        for label, operand in (
            ("a", data),
            ("values", values),
            *(("key", x) for x in selection.arrays),
        ):
            refuse_overlap(name, holder, destination, operand, label)
    operation, attributes = _operation(name, selection.form), (bool(accumulate),)
    shape = plan_of(operation, (selection.view, *selection.arrays, values), attributes).access.shape  # type: ignore[attr-defined]
    values = holder.broadcast(
        values.reshape(values.shape[max(values.ndim - len(shape), 0) :]), shape
    )
    operands = (selection.view, *selection.arrays, values)
    run(operation, operands, attributes, selection.view, deterministic)
    if destination is not None and not in_place:
        _copy(result, destination)
    return result if out is None else out


@dataclass(frozen=True)
class _Selection:
    view: Array
    form: Form
    arrays: list[Array]


def _select(name: str, data: Array, key: Any) -> _Selection:
    holder, rule = holder_of(data), Rule(name)
    parts = [_as_part(name, part, holder, data) for part in parts_of(key)]
    given = {
        Spec(tuple(x.shape), holder.dtype_name(x)): x for x in parts if isinstance(x, holder.type)
    }
    specs = iter(given)
    checked = tuple(next(specs) if isinstance(x, holder.type) else x for x in parts)
    window: list[slice] = []
    form: list[str | int] = []
    arrays: list[Array] = []
    for part, axis in place(rule, checked, data.ndim):
        if isinstance(part, slice):
            # PyTorch has no negative strides, so there the kernel does the reversing.
            taken = range(*part.indices(data.shape[axis]))
            flip = holder is not NUMPY and taken.step < 0
            taken = taken[::-1] if flip else taken
            step = taken.step if len(taken) > 1 else 1
            stop = taken[-1] + (1 if step > 0 else -1) if taken else 0
            window.append(slice(taken[0] if taken else 0, stop if stop >= 0 else None, step))
            form.append("reversed" if flip and len(taken) > 1 else "all")
        elif isinstance(part, int):
            check_integer(rule, part, axis, data.shape[axis])
            window.append(slice(part, part + 1 or None))
            form.append("0")
        elif isinstance(part, Spec):
            is_mask, covered = (
                part.dtype == "bool",
                tuple(data.shape[axis : axis + len(part.shape)]),
            )
            if is_mask and part.shape != covered:
                raise rule.error(
                    IndexError, f"a mask of shape {part.shape} covers axes of {covered}"
                )
            window += [slice(None)] * (len(part.shape) if is_mask else 1)
            form.append(len(part.shape) if is_mask else _ARRAY)
            arrays.append(_true_positions(given[part]) if is_mask else given[part])
        else:
            form.append("new" if part is None else "...")
    # The full slices that `place` put after `...` leave it standing for no axis.
    view = data[(*window, ...)]
    if len(arrays) > 1:
        shapes = [tuple(array.shape) for array in arrays]
        shape = rule.broadcast(shapes, f"the index arrays {shapes} do not broadcast")
        arrays = [holder.broadcast(array, shape) for array in arrays]
    return _Selection(view, tuple(form), arrays)


def _as_part(name: str, part: Any, holder: Holder, data: Array) -> Any:
    sequence = isinstance(part, list | tuple | range | np.ndarray | bool | np.bool_)
    return as_indices(name, part, holder, data) if sequence or is_tensor(part) else part


@cache
def _operation(name: str, form: Form) -> Operation:
    count = sum(part not in _FORMS for part in form)

    def rule(a: Any, *rest: Any) -> Plan:
        arrays, axis = iter(rest), 0
        key: list[Any] = []
        for part in form:
            if isinstance(part, int):
                key.append(Listed(next(arrays), tuple(a.shape[axis : axis + part])))
            else:
                key.append(next(arrays) if part == _ARRAY else _FORMS[part])
            axis += part if isinstance(part, int) else part not in ("new", "...")
        return rule_of(getattr(topi, name))(a, tuple(key), *rest[count:])

    operands = {"a": DATA} | {f"key_array_{number}": INDEX for number in range(count)}
    return Operation(name, operands | ({"values": VALUE} if name == "index_put" else {}), rule)


def _copy(source: Array, out: Array | None) -> Array:
    return run(_operation("index", ("...",)), (source,), (), out)


def _starts_rule(mask: Any) -> Plan:
    blocks = _masks.block_count(math.prod(mask.shape))
    return Computed((blocks + 1,), "int64", lambda: _masks.mask_starts(mask))


def _positions_rule(starts: Any, mask: Any, counter: Any) -> Plan:
    (total,) = counter.shape
    return Computed((total,), "int64", lambda: _masks.mask_positions(mask, starts, counter))


_STARTS = Operation("index", {"mask": DATA}, _starts_rule)
_POSITIONS = Operation("index", {"starts": DATA, "mask": INDEX, "counter": INDEX}, _positions_rule)


def _true_positions(mask: Array) -> Array:
    holder = holder_of(mask)
    starts = run(_STARTS, (mask,), ())
    counter = holder.broadcast(starts[-1:], (int(starts[-1]),))
    return run(_POSITIONS, (starts, mask, counter), ())
