"""Deferred checks: a graph's functions share one set of notes, and it waits for them once."""

from collections.abc import Callable
from math import prod

from tvm import tirx

from topi.tir import Buffer, Code, Var, i64

from ..analysis import RULES, with_locals_on_stack
from . import _runtime
from ._notes import NOTE_WORDS, Notes

__all__ = [
    "DEFERS_CHECKS",
    "NOTE_WORDS",
    "SharedNotes",
    "begin_checks",
    "finish_checks",
    "read_integers",
]

# This attribute marks a function whose last parameters are the `SharedNotes`.
DEFERS_CHECKS = "takeput.defers_checks"
_DATA = 1  # the field of a DLTensor, for tvm_struct_get


class SharedNotes:
    """Two parameters: NOTE_WORDS int64s on the device, and one on the host."""

    def __init__(self) -> None:
        self._words = _vector("notes", NOTE_WORDS, "int64")
        self._in_use = tirx.Var("in_use", "handle")

    def declare(self, code: Code) -> Notes:
        return Notes(self._words, _on_host(code, self._in_use, 1))

    def add_to(self, func: tirx.PrimFunc) -> tirx.PrimFunc:
        params = [*func.params, self._words, self._in_use]
        with_notes = tirx.PrimFunc(params, func.body, func.ret_type, func.attrs)
        return with_notes.with_attr(DEFERS_CHECKS, True)


def begin_checks() -> tirx.PrimFunc:
    """Returns the function that resets the notes. Call it before any other that takes them."""
    return _function([], lambda code, notes: code.store(notes.in_use, 0, i64(0)))


def finish_checks(always_wait: bool = False) -> tirx.PrimFunc:
    """Returns the function that raises the first noted failure.

    Unless `always_wait`, it waits for the GPU only if there can be a failure.
    """
    return _function([], lambda code, notes: _finish(code, notes, always_wait))


def read_integers(shape: list[int], dtype: str) -> tirx.PrimFunc:
    """Returns a function that copies a tensor to int64s on the host, and finishes the checks."""
    source = tirx.decl_buffer([*map(i64, shape)], dtype, "source", data_alignment=1, layout=None)
    target, length = tirx.Var("target", "handle"), prod(shape)

    def write(code: Code, notes: Notes) -> None:
        flat, seen = _vector("flat", length, dtype), code.array("seen", length, dtype)
        code.emit(tirx.DeclBuffer(flat, data=tirx.buffer_data(source)))
        _runtime.download(code, flat, seen)
        _finish(code, notes, always_wait=True)
        integers = _on_host(code, target, length)
        with code.loop("k", length) as k:
            code.store(integers, k, i64(seen[k]))

    return _function([source, target], write)


def _finish(code: Code, notes: Notes, always_wait: bool) -> None:
    if always_wait:
        with code.when(notes.in_use[0].equal(0)):
            _runtime.wait(code)
    with code.when(notes.in_use[0] != 0), notes.when_flagged(code):
        pass  # each function has described its own failures
    code.store(notes.in_use, 0, i64(0))


def _function(params: list[Buffer | Var], write: Callable[[Code, Notes], None]) -> tirx.PrimFunc:
    code, shared = Code(), SharedNotes()
    with _runtime.helpers(code):
        write(code, shared.declare(code))
    func = tirx.PrimFunc(params, with_locals_on_stack(code.result()))
    return shared.add_to(func.with_attrs({"tirx.is_scheduled": True, RULES: []}))


def _vector(name: str, length: int, dtype: str) -> Buffer:
    return tirx.decl_buffer([i64(length)], dtype, name, data_alignment=1, layout=None)


def _on_host(code: Code, tensor: Var, length: int) -> Buffer:
    """Declares an int64 vector on the host, from a tensor's handle.

    It cannot be a buffer parameter, since TVM requires those to be on the function's device.
    """
    vector = _vector(tensor.name, length, "int64")
    code.emit(tirx.DeclBuffer(vector, data=tirx.tvm_struct_get(tensor, 0, _DATA, "handle")))
    return vector
