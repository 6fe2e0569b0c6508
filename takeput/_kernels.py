"""Compiles a kernel for each kind of call, once. Lengths and strides are its arguments."""

import os
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import te, tirx

import schedules
from schedules._memory import redeclare, with_params
from schedules._pipeline import PIPELINE
from schedules._program import in_place
from schedules._targets import architecture_of
from topi._expr import i64, variable
from topi._plan import Plan


@dataclass(frozen=True, eq=False)
class Operation:
    """An operator on arrays: `rule(*operands, *attributes)` gives its plan."""

    name: str
    operands: dict[str, str]  # name -> the part that it plays
    rule: Callable[..., Plan]


@dataclass(frozen=True)
class Layout:
    """What a kernel knows of an array. None stands for any length or any stride."""

    dtype: str
    shape: tuple[int | None, ...]
    strides: tuple[int | None, ...] | None  # in elements; None where the array is contiguous
    as_bits: bool = False  # bfloat16 that arrives as uint16


@dataclass(frozen=True)
class Kind:
    operation: Operation
    attributes: tuple[Hashable, ...]
    operands: tuple[Layout, ...]
    out: Layout | None  # None for a new array
    in_place: bool
    device: str
    deterministic: bool


_kernels: dict[Kind, Callable[..., Any]] = {}
_compiling = threading.Lock()
# A child forked in the middle of a compilation would inherit a lock that nobody releases.
os.register_at_fork(
    before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
)


def kernel_for(kind: Kind) -> Callable[..., Any]:
    if kind not in _kernels:
        with _compiling:
            if kind not in _kernels:
                _kernels[kind] = build(kind, _target_for(kind.device))["main"]
    return _kernels[kind]


def compiled_kinds() -> list[Kind]:
    return list(_kernels)


def build(kind: Kind, target: Any) -> Any:
    target = schedules.resolve_target(target)
    return tirx.build(scheduled(kind, target), target, PIPELINE)


def scheduled(kind: Kind, target: Any) -> tvm.IRModule:
    keep_output = kind.in_place or kind.out is not None
    module = schedules.apply(
        _define(kind), target, deterministic=kind.deterministic, keep_output=keep_output
    )
    func = module["main"]
    layouts = (*kind.operands, kind.out or kind.operands[0])
    bits = {
        param: redeclare(param, dtype="uint16")
        for param, layout in zip(func.params, layouts, strict=False)
        if layout.as_bits and param.ty.dtype == "bfloat16"
    }
    return tvm.IRModule.from_expr(with_params(func, bits)) if bits else module


def _define(kind: Kind) -> tirx.PrimFunc:
    tensors = [
        te.placeholder(
            [_known_or(dim, f"{name}_length") for dim in layout.shape], layout.dtype, name
        )
        for name, layout in zip(kind.operation.operands, kind.operands, strict=True)
    ]
    result = kind.operation.rule(*tensors, *kind.attributes).tensor()
    func = te.create_prim_func([*tensors, result], "int64")
    if kind.in_place:
        func = in_place(func, func.params[0])
    strided = {
        param: redeclare(param, [_known_or(step, "stride") for step in layout.strides])
        for param, layout in zip(func.params, (*kind.operands, kind.out), strict=False)
        if layout is not None and layout.strides is not None
    }
    return with_params(func, strided)


def _known_or(number: int | None, name: str) -> Any:
    return variable(name) if number is None else i64(number)


def _target_for(device: str) -> Any:
    if device == "cpu":
        return {"kind": "llvm", "opt-level": 2}  # as fast as level 3 here, and ready sooner
    kind, _, number = device.partition(":")
    if kind != "cuda":
        raise ValueError(f"takeput runs on cpu and cuda, not on {device}")
    gpu = tvm.cuda(int(number))
    if not gpu.exist:
        raise RuntimeError(f"TVM finds no GPU at {device}")
    return {"kind": "cuda", "arch": architecture_of(gpu)}
