"""Runs the compiler in a process of its own, which `takeput.compiler.serve` is the other end of.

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
from pathlib import Path
from typing import Any

from . import cache
from ._linker import temporary_folder
from .ffi import package_folder

# It forks at once, so it is not among the children that the caller's `os.wait` waits for. It ends
# when its socket is closed. None in `sys.modules` makes an import fail.
_PROGRAM = """
import os, sys
if os.fork():
    os._exit(0)
sys.path[:] = sys.argv[1:]
sys.modules["torch"] = None
from takeput.compiler import serve
serve()
"""
_LOST = EOFError, ConnectionError, pickle.UnpicklingError


class _Connection:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        for end in self._socket, theirs:
            end.setblocking(True)  # whatever default timeout the program has set
        self._replies = self._socket.makefile("rb")
        # It cannot share our stderr, which would then stay open after we have ended.
        printed, its_output = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
        self._printed = open(printed, "rb", buffering=0)  # noqa: SIM115
        self._its_ends = theirs, open(its_output, "wb", buffering=0)  # noqa: SIM115

    def start(self) -> bool:
        """Whether the process has started, and has our source, our TVM and our CPU."""
        theirs, its_output = self._its_ends
        paths = map(str, [*sys.path, package_folder("takeput").parent])
        isolation = ["-E"] * sys.flags.ignore_environment + ["-s"] * sys.flags.no_user_site
        try:
            with theirs, its_output:
                subprocess.run(
                    [sys.executable, *isolation, "-c", _PROGRAM, *paths],
                    stdin=theirs.fileno(),
                    stdout=its_output,
                    stderr=its_output,
                    env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                    start_new_session=True,  # a terminal's Ctrl-C is for us alone
                )
            return bool(pickle.load(self._replies) == cache.name_for("compiler", None))
        except (OSError, *_LOST):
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
    """Starts on demand, and again when it has ended. The caller holds a lock."""

    def __init__(self) -> None:
        self._connection: _Connection | None = None
        # In a frozen or an embedding program, `sys.executable` is that program.
        is_python = Path(sys.executable or "").name.startswith("python")
        self._can_start = is_python and not getattr(sys, "frozen", False)

    def compile(self, key: object) -> bytes | str | None:
        """A shared library, or LLVM IR where none can be linked. None leaves it to the caller."""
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

    def _reply_to(self, request: object) -> Any:
        if self._connection:
            with suppress(*_LOST):  # it ends when it has been idle for long
                return self._ask(self._connection, request)
            self.close()
        if not self._can_start:
            return None
        self._connection = connection = _Connection()
        if not connection.start():
            self._can_start = False
            self.close()
            return None
        try:
            return self._ask(connection, request)
        except _LOST:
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
