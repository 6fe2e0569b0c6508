"""Index modes and run-time checks.

A definition leaves two marker calls in its expressions: `position` (an index under a mode) and
`require` (a condition that the shapes alone do not settle). Schedules read the markers and choose
where to test them. Saved modules hold markers, so their arguments must not change.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import tvm
from tvm import tirx
from tvm.ir import StringImm

from ..spec import DROPPING_MODES, Dim
from ._expr import (
    FALSE,
    IF_THEN_ELSE,
    TRUE,
    all_of,
    bits_of,
    calls,
    collect,
    dtype_of,
    guarded,
    i64,
    is_call,
    is_constant,
    unsigned,
)
from ._failure import Failure
from ._types import CallExpr, Expr

TRUSTED = "trusted"  # the mode `raise` without its check, for `check_indices=False`
POSITION = "takeput.position"
REQUIRE = "takeput.require"
USERS_POSITION = "te.compute"  # the `operator` of a position in a user's own `te.compute`
DIVISOR = "a divisor"  # the `axis` of a position that checks for division by zero
# The `axis` of a position read from a grouping's order that lists each member exactly once.
EVERY_MEMBER = "every member"


@dataclass(frozen=True)
class Position:
    """The index `raw` into an axis of length `length`, under `mode`.

    With a condition `when`, it is checked only where that holds. Elsewhere it must not be used.
    """

    raw: Expr  # int64 or uint64
    length: Expr
    mode: str
    operator: str
    axis: str
    when: Expr | None = None

    @staticmethod
    def of(call: CallExpr) -> "Position":
        raw, length, mode, operator, axis, *when = call.args
        return Position(raw, length, str(mode.value), str(operator.value), str(axis.value), *when)

    def marker(self) -> CallExpr:
        words = (StringImm(word) for word in (self.mode, self.operator, self.axis))
        when = () if self.when is None else (self.when,)
        return tirx.call_intrin("int64", POSITION, self.raw, self.length, *words, *when)

    def only_if(self, condition: Expr) -> "Position":
        """Returns this position, checked only where `condition` holds.

        An index in a branch needs this, as rules compute positions ahead of the branches.
        """
        index = replace(
            self, when=guarded(condition, TRUE if self.when is None else self.when, FALSE)
        )
        return index.trusted() if self.mode == "fast" else index

    def trusted(self) -> "Position":
        """Returns this position without its check. What was checked counts from the end.

        In a branch that is not taken the index may be anything, so there it is kept in bounds.
        """
        if self.is_in_branch and (self.raises or self.mode == "fast"):
            return replace(self, mode="raise" if self.raises else "strict", when=FALSE)
        return replace(self, mode=TRUSTED) if self.raises else self

    @property
    def is_in_branch(self) -> bool:
        return self.when is not None and (
            is_call(self.when, IF_THEN_ELSE) or is_constant(self.when, 0)
        )

    @property
    def raises(self) -> bool:
        """Whether an index can be an error on an axis that is not empty."""
        return self.mode in ("raise", "strict")

    @property
    def drops(self) -> bool:
        return self.mode in DROPPING_MODES

    def unchecked(self) -> Expr:
        return self.raw if self._signed else tirx.reinterpret("int64", self.raw)

    def inside(self) -> Expr:
        """Whether `unchecked()` equals `resolved()`, as in every mode for `0 <= raw < length`."""
        return TRUE if self.mode == "fast" else self._below_length(self.raw)

    def resolved(self) -> Expr:
        """Returns the position. A bad index gives -1 in a dropping mode, else a harmless value."""
        raw, length = self.unchecked(), self.length
        if self.mode == "fast":
            return raw
        if self.mode == TRUSTED:
            return self._from_end()
        if self.mode == "clip":
            beyond = tirx.Select(raw < 0, i64(0), length - 1) if self._signed else length - 1
            return tirx.Select(self.inside(), raw, beyond)
        if self.mode == "wrap":
            if is_constant(length, 0):
                return i64(0)
            length = length if self.when is None else tirx.max(length, 1)
            folded = raw % length if self._signed else i64(self.raw % unsigned(length))
            return tirx.if_then_else(self.inside(), raw, folded)
        position = self._counted()
        return tirx.Select(self._below_length(position), position, i64(-self.drops))

    def guess(self) -> Expr:
        """Returns `raw` if `0 <= raw < length`, else 0: cheap, and safe on a non-empty axis."""
        return tirx.Select(self._below_length(self.raw), self.unchecked(), i64(0))

    def valid(self) -> Expr:
        is_never_checked = self.when is not None and is_constant(self.when, 0)
        if is_never_checked or not (self.raises or self.mode in ("clip", "wrap")):
            return TRUE
        fits = self._below_length(self._counted()) if self.raises else self.length > 0
        if self.when is None:
            return fits
        is_unused = tirx.Not(self.when)
        return guarded(fits, TRUE, is_unused) if self.is_in_branch else tirx.any(fits, is_unused)

    def failure(self) -> Failure:
        if self.axis == DIVISOR:
            template = f"{self.operator}: integer division or remainder by zero"
            return Failure("ZeroDivisionError", template, (i64(0), i64(0), i64(0)))
        index = "%lld" if self._signed else "%llu"
        template = f"{self.operator}: index {index} is out of range for {self.axis} of length %lld"
        return Failure("IndexError", template, (self.unchecked(), self.length, i64(0)))

    @property
    def _signed(self) -> bool:
        return dtype_of(self.raw) == "int64"

    def _counted(self) -> Expr:
        return self._from_end() if self.mode in ("raise", "fill") else self.unchecked()

    def _from_end(self) -> Expr:
        if not self._signed:
            return self.unchecked()
        return self.raw + ((self.raw >> 63) & self.length)

    def _below_length(self, position: Expr) -> Expr:
        return bits_of(position) < unsigned(self.length)


@dataclass(frozen=True)
class Requirement:
    """A run-time check of `low <= value <= high`. `template` formats them for its ValueError."""

    value: Expr
    low: Expr
    high: Expr
    template: str

    @staticmethod
    def of(call: CallExpr) -> "Requirement":
        value, low, high, template = call.args
        return Requirement(value, low, high, str(template.value))

    def marker(self) -> Expr:
        """Returns an expression that is true if the requirement holds, and raises otherwise."""
        numbers = (self.value, self.low, self.high)
        return tirx.call_intrin("bool", REQUIRE, *numbers, StringImm(self.template))

    def valid(self) -> Expr:
        return tirx.all(self.low <= self.value, self.value <= self.high)

    def failure(self) -> Failure:
        return Failure("ValueError", self.template, (self.value, self.low, self.high))


def position(index: Expr | int, length: Dim, mode: str, operator: str, axis: str) -> CallExpr:
    """Returns the marker for `index` on an axis. The index is widened to 64 bits first."""
    raw = index if not isinstance(index, int) and dtype_of(index) == "uint64" else i64(index)
    return Position(raw, i64(length), mode, operator, axis).marker()


def positions(root: object) -> list[Position]:
    return [Position.of(call) for call in calls(root, POSITION)]


def none_dropped(root: Sequence[Expr]) -> Expr:
    """Whether every index in `root` that its mode may drop is in range."""
    # `positions` would compare the markers, and TVM cannot compare loads of two te.Tensors.
    markers = (call for call in collect(list(root), tvm.ir.Call) if is_call(call, POSITION))
    return all_of(call >= 0 for call in markers if Position.of(call).drops)
