"""Runs the compiler in a process of its own, where `takeput.compiler.serve` answers requests.

TVM imports PyTorch, cannot be imported a second time after a Ctrl-C, and lets LLVM end the process
when a write fails. None of that may happen to the caller.
"""

import atexit
import os
import pickle
import socket
import subprocess
import sys
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from . import cache
from ._linker import temporary_folder
from .ffi import package_folder

# The compiler's process forks at once, so the caller's `os.wait` does not wait for it. It ends when
# its socket is closed. TVM would spend most of its start on modules that no kernel needs, so None
# in `sys.modules` makes their imports fail, and an empty module stands in for Relax.
_PROGRAM = """
import gc, os, sys
if os.fork():
    os._exit(0)
sys.path[:] = sys.argv[1:]
sys.modules.update({"torch": None, "ml_dtypes": None, "tvm.relax": type(sys)("tvm.relax")})
gc.disable()
from takeput.compiler import serve
gc.freeze()
gc.enable()
serve()
"""
_CONNECTION_ERRORS = EOFError, ConnectionError, pickle.UnpicklingError


class _Connection:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        for end in self._socket, theirs:
            end.setblocking(True)  # whatever default timeout the program has set
        self._replies = self._socket.makefile("rb")
        # The process gets a pipe for its output, as it would hold our stderr open after we exit.
        printed, its_output = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
        self._printed = open(printed, "rb", buffering=0)  # noqa: SIM115
        self._its_ends = theirs, open(its_output, "wb", buffering=0)  # noqa: SIM115

    def start(self) -> None:
        """Starts the process, without waiting for it to import the compiler."""
        theirs, its_output = self._its_ends
        paths = map(str, [*sys.path, package_folder("takeput").parent])
        isolation = ["-E"] * sys.flags.ignore_environment + ["-s"] * sys.flags.no_user_site
        with suppress(OSError), theirs, its_output:
            subprocess.run(
                [sys.executable, *isolation, "-c", _PROGRAM, *paths],
                stdin=theirs.fileno(),
                stdout=its_output,
                stderr=its_output,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # a terminal's Ctrl-C is for us alone
            )

    @cached_property
    def is_like_us(self) -> bool:
        """Whether the process has started, and has our source, our TVM and our CPU."""
        try:
            return bool(pickle.load(self._replies) == cache.name_for("compiler", None))
        except (OSError, *_CONNECTION_ERRORS):
            return False

    def ask(self, request: object) -> Any:
        self._socket.sendall(pickle.dumps(request), socket.MSG_NOSIGNAL)
        return pickle.load(self._replies)

    def printed(self) -> str:
        return (self._printed.read() or b"").decode(errors="replace")

    def close(self) -> None:
        for end in self._replies, self._socket, self._printed, *self._its_ends:
            end.close()


class _Process:
    """The compiler's process, started or restarted on demand. The caller must hold a lock."""

    def __init__(self) -> None:
        self._connection: _Connection | None = None
        # In a frozen or an embedding program, `sys.executable` is that program.
        is_python = Path(sys.executable or "").name.startswith("python")
        self._can_start = is_python and not getattr(sys, "frozen", False)

    def compile(self, key: object) -> bytes | str | None:
        """Returns a shared library, LLVM IR if linking fails, or None to compile in the caller."""
        try:
            with temporary_folder() as folder:
                reply = self._reply_to((key, folder, dict(os.environ)))
        except BaseException:  # such as a Ctrl-C, after which a reply is still to come
            self.close()
            raise
        if not isinstance(reply, tuple):
            return reply
        self.close()  # its failure may have come from a limit that it inherited
        kind, message, traceback = reply
        raise kind(message) from RuntimeError(f"in the compiler's process:\n{traceback}")

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    def start(self) -> _Connection | None:
        """Starts the process unless it runs already, and does not wait for it."""
        if self._can_start and not self._connection:
            self._connection = _Connection()
            self._connection.start()
        return self._connection

    def _reply_to(self, request: object) -> Any:
        if self._connection and self._connection.is_like_us:
            with suppress(*_CONNECTION_ERRORS):  # the process exits after a long idle time
                return self._ask(self._connection, request)
        self.close()
        if not (connection := self.start()):
            return None
        if not connection.is_like_us:
            self._can_start = False
            self.close()
            return None
        try:
            return self._ask(connection, request)
        except _CONNECTION_ERRORS:
            reason = connection.printed().strip() or "it gave no reason"
            raise ChildProcessError(f"the compiler's process has ended: {reason}") from None

    @staticmethod
    def _ask(connection: _Connection, request: object) -> Any:
        reply = connection.ask(request)
        if printed := connection.printed():
            print(printed, end="", file=sys.stderr)
        return reply


process = _Process()
atexit.register(process.close)
os.register_at_fork(after_in_child=process.close)  # a forked child starts its own
