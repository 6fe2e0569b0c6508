"""From a call on arrays to a kernel launch.

All that depends only on shapes, strides and types is worked out once and kept, so a repeated call
costs a dictionary lookup.
"""

import math
import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import tvm

from topi._plan import Plan
from topi._rule import Spec

from ._holders import NUMPY, SIGNATURES, Array, Holder, holder_of
from ._indirect import move_words, through_copies
from ._kernels import Kind, Layout, Operation, kernel_for
from ._operands import POINTS, VALUE, as_data, as_indices, as_values, refuse_objects
from ._overlap import check_out, is_same_view, refuse_overlap

Launch = Callable[[Sequence[Array], Array | None], Array]

_INTEGERS = {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_MOVED_AS_THEY_ARE = _INTEGERS | {"float16", "float32", "float64"}
_ARITHMETIC = _MOVED_AS_THEY_ARE | {"bool", "bfloat16"}
_MAX_REMEMBERED = 4096  # about 4 MB; the kernels behind them are never dropped
_MAX_RANK = 32  # compilation slows with rank, and NumPy before 2.0 allowed no more
_MEMORY_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

_launches: dict[Hashable, Launch] = {}


def run(
    operation: Operation,
    operands: Sequence[Any],
    attributes: tuple[Any, ...],
    out: Any = None,
    deterministic: bool = False,
) -> Array:
    launch = None
    if out is None:
        try:
            sign = SIGNATURES[type(operands[0])]
            launch = _launches[(operation, attributes, deterministic, *map(sign, operands))]
        except (KeyError, TypeError, AttributeError, RuntimeError):
            pass  # a new call, or operands that are not yet plain arrays of one kind
    if launch is not None:
        return launch(operands, None)

    holder = holder_of(operands[0])
    arrays = as_arrays(operation, operands, holder)
    if holder.tracks_gradient(arrays, out):
        from ._autograd import run_tracked  # imports PyTorch

        return run_tracked(operation, arrays, attributes, out, deterministic)
    if out is None:
        return launch_for(operation, arrays, attributes, None, deterministic)(arrays, None)
    destination = as_out(operation.name, holder, out, arrays[0])
    launch = launch_for(operation, arrays, attributes, destination, deterministic)
    for position, label in enumerate(operation.operands):
        if position or not is_same_view(holder, destination, arrays[0]):
            refuse_overlap(operation.name, holder, destination, arrays[position], label)
    launch(arrays, destination)
    holder.mark_written(destination)
    return out


def as_arrays(operation: Operation, operands: Sequence[Any], holder: Holder) -> list[Array]:
    name, data = operation.name, as_data(operation.name, operands[0])
    parts = list(operation.operands.values())[1:]
    return [data] + [
        (as_values if part == VALUE else as_indices)(name, operand, holder, data)
        for part, operand in zip(parts, operands[1:], strict=True)
    ]


def as_out(name: str, holder: Holder, out: Any, data: Array) -> Array:
    if not isinstance(out, holder.type):
        raise TypeError(f"{name}: out must be a {holder.name}, not {type(out).__name__}")
    return as_data(name, out) if holder is NUMPY else as_indices(name, out, holder, data)


def plan_of(operation: Operation, operands: Sequence[Array], attributes: tuple[Any, ...]) -> Plan:
    holder = holder_of(operands[0])
    for operand in operands:
        refuse_objects(operation.name, operand)
        if operand.ndim > _MAX_RANK:
            raise ValueError(
                f"{operation.name}: rank {operand.ndim} is above the limit, {_MAX_RANK}"
            )
    specs = [Spec(tuple(operand.shape), holder.dtype_name(operand)) for operand in operands]
    return operation.rule(*specs, *attributes)


def launch_for(
    operation: Operation,
    operands: Sequence[Array],
    attributes: tuple[Any, ...],
    out: Array | None,
    deterministic: bool,
) -> Launch:
    holder = holder_of(operands[0])
    key = (operation, attributes, deterministic, *map(holder.signature, operands))
    if out is not None:
        key += (holder.signature(out), is_same_view(holder, out, operands[0]))
    try:
        launch = _launches.get(key)
    except TypeError:  # an unhashable attribute, which the rule will refuse by name
        launch = None
    if launch is None:
        launch = _prepare(operation, operands, attributes, out, deterministic)
        remember(_launches, key, launch)
    return launch


def remember(cache: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    if len(cache) >= _MAX_REMEMBERED:
        cache.clear()
    cache[key] = value


def _prepare(
    operation: Operation,
    operands: Sequence[Array],
    attributes: tuple[Any, ...],
    out: Array | None,
    deterministic: bool,
) -> Launch:
    name, data, holder = operation.name, operands[0], holder_of(operands[0])
    plan = plan_of(operation, operands, attributes)
    in_place = out is not None and plan.updates_data and is_same_view(holder, out, data)
    if out is not None:
        check_out(name, holder, out, plan.shape, data)
        if not in_place:
            refuse_overlap(name, holder, out, data, next(iter(operation.operands)))
    elif (size := math.prod(plan.shape) * data.itemsize) > _MEMORY_BYTES and holder.device(
        data
    ) == "cpu":
        raise MemoryError(f"{name}: a result of shape {plan.shape} needs {size:,} bytes")
    if not plan.only_moves and plan.dtype not in _ARITHMETIC:
        raise TypeError(f"{name}: type {plan.dtype} can be moved, but not computed with")
    allocate = holder.allocator(plan.shape, plan.dtype, data)

    def again(others: Sequence[Array], into: Array | None) -> Array:
        return run(operation, others, attributes, into, deterministic)

    plain = all(holder.is_plain(array) for array in (*operands, data if out is None else out))
    parts = list(operation.operands.values())
    if plan.only_moves and not (plain and plan.dtype in _MOVED_AS_THEY_ARE):
        return lambda arrays, into: move_words(again, parts, arrays, into, allocate, in_place)
    if not plain:
        return lambda arrays, into: through_copies(
            again, arrays, allocate() if into is None else into
        )

    layouts = tuple(layout_of(holder, x, part) for x, part in zip(operands, parts, strict=True))
    out_layout = None if out is None or in_place else layout_of(holder, out, VALUE)
    device = holder.device(data)
    kind = Kind(
        operation,
        attributes,
        layouts,
        out_layout,
        in_place,
        device,
        deterministic and device != "cpu",
    )
    arguments = [*operands, *([] if in_place else [allocate() if out is None else out])]
    return _launcher(
        kernel_for(kind), [_exporter(holder, x) for x in arguments], allocate, in_place
    )


def _launcher(
    kernel: Callable[..., Any],
    exporters: list[Callable[[Array], Any] | None],
    allocate: Callable[[], Array],
    in_place: bool,
) -> Launch:
    def exporting(*arrays: Array) -> None:
        kernel(*[export(x) if export else x for export, x in zip(exporters, arrays, strict=True)])

    call = exporting if any(exporters) else kernel
    if in_place:
        return lambda operands, out: call(*operands)
    return Direct(kernel, call, allocate)


@dataclass(frozen=True, slots=True)
class Direct:
    """A launch that is one kernel call."""

    kernel: Callable[..., Any]
    call: Callable[..., Any]  # the kernel, behind whatever its arguments need to reach it
    allocate: Callable[[], Array]

    def __call__(self, operands: Sequence[Array], out: Array | None) -> Array:
        if out is None:
            out = self.allocate()
        self.call(*operands, out)
        return out


def _exporter(holder: Holder, array: Array) -> Callable[[Array], Any] | None:
    if all(array.shape):
        return holder.exporter(array)
    # The strides of an empty array mean nothing, and TVM would still insist on its own.
    dtype = "uint16" if layout_of(holder, array, VALUE).as_bits else holder.dtype_name(array)
    kind, _, number = holder.device(array).partition(":")
    stand_in = tvm.runtime.empty(tuple(array.shape), dtype, tvm.device(kind, int(number or 0)))
    return lambda array: stand_in


def layout_of(holder: Holder, array: Array, part: str) -> Layout:
    dtype = holder.dtype_name(array)
    shape: list[int | None] = [None] * array.ndim
    if part == POINTS:
        shape[-1] = array.shape[-1]
    strides = None
    if all(array.shape) and not holder.is_contiguous(array):
        steps = [step // array.itemsize for step in holder.byte_strides(array)]
        # A broadcast axis and a dense last axis change the loops, so each has its own kernel.
        strides = tuple(
            step if length > 1 and (step == 0 or (step == 1 and axis == array.ndim - 1)) else None
            for axis, (length, step) in enumerate(zip(array.shape, steps, strict=True))
        )
    return Layout(dtype, tuple(shape), strides, holder is NUMPY and dtype == "bfloat16")
