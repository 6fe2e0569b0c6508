"""What ONNX adds to the graph: constants, tensors of lengths, and lengths that are data."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import tvm
from tvm import relax, tirx

from topi import spec, tir
from topi.spec import Dim, Shape
from topi.tir import Coords, Expr, Requirement, collect, equal, i64, static, substitute

from ..._kernels import Pattern
from ..._lengths import lengths_of
from ..._nodes import Node
from .. import _tensors as tensors
from .._tensors import pick
from ._values import Value, dtype_of, is_constant, is_known, is_symbolic, shape_of, supported


class OnnxGraph(tensors.Graph):
    stretches = True
    lengths_differ = "two lengths that must agree differ ({}, not {})"

    def __init__(self) -> None:
        super().__init__()
        self._constants: dict[int, tuple[Value, Node]] = {}
        self._entries: dict[Node, list[Expr]] = {}
        self._loads: dict[Any, Expr] = {}  # what each variable in `_entries` reads
        self._named: list[tuple[Expr, Dim]] = []  # lengths that a kernel has computed
        self._pending: list[Requirement] = []  # conditions on data, which only a kernel can test
        self._checked = 0  # how many of `_pending` a kernel already tests

    # Tensors

    def tensor(self, value: Value) -> Node:
        if value is None or isinstance(value, list):
            raise NotImplementedError("only a tensor is supported here, not a sequence or nothing")
        if is_symbolic(value):
            return self.compute(value.shape, lambda at: self.load(value, at))
        if not is_known(value):
            return value
        if id(value) not in self._constants:
            data = tvm.runtime.empty(value.shape, supported(dtype_of(value))).copyfrom(value)
            self._constants[id(value)] = value, relax.const(data)
        return self._constants[id(value)][1]

    def op(self, operator: Callable[..., Node], value: Value, *arguments: Any) -> Node:
        """Emits a Relax operator whose first argument is the tensor `value`."""
        return self.emit(operator(self.tensor(value), *arguments))

    def load(self, node: Value, at: Coords) -> Expr:
        if is_constant(node) and node.size == 1:
            return tir.constant(node.item(), supported(dtype_of(node)))
        if is_symbolic(node):
            return pick(tir.ravel_index(at, node.shape), list(node.flat))
        return super().load(node, at)

    def compute(
        self,
        shape: Sequence[Dim],
        element: tensors.Element,
        name: str = "",
        pattern: Pattern | None = None,
    ) -> Node:
        """Emits a kernel that also loads the `entries` it uses, and tests the pending checks."""

        def guarded(at: Coords) -> Expr:
            value = element(at)
            holds = tir.all_of(requirement.marker() for requirement in self._pending)
            value = tir.guarded(holds, value, tir.constant(0, tir.dtype_of(value)))
            return substitute(value, self._loads)

        result = super().compute(shape, guarded, name or self.place.lower(), pattern)
        self._checked = len(self._pending)
        return result

    # Lengths

    def shape_of(self, node: Value) -> Shape:
        return shape_of(node)

    def entries(self, value: Value) -> list[Any]:
        """Returns the elements of a small tensor or an attribute, as numbers or expressions."""
        if isinstance(value, int | float | list) or is_constant(value):
            return list(np.ravel(value).tolist())
        if is_symbolic(value):
            return [static(x) for x in value.flat]
        if value not in self._entries:
            shape: Any = shape_of(value)
            if not isinstance(spec.product(shape), int):
                raise NotImplementedError("a list of lengths, axes or bounds has a dynamic length")
            loads = [self.load(value, list(map(i64, at))) for at in np.ndindex(shape)]
            self._entries[value] = [tir.variable("entry", dtype_of(value)) for _ in loads]
            self._loads.update(zip(self._entries[value], loads, strict=True))
        return list(self._entries[value])

    def entry(self, value: Value) -> Any:
        if len(entries := self.entries(value)) != 1:
            raise ValueError(f"expected one number, not {len(entries)}")
        return entries[0]

    def simplify(self, length: Dim) -> Any:
        if isinstance(length, int):
            return length
        aliases = {x: i64(name) for x, name in self._named if isinstance(x, tirx.Var)}
        aliases = {x: name.astype(tir.dtype_of(x)) for x, name in aliases.items()}
        return super().simplify(substitute(length, aliases))

    def lengths(self, wanted: Sequence[Dim]) -> list[Dim]:
        """Returns `wanted` as a shape. A kernel computes and checks lengths that depend on data."""
        found = [self.simplify(i64(x)) for x in wanted]
        if negative := [x for x in found if isinstance(x, int) and x < 0]:
            raise ValueError(f"a length is {negative[0]}")

        def name_of(length: Any) -> Dim | None:
            if isinstance(length, int) or (self.is_plain(length) and self.proves(length >= 0)):
                return length
            return next((name for x, name in self._named if equal(x, length)), None)

        if unnamed := tir.distinct(x for x in found if name_of(x) is None):
            vector = self.compute([len(unnamed)], lambda at: pick(at[0], unnamed))
            self._named += zip(unnamed, lengths_of(self.builder, vector), strict=True)
            self.know_lengths([name for _, name in self._named])
        return [name for x in found if (name := name_of(x)) is not None]

    def is_plain(self, length: Any) -> bool:
        """Whether `length` is integer arithmetic on the graph's lengths alone."""
        from_floats = any(spec.is_float(x.value.ty.dtype) for x in collect(length, tirx.Cast))
        return not from_floats and all(x in self._lengths for x in collect(length, tirx.Var))

    # Checks

    def require_between(self, value: Dim, low: Dim, high: Dim, problem: str) -> None:
        """Requires `low <= value <= high`: in a guard if all are lengths, otherwise in a kernel."""
        requirement = self.requirement(value, low, high, problem)
        numbers = "{}, not {}" if low is high else "{} is outside {} to {}"
        holds, quoted = self.simplify(requirement.valid()), (value, low, high)
        if tir.is_constant(holds, 0):
            raise ValueError(f"{problem} ({value} is outside {low} to {high})")
        if self.is_plain(list(quoted)):
            self.require(holds, f"{problem} ({numbers})", *quoted)
        elif not tir.is_constant(holds, 1):
            self._pending.append(requirement)

    def requirement(self, value: Dim, low: Dim, high: Dim, problem: str) -> Requirement:
        numbers = "%lld, not %lld" if low is high else "%lld is outside %lld to %lld"
        return Requirement(i64(value), i64(low), i64(high), f"{self.place}: {problem} ({numbers})")

    def checked(self, value: Value) -> Value:
        """Returns `value`, copied by a kernel that tests the pending checks if any are untested."""
        if self._checked == len(self._pending):
            return value
        return self.compute(shape_of(value), lambda at: self.load(value, at))

    @contextmanager
    def converting(self, operator: str) -> Iterator[None]:
        """Opens the scope of one node, whose kernels and errors are named after `operator`."""
        outer = self.place, self._pending, self._checked
        self.place, self._pending, self._checked = operator, [], 0
        yield
        self.place, self._pending, self._checked = outer

    def branch(self, build: Callable[[], Sequence[Value]]) -> Any:
        named = list(self._named)
        side = super().branch(build)
        self._named = named
        return side
