"""Relax's virtual machine, without the `tvm` package."""

import sys
from contextlib import nullcontext
from importlib import import_module

from ..runtime import device_ids, ffi, with_our_threads
from . import _gpu

# TVM's pooled allocator keeps a buffer of each exact size for the life of the process, so varying
# lengths would pile them up.
_NAIVE_ALLOCATOR = 1


def start(module: ffi.Object, device: str) -> ffi.Object:
    """Returns a new virtual machine, whose functions are those of the graph."""
    ffi.tvm_library("runtime_extra")  # format 1 models call its sort functions
    host = *device_ids("cpu"), _NAIVE_ALLOCATOR
    devices = host if device == "cpu" else (*device_ids(device), _NAIVE_ALLOCATOR, *host)
    with with_our_threads(), nullcontext() if device == "cpu" else _gpu.starting():
        machine: ffi.Object = module.function("vm_load_executable")()
        try:
            machine.function("vm_initialization")(*devices)
        except RuntimeError:
            if "tvm.relax" in sys.modules:
                raise
            import_module("tvm.relax")  # Relax implements a few of its operators in Python
            return start(module, device)
    return machine
