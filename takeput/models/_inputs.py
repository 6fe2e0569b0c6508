"""Matches a call's arguments to a model's inputs, and checks their types and shapes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..arrays import Array, as_data, holder_of
from ._manifest import Manifest, TensorSpec


def matched(
    manifest: Manifest, arrays: Sequence[Any], named: Mapping[str, Any]
) -> dict[str, Array]:
    """Returns the given inputs by name, checked and in the model's order."""
    names = [spec.name for spec in manifest.inputs]
    specs = {spec.name: spec for spec in (*manifest.inputs, *manifest.optional_inputs)}
    expected = f"the model's inputs are {', '.join(names) or 'none'}"
    if len(arrays) > len(names):
        raise TypeError(f"{len(arrays)} inputs were given, but {expected}")
    given = dict(zip(names, arrays, strict=False))
    for name in named:
        if name in given or name not in specs:
            problem = "given twice" if name in given else "unknown"
            raise TypeError(f"input {name!r} is {problem}; {expected}")
    given |= named
    if missing := [name for name in names if name not in given]:
        raise TypeError(f"input {missing[0]!r} is missing; {expected}")
    lengths: dict[str, int] = {}
    return {name: _checked(x, given[name], lengths) for name, x in specs.items() if name in given}


def _checked(spec: TensorSpec, value: Any, lengths: dict[str, int]) -> Array:
    name, dtype, shape = spec
    array = as_data(f"input {name!r}", value)
    if (
        dtype
        and isinstance(value, list | int | float)
        and np.can_cast(array.dtype, dtype, "same_kind")
    ):
        array = np.array(value, dtype)
    if dtype and holder_of(array).dtype_name(array) != dtype:
        raise TypeError(f"input {name!r} has type {array.dtype}, but must be {dtype}")
    if shape is not None:
        pairs = zip(shape, array.shape, strict=False)
        wanted = [
            lengths.setdefault(x, n) if isinstance(x, str) else n if x is None else x
            for x, n in pairs
        ]
        if len(shape) != array.ndim or wanted != list(array.shape):
            shown = (
                f"{x}={lengths[x]}" if x in lengths else "any" if x is None else str(x)
                for x in shape
            )
            raise ValueError(
                f"input {name!r} has shape {tuple(array.shape)}, but must have ({', '.join(shown)})"
            )
    return array
