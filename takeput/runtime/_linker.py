"""Makes shared libraries with the C compiler."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

_ROOM_BYTES = 4 << 20  # many times a kernel's object file


def link(output: str | Path, inputs: Sequence[str | Path], options: Sequence[str] = ()) -> None:
    import subprocess  # slow to import, and of no use with a warm cache

    command = [*os.environ.get("CC", "cc").split(), "-shared", *options, "-o", output, *inputs]
    done = subprocess.run([*command, "-lm"], capture_output=True, text=True)
    if done.returncode:
        raise OSError(f"the C compiler could not link {output}: {done.stderr}")


@contextmanager
def temporary_folder() -> Iterator[Path | None]:
    """A folder that is removed afterwards, or None where none can be made."""
    import tempfile

    with ExitStack() as stack:
        folder = None
        with suppress(OSError):
            made = tempfile.TemporaryDirectory(prefix="takeput-", ignore_cleanup_errors=True)
            folder = Path(stack.enter_context(made)).absolute()
        yield folder


def require_room(folder: Path, data_bytes: int = 0) -> None:
    """Raises OSError unless an object file fits. LLVM would end the process when a write fails."""
    with (probe := folder / "room").open("wb") as file:
        probe.unlink()
        os.posix_fallocate(file.fileno(), 0, _ROOM_BYTES + data_bytes)


def linked(module: Any, folder: Path | None) -> bytes | None:
    """Returns a TVM module as a shared library's bytes, or None without a C compiler or room."""
    if folder is None:
        return None
    path = folder / "kernel.so"
    try:
        require_room(folder)
        module.export_library(str(path), fcompile=link, workspace_dir=str(folder))
        return path.read_bytes()
    except OSError:
        return None
