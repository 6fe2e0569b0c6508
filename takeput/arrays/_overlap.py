"""The checks on `out`."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from ._holders import Array, Holder

_EXACT_TEST_WORK = 100_000  # past this NumPy gives up, and the arrays count as overlapping


def check_out(
    name: str, holder: Holder[Any], out: Array, shape: Sequence[object], dtype: str
) -> None:
    if tuple(out.shape) != tuple(shape):
        raise ValueError(f"{name}: out has shape {tuple(out.shape)}, but must have {tuple(shape)}")
    if holder.dtype_name(out) != dtype:
        raise TypeError(f"{name}: out has type {holder.dtype_name(out)}, but must be {dtype}")
    if not holder.is_writable(out):
        raise ValueError(f"{name}: the destination is read-only")
    reach = out.itemsize
    for step, length in sorted(zip(map(abs, holder.byte_strides(out)), out.shape, strict=True)):
        if length > 1 and step < reach and all(out.shape):
            layout = f"shape {tuple(out.shape)}, strides {holder.byte_strides(out)}"
            raise ValueError(f"{name}: out overlaps itself ({layout})")
        reach += step * (length - 1)


def is_same_view(holder: Holder[Any], first: Array, second: Array) -> bool:
    return first is second or (
        first.shape == second.shape
        and first.dtype == second.dtype
        and holder.byte_strides(first) == holder.byte_strides(second)
        and holder.address(first) == holder.address(second)
    )


def refuse_overlap(name: str, holder: Holder[Any], out: Array, operand: Array, label: str) -> None:
    first, second = _footprint(holder, out), _footprint(holder, operand)
    try:
        shared = np.shares_memory(first, second, _EXACT_TEST_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        shared = True
    if shared:
        shapes = f"shapes {tuple(out.shape)} and {tuple(operand.shape)}"
        raise ValueError(f"{name}: out overlaps {label} in memory ({shapes})")


def _footprint(holder: Holder[Any], array: Array) -> np.ndarray:
    """Returns a NumPy array over the same addresses. They may be a GPU's, so never read it."""
    if isinstance(array, np.ndarray):
        return array
    if not all(array.shape):
        return np.empty(0)
    interface = {
        "version": 3,
        "data": (holder.address(array), True),
        "shape": tuple(array.shape),
        "strides": holder.byte_strides(array),
        "typestr": f"|V{array.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
