"""CUDA C, compiled for the host and launched on the executor."""

import ctypes
import itertools
import math
import re
from dataclasses import dataclass
from functools import cache

from . import builds
from .errors import Code, CudaError

_HEADING = re.compile(r"// stand-in (\w+) (\d+)")
_KERNEL = re.compile(
    r'extern "C" __global__ void (?:__launch_bounds__\((\d+)[^)]*\) )?(\w+)\(([^)]*)\) \{(.*?)^\}',
    re.S | re.M,
)
_SHARED = re.compile(r"__shared__ (?:alignas\(\d+\) |__align__\(\d+\) )?([\w ]+) (\w+)\[(.+?)\];")
_ROUNDED = re.compile(
    r'asm\("(add|mul|div)\.rn\.f32 .*"=f"\((\w+)\) : "f"\((\w+)\), "f"\((\w+)\)\)'
)
_SIGNS = {"add": "+", "mul": "*", "div": "/"}
_FLAGS = (
    *("-O0", "-fwrapv", "-ffp-contract=off", "-fno-exceptions", "-nostdlib"),
    *("-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0"),
)
_MAX_GRID, _MAX_BLOCK, _MAX_THREADS = (2**31 - 1, 65535, 65535), (1024, 1024, 64), 1024

_Index = ctypes.c_uint * 3


class _Launch(ctypes.Structure):  # as in executor.cc
    _fields_ = (
        ("kernel", ctypes.c_void_p),
        ("arguments", ctypes.c_void_p),
        ("grid", _Index),
        ("block", _Index),
        ("allocations", ctypes.c_void_p),
        ("allocation_count", ctypes.c_long),
        ("counts_sectors", ctypes.c_long),
        ("next_block", ctypes.c_long),
        ("longest_thread", ctypes.c_long),
        ("sectors", ctypes.c_long),
        ("fewest_sectors", ctypes.c_long),
        ("error", ctypes.c_int),
    )


def image(source, target_format, architecture):
    """What stands for the compiler's output. g++ runs only if a GPU loads it."""
    return f"// stand-in {target_format} {architecture}\n{source}\0".encode()


def load_module(image, gpu):
    """The kernels of an image, by name. PTX runs on any later GPU, a cubin only in its family."""
    heading, _, source = image.decode(errors="replace").partition("\n")
    if not (match := _HEADING.fullmatch(heading)):
        raise CudaError(Code.InvalidKernelImage)
    architecture = int(match[2])
    is_other_family = match[1] != "ptx" and architecture // 10 != gpu.architecture // 10
    if is_other_family or architecture > gpu.architecture:
        raise CudaError(Code.NoKernelImageForDevice)
    _executor()
    library = builds.load(_for_host(source), f"-DSTANDIN_ARCH={architecture}", *_FLAGS)
    return {
        name: Kernel(name, library, gpu, int(bound or _MAX_THREADS))
        for bound, name, _, _ in _KERNEL.findall(source)
    }


@dataclass(frozen=True)
class Kernel:
    name: str
    library: ctypes.CDLL
    gpu: object
    max_threads: int

    def bind(self, grid, block, arguments, counts_sectors=False):
        """The work of one launch, which returns what the executor has counted.

        The arguments are copied now, as CUDA does.
        """
        fits = all(
            0 < n <= most for n, most in zip(grid + block, _MAX_GRID + _MAX_BLOCK, strict=True)
        )
        if not fits or math.prod(block) > self.max_threads:
            raise CudaError(Code.InvalidValue)
        sizes = ctypes.string_at(self.library[f"{self.name}_sizes"])
        values = (ctypes.c_long * len(sizes))()
        places = [ctypes.addressof(values) + 8 * number for number in range(len(sizes))]
        for number, size in enumerate(sizes):
            ctypes.memmove(places[number], arguments[number], size)
        return lambda: self._run(grid, block, values, counts_sectors)

    def _run(self, grid, block, values, counts_sectors):
        ends = [end for span in self.gpu.memory.spans() for end in span]
        spans = (ctypes.c_long * len(ends))(*ends)
        entry = ctypes.cast(self.library[f"{self.name}_entry"], ctypes.c_void_p)
        launch = _Launch(
            entry, ctypes.addressof(values), grid, block, ctypes.addressof(spans), len(ends) // 2
        )
        launch.counts_sectors = counts_sectors
        if error := _executor().standin_run(ctypes.byref(launch)):
            raise CudaError(error)
        return launch


@cache
def _executor():
    source = (builds.HERE / "executor.cc").read_text()
    return builds.load(source, "-O1", "-pthread", mode=ctypes.RTLD_GLOBAL)


def _for_host(source):
    source = re.sub(r"#include <.*", "", source)
    source = _ROUNDED.sub(lambda x: f"{x[2]} = {x[3]} {_SIGNS[x[1]]} {x[4]}", source)
    numbers = itertools.count()
    source = _SHARED.sub(
        lambda x: (
            f"auto {x[2]} = ({x[1]}*)standin_shared({next(numbers)}, sizeof({x[1]}[{x[3]}]));"
        ),
        source,
    )
    return '#include "device.h"\n' + _KERNEL.sub(_kernel_for_host, source)


def _kernel_for_host(match):
    _, name, parameters, body = match.groups()
    types = [x.rpartition(" ")[0].replace("__restrict__", "") for x in parameters.split(",") if x]
    arguments = ", ".join(f"*({kind}*)(values + {number})" for number, kind in enumerate(types))
    return f"""
extern "C" void {name}({parameters}) {{
  {body}
}}
extern "C" __attribute__((no_sanitize_thread)) void {name}_entry(long* values) {{
  {name}({arguments});
}}
extern "C" const char {name}_sizes[] = {{{"".join(f"sizeof({kind}), " for kind in types)}0}};
"""
