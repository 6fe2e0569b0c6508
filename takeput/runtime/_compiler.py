"""The only link from the runtime to `takeput.compiler`, which depends on it."""

from types import ModuleType

from ._interrupts import import_uninterrupted
from ._keys import Key


def compiler_here() -> ModuleType:
    """Imports the compiler, and TVM with it, into this process."""
    return import_uninterrupted("takeput.compiler")


def compiled_elsewhere(key: Key) -> bytes | str | None:
    """Returns a shared library or LLVM IR from the compiler's process, or None if it gives none."""
    from ._compiler_process import process  # slow to import, and of no use with a warm cache

    return process.compile(key)
