"""Matrix products."""

import operator
from functools import reduce

import numpy as np
from tvm import relax, te

from topi.spec import is_float
from topi.tir import Expr, i64

from ..._kernels import Pattern
from ._elementwise import cast
from ._graph import OnnxGraph
from ._registry import apply, converts
from ._values import (
    Value,
    dtype_of,
    rank_of,
    replaced,
    shape_of,
)


@converts("MatMul")
def _mat_mul(graph: OnnxGraph, a: Value, b: Value) -> Value:
    left, right = shape_of(a), shape_of(b)
    batch, inner = graph.broadcast([left[:-2], right[:-2]]), max(len(right) - 2, 0)
    depth = left[-1] if isinstance(left[-1], int) else right[inner]
    a = graph.agree(a, [*left[:-1], depth])
    b = graph.agree(b, replaced(right, inner, depth))
    operands = (graph.fit(x, [*batch, *shape_of(x)[-2:]]) for x in (a, b))
    return graph.emit(relax.op.matmul(*operands))


@converts("MatMulInteger")
def _mat_mul_integer(
    graph: OnnxGraph, a: Value, b: Value, a_zero: Value = None, b_zero: Value = None
) -> Value:
    if a_zero is not None and rank_of(a_zero) == 1 and rank_of(a) > 1:  # one for each row
        a_zero = apply(graph, "Unsqueeze", a_zero, np.array([1]))
    operands = (
        cast(graph, x, "int32")
        if zero is None
        else apply(graph, "Sub", cast(graph, x, "int32"), cast(graph, zero, "int32"))
        for x, zero in ((a, a_zero), (b, b_zero))
    )
    return apply(graph, "MatMul", *operands)


@converts("Gemm")
def _gemm(
    graph: OnnxGraph,
    a: Value,
    b: Value,
    c: Value = None,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    def scaled(x: Value, factor: float) -> Value:
        if factor != int(factor) and not is_float(dtype_of(x)):
            raise NotImplementedError("a fractional factor on integers is not supported")
        return x if factor == 1 else apply(graph, "Mul", x, np.array(factor, dtype_of(x)))

    def transposed(x: Value) -> Value:
        *batch, rows, columns = range(rank_of(x))
        return apply(graph, "Transpose", x, perm=[*batch, columns, rows])

    a, b = (transposed(x) if flip else x for x, flip in ((a, transA), (b, transB)))
    result = scaled(apply(graph, "MatMul", a, b), alpha)
    return result if c is None or not beta else apply(graph, "Add", result, scaled(c, beta))


@converts("Einsum")
def _einsum(graph: OnnxGraph, *operands: Value, equation: str) -> Value:
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    spans = [
        rank_of(x) - len(term) + 3 if "..." in term else 0
        for x, term in zip(operands, terms, strict=True)
    ]
    digits = "".join(chr(0x100 + k) for k in range(max(spans)))  # labels for the axes of "..."
    if not arrow:
        output = "..." + "".join(sorted(x for x in inputs if x.isalpha() and inputs.count(x) == 1))
    terms = [
        term.replace("...", digits[len(digits) - n :]) for term, n in zip(terms, spans, strict=True)
    ]
    output = output.replace("...", digits)
    pairs = [
        pair
        for term, x in zip(terms, operands, strict=True)
        for pair in zip(term, shape_of(x), strict=True)
    ]
    lengths = {
        label: graph.broadcast([[n] for x, n in pairs if x == label])[0] for label, _ in pairs
    }
    operands = tuple(
        graph.fit(x, [lengths[k] for k in term]) for x, term in zip(operands, terms, strict=True)
    )
    readers = [
        graph.reader(x, [lengths[k] for k in term]) for x, term in zip(operands, terms, strict=True)
    ]
    over = {k: te.reduce_axis((i64(0), i64(n))) for k, n in lengths.items() if k not in output}

    def element(*at: Expr) -> Expr:
        places = {k: axis.var for k, axis in over.items()} | dict(zip(output, at, strict=True))
        value = reduce(
            operator.mul,
            (read([places[k] for k in term]) for read, term in zip(readers, terms, strict=True)),
        )
        return te.sum(value, list(over.values())) if over else value

    result = te.compute([i64(lengths[label]) for label in output], element, "einsum")
    return graph.kernel(result, Pattern.REDUCTION if over else None)
