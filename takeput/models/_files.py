"""Writes files atomically: a failure leaves an existing file intact, and no draft behind."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = ".takeput-"


@contextmanager
def draft_of(path: Path, suffix: str) -> Iterator[Path]:
    """Yields a temporary path, whose contents replace those of `path` if the block succeeds.

    A link is followed, a file keeps its mode, and a pipe or a device is written into.
    """
    if path.is_dir():
        raise IsADirectoryError(f"cannot write {path}: it is a folder")
    is_stream, target = path.exists() and not path.is_file(), Path(os.path.realpath(path))
    if not is_stream and not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {target.parent}")
    parent = Path(tempfile.gettempdir()) if is_stream else target.parent
    _remove_abandoned_drafts(parent)
    with (
        tempfile.TemporaryDirectory(None, _PREFIX, parent, ignore_cleanup_errors=True) as folder,
        Path(folder, "lock").open("wb") as lock,
    ):
        with suppress(OSError):  # where files cannot be locked, no draft is ever removed
            fcntl.flock(lock, fcntl.LOCK_EX)
        (draft := Path(folder, f"draft{suffix}")).touch()
        yield draft
        with draft.open("rb") as file:
            if is_stream:
                with path.open("wb") as stream:
                    shutil.copyfileobj(file, stream)
                return
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)


def _remove_abandoned_drafts(parent: Path) -> None:
    """Removes the drafts of saves that were killed.

    A save locks its folder before it makes a draft, so a draft with a free lock is abandoned.
    """
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):  # the lock is held, or the folder has just gone
            is_own = not folder.is_symlink() and folder.stat().st_uid == os.geteuid()
            if is_own and any(folder.glob("draft.*")):
                with (folder / "lock").open("ab") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
