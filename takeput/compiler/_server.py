"""The compiler's own process. `takeput.runtime` starts it, with a socket for its standard input."""

import os
import pickle
import select
import socket
import threading
import traceback
from pathlib import Path

from ..runtime import Key, cache, linked
from ._build import build

_IDLE_SECONDS = 60  # then it gives its memory back; starting again takes about one
# TVM's own classes of error could not be unpickled without importing it.
_ERRORS = MemoryError, OSError, ImportError, NotImplementedError, TypeError, ValueError


def serve() -> None:
    """Answer each request with code, or with an error's class, message and traceback."""
    caller = socket.socket(fileno=0)
    threading.Thread(target=_end_with, args=(caller,), daemon=True).start()
    requests = caller.makefile("rb")
    caller.sendall(pickle.dumps(cache.name_for("compiler", None)))
    while select.select([caller], [], [], _IDLE_SECONDS)[0]:
        key, folder, environment = pickle.load(requests)
        os.environ.clear()
        os.environ.update(environment)
        caller.sendall(pickle.dumps(_reply(key, folder)))
    os._exit(0)


def _reply(key: Key, folder: Path | None) -> object:
    try:
        module = build(key)
        # The IR of a GPU's kernel is only its host's half.
        return linked(module, folder) or (None if module.imports else module.inspect_source("ll"))
    except Exception as error:
        kind = next((x for x in _ERRORS if isinstance(error, x)), RuntimeError)
        return kind, str(error), traceback.format_exc()


def _end_with(caller: socket.socket) -> None:
    """End the process once the caller hangs up, even in the middle of a compilation."""
    hang_up = select.poll()
    hang_up.register(caller, select.POLLHUP)
    hang_up.poll()
    os._exit(0)
