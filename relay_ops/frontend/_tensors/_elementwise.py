"""Casts, constants and elementwise functions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax, te, tirx

from topi import compute
from topi.spec import Dim, accumulator, is_float, product
from topi.tir import Buffer, Code, combine, i64, unravel_index

from ..._kernels import Pattern, emit_helper
from ..._nodes import Node
from ._formulas import FORMULAS, Formula, is_true, narrowed
from ._graph import Graph, dtype_of

# These replace Relax's operators where an operand is a constant. Relax inlines the constant,
# and TVM then rewrites `x * 0` to zero and `x / c` to a product.
# TVM also logs a warning for each constant power of 3 or more.
_FORMULAS_FOR_CONSTANTS = {"multiply": tirx.Mul, "divide": tirx.Div, "power": FORMULAS["pow"]}


def wide_type(dtype: str) -> str:
    """Returns the type to compute in. Integers widen, as TVM leaves their overflow undefined."""
    return accumulator(dtype) if is_float(dtype) or dtype == "uint64" else "int64"


def pointwise(graph: Graph, name: str, formula: Formula, *operands: Node) -> Node:
    """Applies `formula` to the operands elementwise, with broadcasting."""
    shape = graph.broadcast(list(map(graph.shape_of, operands)))
    readers = [graph.reader(node, shape) for node in operands]
    return graph.compute(
        shape, lambda at: formula(*(x(at) for x in readers)), name, Pattern.BROADCAST
    )


def cast(graph: Graph, a: Node, dtype: str) -> Node:
    own = dtype_of(a)
    if own == dtype:
        return a
    if "bfloat16" in (own, dtype) and "float32" not in (own, dtype):
        return cast(graph, cast(graph, a, "float32"), dtype)
    if dtype == "bfloat16":
        return pointwise(graph, "cast", lambda x: narrowed(x, dtype), a)
    if is_float(own) and dtype == "bool":
        return pointwise(graph, "is_true", is_true, cast(graph, a, wide_type(own)))
    if is_float(own) and not is_float(dtype):  # so that a value too large for `dtype` wraps
        a = graph.emit(relax.op.astype(a, wide_type(dtype)))
    return a if dtype_of(a) == dtype else graph.emit(relax.op.astype(a, dtype))


def scalar(graph: Graph, number: Any, dtype: str) -> Node:
    """Returns a Python number or a symbolic one as a 0-d tensor."""
    if not isinstance(number, bool | int | float):
        return cast(graph, graph.compute((), lambda at: number, "scalar", Pattern.BROADCAST), dtype)
    if dtype == "bfloat16":  # NumPy has no such type
        return cast(graph, scalar(graph, number, "float32"), dtype)
    with np.errstate(all="ignore"):
        return relax.const(np.asarray(number).astype(dtype), dtype)


def apply(graph: Graph, name: str, *operands: Node) -> Node:
    """Applies `name`, from `FORMULAS` or Relax's elementwise operators, to tensors of one type."""
    dtype = dtype_of(operands[0])
    wide = [cast(graph, operand, wide_type(dtype)) for operand in operands]
    if name in FORMULAS:
        result = pointwise(graph, name, FORMULAS[name], *wide)
    elif name in _FORMULAS_FOR_CONSTANTS and any(isinstance(x, tvm.ir.GenericConst) for x in wide):
        result = pointwise(graph, name, _FORMULAS_FOR_CONSTANTS[name], *wide)
    elif name == "integer_power":
        result = integer_power(graph, *wide)
    else:
        function = getattr(relax.op, name, None) or getattr(relax.op.nn, name)
        result = graph.emit(function(*graph.aligned(wide)[0]))
    return result if dtype_of(result) == "bool" else cast(graph, result, dtype)


def _by_squaring(bases: te.Tensor, exponents: te.Tensor) -> te.Tensor:
    """Computes integer powers, which wrap. A negative power is 0, unless the base is 1 or -1."""

    def write(code: Code, results: Buffer) -> None:
        with code.loop("flat", product(bases.shape), tirx.ForKind.PARALLEL) as flat:
            at = unravel_index(flat, bases.shape)
            x, n = code.let("x", bases(*at)), code.let("n", exponents(*at))
            total = code.cell("total", i64(tirx.any(n >= 0, x.equal(1), x.equal(-1))))
            square, left = code.cell("square", x), code.cell("left", tirx.max(n, n & 1))
            with code.repeat_while(left[0] > 0):
                with code.when((left[0] & 1).equal(1)):
                    code.store(total, 0, combine("mul", total[0], square[0]))
                code.store(square, 0, combine("mul", square[0], square[0]))
                code.store(left, 0, left[0] >> 1)
            code.store(results, at, total[0])

    return compute.extern("integer_power", [(bases.shape, "int64")], write)[0]


def integer_power(graph: Graph, base: Node, exponent: Node) -> Node:
    """Returns `base ** exponent` for two int64 tensors, with broadcasting."""
    aligned, shape = graph.aligned([base, exponent])
    lengths = [i64(dim) for dim in shape]
    operands = [graph.emit(relax.op.broadcast_to(x, lengths)) for x in aligned]
    return emit_helper(graph.builder, _by_squaring, *operands)


def where(graph: Graph, condition: Node, a: Node, b: Node) -> Node:
    return pointwise(graph, "where", tirx.Select, condition, a, b)


def full(graph: Graph, shape: Sequence[Dim], number: Any, dtype: str) -> Node:
    value = scalar(graph, number, dtype)
    return graph.compute(shape, lambda at: graph.load(value, ()), "full", Pattern.BROADCAST)


def arange(graph: Graph, shape: Sequence[Dim], axis: int = 0) -> Node:
    """Returns a tensor in which each element is its own coordinate along `axis`."""
    return graph.compute(shape, lambda at: i64(at[axis]), "arange", Pattern.BROADCAST)
