"""Sorts and running totals in a graph."""

from typing import Any

from tvm import relax

from topi import compute
from topi.spec import Dim

from ._kernels import Pattern, emit_helper, kernel_call
from ._nodes import Builder, Node


def top(builder: Builder, a: Node, axis: int, descending: bool, count: Dim) -> tuple[Node, Node]:
    """Returns the first `count` values of a stable sort, and their positions."""
    return _with_positions(builder, compute.sort, a, axis % a.ty.ndim, descending, count)


def kth(builder: Builder, a: Node, axis: int, rank: Dim) -> tuple[Node, Node]:
    """Returns the value at `rank` (from 1) of a stable ascending sort, and its position."""
    return _with_positions(builder, compute.kth, a, axis % a.ty.ndim, rank)


def _with_positions(builder: Builder, define: Any, *arguments: Any) -> tuple[Node, Node]:
    both = emit_helper(builder, define, *arguments)
    return builder.emit(relax.TupleGetItem(both, 0)), builder.emit(relax.TupleGetItem(both, 1))


def running(
    builder: Builder, a: Node, axis: int, combiner: str, dtype: str, exclusive: bool = False
) -> Node:
    arguments = (a, axis % a.ty.ndim, combiner, dtype, exclusive)
    return builder.emit(kernel_call(builder, "scan", Pattern.OPAQUE, compute.running, *arguments))
