"""Lets a matrix product read a transposed, sliced or repeated operand without copying it."""

from collections.abc import Sequence

import tvm
from tvm import relax, te

from topi.spec import is_float
from topi.tir import Coords, Expr, collect, i64, is_constant, simplify, substitute, uses, variable

from .._kernels import Pattern, Placeholders
from .._nodes import Builder, CallNode, Node, has_shape, shape_of
from .._views import VIEW
from ._moves import DIVISIONS, Move

MATMUL = "relax.matmul"


def legalize_products() -> tvm.transform.Pass:
    """Returns the pass that legalises matmuls. Run it after LegalizeOps and constant folding."""
    return relax.transform.LegalizeOps({MATMUL: _product})


def _product(builder: Builder, call: CallNode) -> Node:
    is_plain = all(has_shape(x) and x.ty.ndim >= 2 and 0 not in shape_of(x) for x in call.args)
    dtype = str(call.ty.dtype)
    chains = [_moves(builder, x) for x in call.args] if is_plain and is_float(dtype) else []
    if not any(chains):
        return call.op.get_attr("FLegalize")(builder, call)
    tensors = Placeholders(builder)

    def read(side: int, coords: Coords) -> Expr:
        shape = shape_of(call.args[side])
        pairs = zip(shape, coords[len(coords) - len(shape) :], strict=True)
        at = [i64(0) if is_constant(dim, 1) else coord for dim, coord in pairs]
        moves = chains[side]
        value = tensors[moves[-1].source if moves else call.args[side]](*_place(moves, at))
        for move in reversed(moves):
            value = move.applied(value, tensors)
        return value.astype(dtype)

    def element(*coords: Expr) -> Expr:
        *batch, row, column = coords
        k = te.reduce_axis((i64(0), i64(shape_of(call.args[0])[-1])), "k")
        return te.sum(read(0, [*batch, row, k.var]) * read(1, [*batch, k.var, column]), k)

    result = te.compute(list(map(i64, shape_of(call))), element, "matmul")
    return tensors.call("matmul", result, Pattern.MATMUL)


def _place(moves: Sequence[Move], coords: Coords) -> list[Expr]:
    for move in moves:
        coords = move.place(coords)
    return list(map(simplify, coords))


def _moves(builder: Builder, operand: Node) -> list[Move]:
    """Returns the data-moving kernels to inline into the product, from the last to the first.

    They are in the product's own block, where no write in place can come between them and it.
    """
    moves: list[Move] = []
    module, node, worthwhile = builder.get(), operand, 0
    while isinstance(node, relax.DataflowVar):
        call = builder.lookup_binding(node)
        if not (move := Move.of(call, module.__getitem__)) or collect(move.value, tvm.ir.Call):
            break
        moves.append(move)
        # A view is free as it is, and arithmetic alone is better fused with what comes before it.
        if move.is_exact and VIEW not in module[call.args[0]].attrs and _is_regular(moves, operand):
            worthwhile = len(moves)
        node = move.source
    return moves[:worthwhile]


def _is_regular(moves: Sequence[Move], operand: Node) -> bool:
    """Whether each matrix has fixed strides in the source, and contiguous rows or columns."""
    coords = [i64(0) if is_constant(dim, 1) else variable("at") for dim in shape_of(operand)]
    place, inner = _place(moves, coords), [x for x in coords[-2:] if not is_constant(x, 0)]
    if any(uses(x, var) for x in collect(place, DIVISIONS) for var in inner):
        return False
    lengths = shape_of(moves[-1].source)
    last = [x for x, dim in zip(place, lengths, strict=True) if not is_constant(dim, 1)][-1:]
    steps = (simplify(substitute(x, {var: var + 1}) - x) for x in last for var in inner)
    return any(is_constant(step, 1) for step in steps)
