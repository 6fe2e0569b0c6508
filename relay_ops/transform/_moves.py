"""Parses kernels that only move a tensor's elements into index formulas for other passes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import s_tir, tirx

from topi.tir import Coords, Expr, Load, collect, i64, is_call, rewrite, substitute

from .._kernels import Placeholders
from .._nodes import Node
from ._graph import CALL_TIR

_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.Cast)
DIVISIONS = (tirx.FloorDiv, tirx.FloorMod, tirx.Div, tirx.Mod)


@dataclass(frozen=True, eq=False)
class Move:
    """A kernel whose `value` is an element of `source`, perhaps with arithmetic on 0-d tensors."""

    source: Node
    axes: list[Any]
    value: Expr  # in terms of the graph's lengths
    load: Load  # of the source
    scalars: dict[Any, Node]  # by the kernel's buffer

    @staticmethod
    def of(call: Any, kernels: Callable[[Any], tirx.PrimFunc]) -> "Move | None":
        if not is_call(call, CALL_TIR) or not isinstance(call.ty, tvm.relax.TensorType):
            return None
        kernel, arguments = kernels(call.args[0]), list(call.args[1].fields)
        blocks = [x for x in collect(kernel.body, s_tir.SBlock) if x.iter_vars]
        if len(blocks) != 1 or len(collect(kernel.body, tirx.BufferStore)) != 1:
            return None
        store, axes = blocks[0].body, [x.var for x in blocks[0].iter_vars]
        if not isinstance(store, tirx.BufferStore) or len(kernel.params) != len(arguments) + 1:
            return None
        if len(store.indices) != len(axes) or not all(map(tirx.Var.same_as, axes, store.indices)):
            return None
        nodes = dict(zip(kernel.params, [*arguments, call], strict=True))
        loads = [x for x in collect(store.value, tvm.ir.TensorLoad) if x.indices]
        if (
            len(loads) != 1
            or not _is_arithmetic(store.value)
            or store.buffer.same_as(loads[0].source)
        ):
            return None
        lengths = {x: node for x, node in nodes.items() if not tirx.is_buffer_var(x)}
        for buffer in nodes.keys() - lengths.keys():
            given = getattr(nodes[buffer].ty.shape, "values", None)
            if given is None or len(given) != len(buffer.ty.shape):
                return None
            lengths |= {x: y for x, y in zip(buffer.ty.shape, given, strict=True) if _is_name(x)}
        value = substitute(store.value, lengths)
        (load,) = (x for x in collect(value, tvm.ir.TensorLoad) if x.indices)
        if collect(list(load.indices), tvm.ir.TensorLoad):
            return None
        return Move(nodes[loads[0].source], axes, value, load, nodes)

    @property
    def is_exact(self) -> bool:
        return isinstance(self.value, tvm.ir.TensorLoad)

    @property
    def divides(self) -> bool:
        return bool(collect(list(self.load.indices), DIVISIONS))

    def place(self, coords: Coords) -> list[Expr]:
        """Returns the coordinates in the source of the result's element at `coords`."""
        at = dict(zip(self.axes, coords, strict=True))
        return [i64(substitute(index, at)) for index in self.load.indices]

    def applied(self, element: Expr, tensors: Placeholders) -> Expr:
        """Returns `value` with `element` in place of the load from the source."""

        def operand(load: Load) -> Expr:
            return element if load.indices else tensors[self.scalars[load.source]]()

        return rewrite(self.value, tvm.ir.TensorLoad, operand)


def _is_name(length: Expr) -> bool:
    return isinstance(length, tirx.Var)


def _is_arithmetic(value: Any) -> bool:
    if isinstance(value, _ARITHMETIC):
        parts = [value.value] if isinstance(value, tirx.Cast) else [value.a, value.b]
        return all(map(_is_arithmetic, parts))
    return isinstance(value, tvm.ir.TensorLoad | tirx.IntImm | tirx.FloatImm)
