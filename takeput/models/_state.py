"""The tensors that a model keeps between calls."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ..runtime import ffi
from ._tensors import copy_of


class State:
    """A model's mutable tensors, with an undo journal that rolls back a failed call.

    Kernels write to `tensors` in place, after logging the old values in the journal. Its first item
    is the array of those tensors, so a single update of the journal commits a call.
    """

    def __init__(self, machine: ffi.Object, device: str) -> None:
        first = (copy_of(x, device) for x in machine.function("first_state")().items())
        self.journal: ffi.Object = _call("List", _call("Array", *first))

    @property
    def tensors(self) -> Sequence[ffi.Object]:
        return list(_call("ListGetItem", self.journal, 0).items())

    @contextmanager
    def changing(self, machine: ffi.Object) -> Iterator[ffi.Object]:
        """Yields the journal for one call. Its changes are undone unless it calls `commit`."""
        self._undo(machine)  # left by a failed short call, or by a call that a fork cut short
        try:
            yield self.journal
        finally:
            self._undo(machine)

    def commit(self, tensors: ffi.Object) -> None:
        size = _call("ListSize", self.journal)
        _call("ListReplaceSlice", self.journal, 0, size, _call("List", tensors))

    def _undo(self, machine: ffi.Object) -> None:
        for k in reversed(range(1, _call("ListSize", self.journal))):
            entry = _call("ListGetItem", self.journal, k).items()
            machine.function(f"undo_{entry[0].tensor().dtype_name}")(*entry)
            _call("ListErase", self.journal, k)


def _call(name: str, *arguments: Any) -> Any:
    return ffi.global_function(f"ffi.{name}")(*arguments)
