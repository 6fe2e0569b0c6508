"""What the command writes to standard error while it works."""

import io
import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from typing import TextIO

_PATIENCE = 10.0  # from then on, steps are logged even if stderr is not a terminal


@contextmanager
def reporting(verbose: bool) -> Iterator[None]:
    """Logs each step to stderr, and silences other libraries' output unless `verbose`.

    Without a terminal or `verbose`, only the steps after `_PATIENCE` are logged.
    """
    log = logging.getLogger("takeput.compile")
    with ExitStack() as stack:
        stream = sys.stderr if verbose else stack.enter_context(_libraries_silenced())
        steps = logging.StreamHandler(stream)
        steps.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
        first = time.time() + (0 if verbose or stream.isatty() else _PATIENCE)
        steps.addFilter(lambda record: record.created >= first)
        stack.callback(log.setLevel, log.level)
        stack.callback(log.removeHandler, steps)
        log.setLevel(logging.INFO)
        log.addHandler(steps)
        yield


@contextmanager
def _libraries_silenced() -> Iterator[TextIO]:
    """Silences stderr, and yields a stream to the real one.

    TVM logs from C++, so file descriptor 2 is redirected too.
    """
    with open(os.dup(2), "w") as real, open(os.devnull, "w") as null:
        heard = real if sys.stderr is sys.__stderr__ else sys.stderr
        os.dup2(null.fileno(), 2)
        try:
            with redirect_stderr(io.StringIO()):
                yield heard
        finally:
            os.dup2(real.fileno(), 2)
