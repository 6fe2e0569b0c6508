"""Turns the value in a tensor into a symbolic number, which lengths and guards can use."""

from typing import Any

from tvm import tirx

from topi.spec import is_float
from topi.tir import Coords, Expr, i64

from ..._kernels import Pattern
from ..._lengths import lengths_of
from ..._nodes import Node
from ._elementwise import cast
from ._formulas import bits_of
from ._graph import Graph, dtype_of
from ._layout import reshape


def item(graph: Graph, a: Node, is_length: bool = False) -> Expr:
    """Returns the one element of `a` as a bool, int64 or float64. `is_length` refuses negatives."""
    dtype = dtype_of(a)
    wide = reshape(graph, cast(graph, a, "float64" if is_float(dtype) else "int64"), [1])
    if is_length or dtype == "bool":
        length: Any = lengths_of(graph.builder, wide)[0]
        graph.know_lengths(length)
        return length > 0 if dtype == "bool" else length

    def parts(coords: Coords) -> Expr:
        value = graph.load(wide, [i64(0)])
        bits = bits_of(value) if is_float(dtype) else value
        high = tirx.max((bits >> 32) * (2 * coords[0] - 3), 0)
        return tirx.Select(coords[0].equal(0), bits & i64(2**32 - 1), high)

    # Only lengths reach the host, so any 64 bits travel as three small, non-negative parts.
    vector = graph.compute([3], parts, "parts", Pattern.INJECTIVE)
    low, below, above = map(i64, lengths_of(graph.builder, vector))
    bits = (above - below) * i64(2**32) + low
    return tirx.reinterpret("float64", bits) if is_float(dtype) else bits
