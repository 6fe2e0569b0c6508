"""Finds the kernel for a key: in memory, on disk, or else by compiling it."""

import os
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from schedules.thresholds import Thresholds

from . import cache, gpu
from ._compiler import compiled_elsewhere, compiler_here
from ._keys import Key
from ._libraries import load_from_memory, load_library, with_our_threads
from ._linker import linked, temporary_folder
from ._notice import compiling
from .ffi import Object

_compiling = threading.RLock()
# A child forked in the middle of a compilation would inherit a lock that nobody releases.
os.register_at_fork(
    before=_compiling.acquire,
    after_in_parent=_compiling.release,
    after_in_child=_compiling._at_fork_reinit,  # type: ignore[attr-defined]
)


class Kernel(NamedTuple):
    run: Object  # takes the operands, then the results
    shapes: Object  # from the operands' lengths and integers to the results' lengths


class Kernels:
    """The kernels of this process. Tests put subclasses in its place, to run other schedules."""

    # Part of the cache key, for a subclass that compiles differently. Its kernels are compiled in
    # this process, since the compiler's process lacks the subclass's changes.
    variant = ""

    def __init__(self) -> None:
        self.loaded: dict[Key, Kernel] = {}
        self.recipes: dict[Hashable, Any] = {}  # the short path's, by the signature of a call

    @cached_property
    def thresholds(self) -> Thresholds:
        return Thresholds.for_this_machine()

    def target(self, device: str) -> str:
        return "cpu" if device == "cpu" else gpu.architecture(device)

    def compile(self, key: Key) -> Any:
        """Compiles a kernel, and returns a shared library's bytes, LLVM IR or a TVM module."""
        return (None if self.variant else compiled_elsewhere(key)) or compiler_here().build(key)

    def get(self, key: Key) -> Kernel:
        if key not in self.loaded:
            with _compiling:
                if key not in self.loaded:
                    module = self._load(key.operator, key, self.compile)
                    self.loaded[key] = Kernel(*_functions(module, "main", "shapes"))
        return self.loaded[key]

    def rules(self, key: Key) -> list[str]:
        """The names of the rules that schedule a kernel. This imports the compiler."""
        with _compiling:
            return list(compiler_here().rules(key))

    def _load(self, label: str, key: Any, compile: Callable[[Any], Any]) -> Object:
        name = cache.name_for(label, (key, self.variant))
        if path := cache.find(name):
            with suppress(RuntimeError):  # just evicted, or on a noexec file system
                return load_library(path)
        if os.environ.get("TAKEPUT_FORBID_COMPILE"):
            raise RuntimeError(f"TAKEPUT_FORBID_COMPILE is set, and the cache has no {key}")
        with compiling(label):
            code = compile(key)
        if not isinstance(code, bytes | str):
            with temporary_folder() as folder:
                code = linked(code, folder) or code
        if isinstance(code, bytes) and (path := cache.store(name, lambda x: x.write_bytes(code))):
            with suppress(RuntimeError):
                return load_library(path)
        return load_from_memory(code)


def _functions(module: Object, *names: str) -> list[Object]:
    with with_our_threads():  # a module in memory is linked when its first function is asked for
        return [module.function(name) for name in names]
