"""Tells a person at a terminal why a first call is slow."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_PATIENCE_SECONDS = 0.5


@contextmanager
def compiling(label: str) -> Iterator[None]:
    """Shows a line on stderr while a slow block runs, if stderr is a terminal."""
    line, shown = f"takeput: compiling a kernel for {label}...", threading.Event()

    def show() -> None:
        shown.set()
        _write(line)

    timer = threading.Timer(_PATIENCE_SECONDS, show)
    # Standard error may be missing or closed, and a process may be unable to start a thread.
    with suppress(AttributeError, ValueError, RuntimeError):
        if sys.stderr.isatty():
            timer.start()
    try:
        yield
    finally:
        timer.cancel()
        if timer.is_alive():
            timer.join()
        if shown.is_set():  # backspaces spare what the program has written on the same line
            _write("\b \b" * len(line))


def _write(text: str) -> None:
    with suppress(OSError, ValueError):
        print(text, end="", file=sys.stderr, flush=True)
