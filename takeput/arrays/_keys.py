"""Splits an indexing key into a view and the arguments of a kernel.

Slices are applied as views, a kernel turns masks into lists of positions, and integers are
arguments of the indexing kernel. So one kernel serves every key of the same form.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from topi import spec
from topi.spec import Checks, Tensor, parts_of, place

from ._dispatch import run_unrecorded
from ._holders import NUMPY, Holder, torch_holder
from ._operands import as_indices
from ._pytorch import is_tensor

ALL, _REVERSED = slice(None), slice(None, None, -1)
_WORDS = {slice: "::", type(None): "None", type(...): "..."}
_NOT_ARRAYS = (float, complex, str, bytes, dict, set, np.floating)


class ParsedKey(NamedTuple):
    parts: tuple[Any, ...]  # the whole key, with arrays of the data's kind
    window: tuple[Any, ...] | None  # the key's slices, or None if none of them narrows an axis
    form: str  # the rest of the key as text for the kernel, such as "::,_"
    arguments: tuple[Any, ...]
    is_basic: bool  # whether NumPy's or PyTorch's own indexing gives a view

    @property
    def as_view(self) -> tuple[Any, ...]:
        """The basic key with a `...`, so that a single element gives a view and not a scalar."""
        return self.parts if ... in self.parts else (*self.parts, ...)


def split_unchecked(key: Any) -> tuple[str, Any, Any] | None:
    """Returns a key's form, slices and arguments unchecked, or None if it needs `parse`."""
    if type(key) is not tuple:
        return "_", None, (key,)
    form, arguments, has_slices = _form_of(tuple(map(type, key)))
    if not arguments:
        return None
    if len(arguments) == len(key):
        return form, None, key
    window = [*key]
    for k in arguments:
        window[k] = ALL
    return form, tuple(window) if has_slices else None, [key[k] for k in arguments]


@lru_cache(256)
def _form_of(classes: tuple[type, ...]) -> tuple[str, tuple[int, ...], bool]:
    words = [_WORDS.get(x, "_") for x in classes]
    has_array = any(x is not int and x not in _WORDS for x in classes)
    is_simple = has_array and not (slice in classes and type(None) in classes)
    arguments = tuple(k for k, word in enumerate(words) if word == "_" and is_simple)
    return ",".join(words), arguments, slice in classes


def parse(
    name: str, holder: Holder[Any], data: Any, key: Any, one_value: bool = False
) -> ParsedKey:
    parts: list[Any] = []
    window: list[Any] = []
    words: list[str] = []
    arguments: list[Any] = []
    masks, arrays, narrows, flips = [], 0, False, False
    for part in parts_of(key):
        if type(part) is slice:
            narrows = narrows or part != ALL
            flips = flips or (holder is not NUMPY and part.step is not None and part.step < 0)
            window.append(part)
        elif part is ...:
            window.append(...)
        elif part is not None:
            if type(part) is not int and not isinstance(part, holder.symbols):
                part = _as_part(name, part, holder, data)
            is_array = isinstance(part, holder.type)
            is_mask = is_array and part.itemsize == 1 and holder.dtype_name(part) == "bool"
            masks += [(len(words), len(arguments))] * is_mask
            arrays += is_array
            window += [ALL] * (part.ndim if is_mask else 1)
            arguments.append(part)
        words.append(_WORDS.get(type(part), "_"))
        parts.append(part)
    if flips:
        window = _flipped(name, holder, data, parts, words)
    if masks and not (one_value and arrays == 1):  # a write of one value can test the mask itself
        for word, argument in reversed(masks):
            words[word] = "[_]"
            arguments.insert(argument + 1, _true_positions(holder, arguments[argument]))
    if narrows and ... not in window:
        window.append(...)
    slices = tuple(window) if narrows else None
    return ParsedKey(tuple(parts), slices, ",".join(words), tuple(arguments), not (arrays or flips))


def _as_part(name: str, part: Any, holder: Holder[Any], data: Any) -> Any:
    if isinstance(part, np.integer):
        return int(part)
    is_array = isinstance(part, list | tuple | range | bool) or is_tensor(part)
    is_array = is_array or any(hasattr(part, x) for x in ("__array__", "__dlpack__"))
    if is_array and not isinstance(part, _NOT_ARRAYS):
        return as_indices(name, part, holder, data)
    return place(Checks(name), part, 1)[0][0]  # an integer of another class, or an error


def view_of(name: str, holder: Holder[Any], data: Any, key: ParsedKey, basic: Any) -> Any:
    if basic is None:
        return data
    try:
        return data[basic or ...]
    except (IndexError, TypeError, ValueError, OverflowError, RuntimeError):
        for part, axis in placed_parts(name, holder, data, key.parts):  # to raise our own error
            if isinstance(part, int):
                spec.check_integer(Checks(name), part, axis, data.shape[axis])
        raise


def placed_parts(name: str, holder: Holder[Any], data: Any, parts: Any) -> list[tuple[Any, int]]:
    described = (
        Tensor(tuple(x.shape), holder.dtype_name(x)) if isinstance(x, holder.type) else x
        for x in parts
    )
    return place(holder.checks(name), tuple(described), data.ndim)


def _flipped(name: str, holder: Holder[Any], data: Any, parts: Any, words: list[str]) -> list[Any]:
    """Returns forward slices for a key with negative steps, and marks those axes in `words`.

    PyTorch has no negative strides, so the kernel does the reversing.
    """
    window, placed = [ALL] * data.ndim, placed_parts(name, holder, data, parts)
    # `place` inserts full slices after `...`, and those have no entry in `words`.
    skipped = len(placed) - len(parts)
    gap = next(k for k, (part, _) in enumerate(placed) if part is ...)
    for k, (part, axis) in enumerate(placed):
        if not isinstance(part, slice):
            continue
        if part.step is None or part.step > 0:
            window[axis] = part
            continue
        words[k if k < gap else k - skipped] = "::-1"
        if part != _REVERSED:  # `::-1` needs no length, so a symbolic one stays symbolic
            taken = range(*part.indices(data.shape[axis]))[::-1]
            step = taken.step if len(taken) > 1 else 1
            window[axis] = slice(taken[0], taken[-1] + 1, step) if taken else slice(0)
    return window


def _true_positions(holder: Holder[Any], mask: Any) -> Any:
    is_traced = holder.is_traced((mask,))
    return torch_holder().traced_positions(mask) if is_traced else true_positions(mask)


def true_positions(mask: Any) -> Any:
    """The flat positions of a mask's true elements."""
    starts = run_unrecorded(spec.mask_starts, (mask,), ())
    return run_unrecorded(spec.mask_positions, (mask, starts, starts[-1].item()), ())
