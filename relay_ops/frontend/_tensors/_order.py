"""Argmax, argmin and searchsorted. NaN sorts after every number."""

from tvm import te, tirx

from topi import compute
from topi.spec import accumulator, product
from topi.tir import Buffer, Code, Coords, Expr, unravel_index

from ..._kernels import Pattern, emit_helper
from ..._nodes import Node, shape_of
from ._elementwise import cast, pointwise
from ._formulas import is_nan
from ._graph import Graph, dtype_of, select
from ._layout import reshape
from ._reductions import folded


def arg_extreme(graph: Graph, kind: str, a: Node, axis: int, last: bool = False) -> Node:
    """Returns the position of the first or last "max" or "min" along `axis`. A NaN wins."""
    shape = shape_of(a)
    a = cast(graph, a, "uint8" if dtype_of(a) == "bool" else accumulator(dtype_of(a)))
    best = graph.reader(folded(graph, kind, a, [axis], keep=True), shape)

    def candidate(at: Coords) -> Expr:
        wins = tirx.any(graph.load(a, at).equal(best(at)), is_nan(graph.load(a, at)))
        return select(wins, at[axis], 0 if last else shape[axis])

    hits = graph.compute(shape, candidate, "candidates", Pattern.BROADCAST)
    return folded(graph, "max" if last else "min", hits, [axis])


def search_sorted(graph: Graph, ordered: Node, values: Node, right: bool) -> Node:
    """Returns each value's insertion point in `ordered`: in its only row, or the same batch's."""

    def search(rows: te.Tensor, wanted: te.Tensor) -> te.Tensor:
        def write(code: Code, found: Buffer) -> None:
            with code.loop("flat", product(wanted.shape), tirx.ForKind.PARALLEL) as flat:
                coords = unravel_index(flat, wanted.shape)
                value = code.let("value", wanted(*coords))

                def is_before(place: Expr) -> Expr:
                    bound = rows(*coords[: len(rows.shape) - 1], place)
                    return bound <= value if right else bound < value

                code.store(found, coords, code.bisect(0, rows.shape[-1], is_before))

        return compute.extern("search_sorted", [(wanted.shape, "int64")], write)[0]

    shape, batch = shape_of(values), shape_of(ordered)[:-1]
    wanted = reshape(graph, values, [*batch, shape[-1] if batch else product(shape)])
    keys = (pointwise(graph, "sort_key", compute.sort_key, x) for x in (ordered, wanted))
    found = emit_helper(graph.builder, search, *keys)
    return reshape(graph, found, shape)
