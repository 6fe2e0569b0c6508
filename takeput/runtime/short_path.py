"""The Python side of `native/short_path.c`, which repeats a call at any lengths."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from ctypes import c_void_p, py_object
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from topi.spec import OPERATORS, Role

from . import ffi
from ._kernels import Kernel
from ._libraries import native, prepare_for_misses
from ._results import RECYCLED_BYTES

__all__ = [
    "Recipe",
    "accept_series",
    "accept_tensors",
    "numbers",
    "remember",
    "remember_autograd",
    "run",
]

_MAX_OPERANDS, _MAX_RESULTS = 24, 4
_MAX_RECIPES = 4096  # then all recipes are dropped, but their kernels stay loaded


class Recipe(NamedTuple):
    numbers: bytes
    new_small: object  # a NumPy type, or a function of the lengths that gives a tensor
    new_large: Callable[[Sequence[int]], object]
    pack: Callable[[float], bytes] | None  # a number as the kernel's 64 bits
    warn: Callable[[], None] | None
    on_gpu: Callable[[], ExitStack] | None  # enters the GPU; closed after the launch
    kernel: Kernel
    # Called with the operands and the result when an operand needs a gradient, to record the call.
    # For an in-place call it gets no result, and makes the write itself.
    autograd: Callable[[Any, Any], Any] | None = None


class _Python(ctypes.Structure):
    _objects_held = """ndarray tensor parameter is_eager is_recording requires_grad is_neg is_conj
    to_dlpack mark_written on_error takes_points wants_determinism int64 float64 series values"""
    _fields_ = (
        *((name, py_object) for name in _objects_held.split()),
        ("numpy_functions", c_void_p),
        ("torch_exchange", c_void_p),
        ("recycled_bytes", ctypes.c_int64),
    )


def numbers(
    kernel: Kernel,
    result_itemsize: int,
    result_type: str,
    ranks: Sequence[int],
    in_place: bool,
    in_fortran_order: bool,
    words: int,
    types: Sequence[int],
    has_words: Sequence[bool],
) -> bytes:
    """Packs the `Numbers` struct of `short_path.c`. It is empty if the call does not fit."""
    ranks = () if in_place else ranks  # nothing is allocated
    if len(ranks) > _MAX_RESULTS or len(types) > _MAX_OPERANDS:
        return b""

    def padded(values: Sequence[int], length: int) -> list[int]:
        return [*values, *[0] * (length - len(values))]

    fields = (
        *(kernel.run.handle, kernel.shapes.handle),
        *(len(ranks), result_itemsize, ffi.data_type(result_type), *padded(ranks, _MAX_RESULTS)),
        *(in_place, in_fortran_order, words),
        *(*padded(types, _MAX_OPERANDS), *padded(has_words, _MAX_OPERANDS)),
    )
    return struct.pack(f"{len(fields)}q", *fields)


def remember(recipes: dict[Any, Recipe], recipe: Recipe, *call: object) -> None:
    """Stores `recipe` under the signature of `call`, which is `run`'s arguments but the last."""
    if recipe.numbers and (key := _signature(*call)) is not None:
        if len(recipes) >= _MAX_RECIPES:
            recipes.clear()
        recipes[key] = recipe


def remember_autograd(
    recipes: dict[Any, Recipe], autograd: Callable[[Any, Any], Any], *call: object
) -> None:
    if recipe := recipes.get(key := _signature(*call)):
        recipes[key] = recipe._replace(autograd=autograd)


def accept_tensors(
    torch: ModuleType, is_eager: Callable[[], bool], mark_written: Callable[[Any], None]
) -> None:
    """Enables the short path for tensors. `is_eager()` is false if PyTorch must see each call."""
    tensor = torch.Tensor
    _python.is_eager, _python.is_recording = is_eager, torch.is_grad_enabled
    _python.requires_grad = "requires_grad"
    _python.is_neg, _python.is_conj = tensor.is_neg, tensor.is_conj
    _python.wants_determinism = torch.are_deterministic_algorithms_enabled
    _python.to_dlpack = torch.utils.dlpack.to_dlpack
    _python.mark_written = mark_written
    if exchange := getattr(tensor, "__dlpack_c_exchange_api__", None):  # since PyTorch 2.10
        _python.torch_exchange = ffi.capsule_pointer(exchange, b"dlpack_exchange_api")
    _python.parameter, _python.tensor = torch.nn.Parameter, tensor


def accept_series(series: type) -> None:
    """Lets the short path take a pandas Series as the NumPy array that it holds."""
    # Each public accessor of that array takes longer than a whole small call.
    _python.values, _python.series = "_values", series


def _on_error() -> None:
    """Raises a kernel's error. Shape and type errors are left to Python, which names operands."""
    if not isinstance(error := ffi.pending_error(), ValueError | TypeError):
        raise error


def _decline(*call: object) -> Any:
    return None


_python, run, _signature = _Python(), _decline, _decline
prepare_for_misses()
if _library := native():
    _library.takeput_python.restype, _library.takeput_function.restype = c_void_p, py_object
    _python = _Python.from_address(_library.takeput_python())
    _python.ndarray, _python.on_error = np.ndarray, _on_error
    _python.int64, _python.float64 = np.dtype(np.int64), np.dtype(np.float64)
    _python.recycled_bytes = RECYCLED_BYTES
    _python.takes_points = {x: True for x in OPERATORS.values() if Role.POINTS in x.roles.values()}
    _python.numpy_functions = ffi.capsule_pointer(np._core._multiarray_umath._ARRAY_API, None)  # type: ignore[attr-defined]
    run, _signature = _library.takeput_function(0), _library.takeput_function(1)
