"""Builds a TVM module from a kernel's key."""

from contextlib import AbstractContextManager
from typing import Any

import tvm
from tvm import tirx

import schedules
from schedules.kernels import PIPELINE, RULES, Options, compiling_for, schedule_module

from ..runtime import Key
from ._functions import define_functions

_CPU = {"kind": "llvm", "opt-level": 2}  # runs as fast as level 3, and compiles sooner


def build(key: Key) -> Any:
    """A module with the functions of a `Kernel`."""
    with compiling_for(target := target_of(key)):
        return tirx.build(scheduled(key), target, PIPELINE)


def compiling_for_gpu(architecture: str) -> AbstractContextManager[None]:
    return compiling_for(schedules.resolve_target({"kind": "cuda", "arch": architecture}))


def scheduled(key: Key) -> tvm.IRModule:
    main, shapes = define_functions(key)
    options = Options(
        deterministic=key.deterministic,
        keep_output=key.in_place or key.out is not None,
        thresholds=key.thresholds,
    )
    module = schedule_module(main, target_of(key), options)
    module["shapes"] = shapes
    return module


def rules(key: Key) -> list[str]:
    return list(map(str, scheduled(key)["main"].attrs.get(RULES, ())))


def target_of(key: Key) -> tvm.target.Target:
    if key.target == "cpu":
        return schedules.resolve_target(_CPU)
    return schedules.resolve_target({"kind": "cuda", "arch": key.target})
