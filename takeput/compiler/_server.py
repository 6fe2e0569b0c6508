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

_IDLE_SECONDS = 60  # then the process exits to free its memory; a restart takes about 1 s
# Errors are sent as these built-in classes: unpickling TVM's own would import TVM.
_ERRORS = MemoryError, OSError, ImportError, NotImplementedError, TypeError, ValueError


def serve() -> None:
    """Answer each request with code, or with an error's class, message and traceback."""
    caller = socket.socket(fileno=0)
    threading.Thread(target=_exit_on_hang_up, args=(caller,), daemon=True).start()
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
        # LLVM IR has only the host code of a GPU kernel, so None tells the caller to compile it.
        return linked(module, folder) or (None if module.imports else module.inspect_source("ll"))
    except Exception as error:
        kind = next((x for x in _ERRORS if isinstance(error, x)), RuntimeError)
        return kind, str(error), traceback.format_exc()


def _exit_on_hang_up(caller: socket.socket) -> None:
    """End the process once the caller hangs up, even in the middle of a compilation."""
    hang_up = select.poll()
    hang_up.register(caller, select.POLLHUP)
    hang_up.poll()
    os._exit(0)
