"""Arithmetic on arrays that a kernel cannot read as numbers: byte-swapped, or packed in records."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from topi import spec
from topi.spec import Bags, Call, Selection, Tensor, Write

from ._holders import NUMPY, Holder

Run = Callable[..., Any]
_SORT_COST = 64  # sorting one position takes as long as copying this many elements


def on_plain_copies(
    run: Run, holder: Holder[Any], call: Call, out: Any, in_place: bool, deterministic: bool
) -> Any:
    """Runs a call on copies of the arrays that a kernel cannot read as numbers.

    If the call touches little of its data, only that part is copied.
    """
    plan, (data, *others) = call.plan, call.with_operands({})

    def plain(x: Any) -> Any:
        return holder.plain_copy(x) if isinstance(x, holder.type) and not holder.is_plain(x) else x

    others = list(map(plain, others))
    if holder is NUMPY and not holder.is_plain(data):
        if in_place and isinstance(plan, Write):
            if prod(plan.selection.shape) * _SORT_COST < data.size:
                return _write_touched(run, plan, data)
        elif isinstance(plan, Bags) and others[0].size * 2 < len(data):
            return _bags_of_touched(run, call, data, others, out)
    attributes = tuple(call.attributes.values())
    if out is not None and holder.is_plain(out):
        return run(call.operator, (plain(data), *others), attributes, out, deterministic)
    result = run(call.operator, (plain(data), *others), attributes, None, deterministic)
    if out is None:
        return _like_data(holder, call, result)
    out[...] = result
    return out


def _like_data(holder: Holder[Any], call: Call, result: Any) -> Any:
    """Returns `result` in the data's byte order, if it has the data's type."""
    data = call.operands[0]
    return holder.cast(result, data.value) if call.plan.results[0].dtype == data.dtype else result


def _write_touched(run: Run, plan: Write, data: np.ndarray) -> np.ndarray:
    touched, slots = _touched(run, data, plan.selection)
    part = NUMPY.plain_copy(run(spec.take, (data, touched, None), (None, "raise", 0)))
    values = _value_of(plan.values.operand)
    if np.ndim(values):
        if values.size != slots.size:  # broadcast, or longer than the indices
            values = values.reshape(values.shape[max(values.ndim - slots.ndim, 0) :])
            lengths = slots.shape[slots.ndim - values.ndim :]
            values = np.broadcast_to(values[tuple(map(slice, lengths))], slots.shape)
        values = values.reshape(-1)
    operands = part, slots.reshape(-1), values
    if plan.scale:
        part = run(spec.index_add, (*operands, _value_of(plan.scale.operand)), (0, "skip"))
    else:
        part = run(spec.scatter_elements, operands, (0, plan.reduction, "skip", plan.include_self))
    run(spec.put, (data, touched, part), (False, "raise"), data)
    return data


def _bags_of_touched(run: Run, call: Call, table: np.ndarray, others: list[Any], out: Any) -> Any:
    reduce, mode, padding, *options = call.attributes.values()
    indices, *rest = others
    rows = np.broadcast_to(np.int8(0), len(table))
    found = run(spec.positions, (rows, indices), ("flat", mode))
    touched, slots = _compact(found)
    part = NUMPY.plain_copy(run(spec.take, (table, touched, None), (0, "raise", 0)))
    if mode == "fill":  # "fill" counts skipped members, and would read -1 as the last row
        slots[slots < 0] = len(part)
    if padding is not None:
        padding = next(iter(np.flatnonzero(touched == padding % len(table)).tolist()), None)
    attributes = reduce, mode if mode == "fill" else "skip", padding, *options
    result = run(call.operator, (part, slots, *rest), attributes)
    if out is None:
        return _like_data(NUMPY, call, result)
    out[...] = result
    return out


def _touched(run: Run, data: np.ndarray, selection: Selection) -> tuple[np.ndarray, np.ndarray]:
    same_shape = np.broadcast_to(np.int8(0), data.shape)
    operands = same_shape, *map(_value_of, selection.indices)
    return _compact(run(spec.positions, operands, (str(selection.recipe), selection.mode)))


def _compact(positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distinct positions, and each position's index among them. -1 stays -1."""
    touched = np.unique(positions[positions >= 0])
    return touched, np.where(positions < 0, -1, np.searchsorted(touched, positions))


def _value_of(operand: Any) -> Any:
    return operand.value if isinstance(operand, Tensor) else operand
