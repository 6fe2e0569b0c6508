"""Compiled libraries on disk, shared by all of a user's processes.

An entry is a shared library followed by a checksum, and is only ever put in place by a rename. Its
name is a digest of everything that its code depends on, so no entry is ever out of date.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from hashlib import blake2b
from itertools import takewhile
from pathlib import Path

from schedules.machine import cpu_features

from .ffi import package_folder

__all__ = ["clear", "entries", "find", "folder", "limit", "name_for", "store"]

_DEFAULT_LIMIT = 256 << 20  # several thousand kernels
_CHECKSUM_BYTES = 16
_CPU_FIELDS = ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part", "Features")


def folder() -> Path:
    """Returns the cache's folder: a private subfolder, since its parent may be shared."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "takeput")
    return Path(os.environ.get("TAKEPUT_CACHE_DIR") or usual, f"kernels-{os.getuid()}").absolute()


def limit() -> int:
    text = os.environ.get("TAKEPUT_CACHE_BYTES") or str(_DEFAULT_LIMIT)
    if not text.isdigit():
        raise ValueError(f"TAKEPUT_CACHE_BYTES must be a number of bytes, not {text!r}")
    return int(text)


def name_for(label: str, key: object) -> str:
    """Returns an entry's file name. `key` must have the same `repr` in every process."""
    return f"{label}-{_checksum(_environment(), repr(key).encode()).hex()}.so"


def find(name: str) -> Path | None:
    """Returns the entry's path if it is intact and nobody else could have written it, or None."""
    path = folder() / name
    try:
        contents = path.read_bytes() if _is_private(path.parent) else b""
    except OSError:
        return None
    if contents[-_CHECKSUM_BYTES:] != _checksum(name.encode(), contents[:-_CHECKSUM_BYTES]):
        return None
    with suppress(OSError):  # a read-only cache still serves
        os.utime(path)
    return path


def store(name: str, write: Callable[[Path], object]) -> Path | None:
    """Stores the file that `write(path)` makes, and returns its path, or None if that fails."""
    path, room = folder() / name, limit()
    draft = path.with_name(f"draft-{os.urandom(8).hex()}.so")
    try:
        path.parent.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.parent.mkdir(0o700, exist_ok=True)
        if not _is_private(path.parent):
            return None
        try:
            draft.touch()
            write(draft)
            library = draft.read_bytes()
            draft.write_bytes(library + _checksum(name.encode(), library))
            draft.chmod(0o600)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        _evict(room)
    except OSError:
        return None
    return path if path.exists() else None


def entries() -> dict[Path, os.stat_result]:
    found = {}
    for path in folder().glob("*.so"):
        with suppress(FileNotFoundError):  # another process has just evicted it
            found[path] = path.stat()
    return found


def clear() -> None:
    _evict(-1)


def _evict(room: int) -> None:
    """Keep the most recently used entries that fit."""
    for path, status in sorted(entries().items(), key=lambda entry: -entry[1].st_mtime_ns):
        room -= status.st_size
        if room < 0:
            path.unlink(missing_ok=True)


def _is_private(path: Path) -> bool:
    status = path.stat()
    return status.st_uid == os.getuid() and not status.st_mode & 0o022


def _checksum(*parts: bytes) -> bytes:
    return blake2b(b"\0".join(parts), digest_size=_CHECKSUM_BYTES).digest()


@cache
def _environment() -> bytes:
    """A digest of our source, TVM's version and the CPU."""
    ours = package_folder("takeput")
    trees = (package_folder("topi"), package_folder("schedules"), ours / "compiler")
    files = [file for tree in trees for file in sorted(tree.rglob("*.py"))]
    files += [package_folder(name) / "_version.py" for name in ("tvm", "tvm_ffi")]
    with open("/proc/cpuinfo") as listing:
        model = [line for line in takewhile(str.strip, listing) if line.startswith(_CPU_FIELDS)]
    return _checksum(*map(Path.read_bytes, files), repr((model, sorted(cpu_features()))).encode())
