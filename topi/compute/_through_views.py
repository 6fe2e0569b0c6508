"""Turns a write into a view into the same write into the view's base tensor."""

from collections.abc import Callable
from dataclasses import replace

from tvm import te

from ..spec import Access, Call, Write
from ..tir import Coords, Expr
from . import _gather, _scatter
from ._reader import Reader
from ._symbolic import described

Place = Callable[[Coords], list[Expr]]  # from a view's coordinates to those in its base


class _Redirected(Reader):
    def __init__(self, call: Call, plan: Write, place: Place) -> None:
        super().__init__(call)
        self._target, self._place = plan.selection.access, place

    def locate(self, access: Access, coords: Coords) -> list[Expr]:
        found = super().locate(access, coords)
        return self._place(found) if access is self._target else found


def write_through(call: Call, base: te.Tensor, place: Place) -> tuple[te.Tensor, te.Tensor]:
    """`base` after the write, and the flat position of each update in it, or -1 for a dropped one.

    The call's data is never read. No two of its elements may have the same place.
    """
    plan = call.plan
    assert isinstance(plan, Write)
    reader, whole = _Redirected(call, plan, place), described(base)
    (written,) = _scatter.write(reader, replace(plan, data=whole))
    (positions,) = _gather.positions(reader, whole, plan.selection)
    return written, positions
