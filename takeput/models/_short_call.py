"""The Python side of `runtime/native/model_call.c`, which repeats a model's call on a CPU."""

import ctypes
import struct
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..runtime import ffi, native
from ._manifest import Manifest

ShortCall = Callable[[tuple[Any, ...]], Any]  # returns None if Python must make the call
_CONTAINERS = (
    "ArraySize",
    "ArrayGetItem",
    "ListSize",
    "ListGetItem",
    "ListSetItem",
    "ListEraseRange",
)
_TYPES = {np.dtype(code).name for code in "?bhiqBHIQefd"}
_ANY_LENGTH, _FIRST_NAME = -1, -2


def short_call(
    manifest: Manifest, main: Any, defaults: Sequence[ffi.Object], journal: ffi.Object | None
) -> ShortCall | None:
    """Returns a function that calls the model from C.

    Returns None without a C compiler, or if a type is unsupported or a rank is unknown.
    """
    specs = (*manifest.inputs, *manifest.outputs)
    if not (library := native()):
        return None
    if not all(x.dtype in _TYPES and x.shape is not None for x in specs):
        return None
    names: dict[str, int] = {}

    def number(length: int | str | None) -> int:
        if isinstance(length, str):
            return names.setdefault(length, _FIRST_NAME - len(names))
        return _ANY_LENGTH if length is None else length

    shapes = [(ffi.data_type(x.dtype), x.shape or ()) for x in manifest.inputs]
    inputs = [y for dtype, shape in shapes for y in (dtype, len(shape), *map(number, shape))]
    fields = (
        ffi.capsule_pointer(np._core._multiarray_umath._ARRAY_API, None),  # type: ignore[attr-defined]
        *(main.handle, journal.handle if journal else 0),
        *(ffi.global_function(f"ffi.{name}").handle for name in _CONTAINERS),
        *(len(manifest.inputs), len(names), len(defaults), len(manifest.outputs)),
        *(*(x.handle for x in defaults), *manifest.fresh_outputs, *inputs),
    )
    types = (tuple(np.dtype(x.dtype) for x in xs) for xs in (manifest.inputs, manifest.outputs))
    numbers, kept_alive = struct.pack(f"{len(fields)}q", *fields), (main, defaults, journal)
    library.takeput_model_call.restype = ctypes.py_object
    plan = numbers, *types, np.ndarray, _as_tensor, _raise, kept_alive
    return partial(library.takeput_model_call(), plan)


def _as_tensor(array: np.ndarray) -> Any:
    return sys.modules["torch"].from_numpy(array)


def _raise() -> None:
    raise ffi.pending_error()
