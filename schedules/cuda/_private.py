"""Sums into a small destination, such as a histogram. Each block adds up a private copy first."""

from typing import cast

from tvm import tirx
from tvm.backend.cuda.op import cuda_func_call

from topi.tir import FALSE, Expr, Load, constant, dtype_of, i64, substitute

from ..analysis import Scatter, count, item_bytes, offset_of, size
from . import _atomics
from ._device import RESIDENT_THREADS, Device, Variant, ceiling, launch

_SHARED_BYTES = 32 << 10
_THREADS = 512  # four blocks and their copies fill a multiprocessor
_MIN_UPDATES_PER_COPIED_ELEMENT = 8  # with fewer, merging the copies costs what they save
_TYPES = ("float32", "float64", "int32", "uint32", "int64", "uint64")
_CLEAR, _ADD, _READ, _BARRIER = range(4)
# This is CUDA C, since TVM would add barriers of its own around shared memory.
_COPY = f"""
template <typename T>
__device__ __forceinline__ T takeput_private(T* like, int action, int place, decltype(T()) value) {{
  __shared__ int64_t memory[{_SHARED_BYTES // 8}];
  T* own = (T*)memory + place;
  if (action == {_CLEAR}) *own = value;
  if (action == {_BARRIER}) __syncthreads();
  if (action != {_ADD}) return action == {_READ} ? *own : value;
  if constexpr (sizeof(T) < 8 || T(0.5) > T(0)) return atomicAdd(own, value);
  else return atomicAdd((unsigned long long*)own, (unsigned long long)value);
}}
"""


def pay(device: Device, stage: Scatter) -> Expr:
    target = stage.target
    is_sum = stage.combiner == "add" and dtype_of(target) in _TYPES
    if not is_sum or not device.memory.is_compact(target.source):
        return FALSE
    is_small = count(target.source) * item_bytes(target) <= _SHARED_BYTES
    return tirx.all(is_small, _blocks(stage) > 1)


def add(device: Device, stage: Scatter) -> None:
    code, destination, points = device.code, stage.target.source, Variant(stage.axes)
    dtype, ahead = dtype_of(destination), device.thresholds.gpu_loads_in_flight
    nothing = constant(-0.0, dtype)  # adding -0.0 changes no float

    def private(action: int, place: Expr, value: Expr = nothing) -> Expr:
        arguments = tirx.address_of(destination[0]), action, place, value
        return cuda_func_call("takeput_private", *arguments, source_code=_COPY, return_type=dtype)

    def do(action: int, place: Expr, value: Expr = nothing) -> None:
        code.cell("unused", private(action, place, value))

    total, blocks = code.let("total", points.total), code.let("blocks", _blocks(stage))
    with launch(code, blocks, _THREADS) as (block, thread):
        own_places = ceiling(count(destination) - thread, _THREADS)
        with code.loop("turn", own_places) as turn:
            do(_CLEAR, turn * _THREADS + thread)
        do(_BARRIER, i64(0))
        start, step = code.let("start", block * _THREADS + thread), blocks * _THREADS
        turns = ceiling(total - start, step * ahead)
        with code.when(device.proceed), code.loop("turn", turns) as turn:
            items = [code.let("item", start + (turn * ahead + k) * step) for k in range(ahead)]
            updates = []
            for item in items:
                at = points.values_at(code, code.let("item", tirx.min(item, total - 1)))
                parts = [stage.target, stage.value, stage.guard]
                target, value, guard = substitute(device.bind(parts, at), at)
                is_due = code.let("is_due", tirx.all(item < total, guard))
                held = code.cell("value", tirx.if_then_else(is_due, value, nothing))
                updates.append((is_due, offset_of(cast(Load, target)), held[0]))
            for is_due, place, value in updates:
                with code.when(is_due):
                    do(_ADD, place, value)
        do(_BARRIER, i64(0))
        with code.when(device.proceed), code.loop("turn", own_places) as turn:
            place = code.let("place", turn * _THREADS + thread)
            found = code.cell("found", private(_READ, place))
            _atomics.apply(code, "add", destination[place], found[0])


def _blocks(stage: Scatter) -> Expr:
    copied = tirx.max(count(stage.target.source), _THREADS) * _MIN_UPDATES_PER_COPIED_ELEMENT
    return tirx.min(tirx.truncdiv(size(stage.axes), copied), RESIDENT_THREADS // _THREADS)
