"""No derivative depends on an element that is left out, and a product's are exact or refused."""

import math

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad, grad
from torch.testing import assert_close
from tvm import relax

import takeput
from tests.support.levels import compile_module, graph

T, X = torch.tensor, math.nan  # X marks an element that no result depends on
IDS = T([0, -1, 0, 1])
SOURCES, TARGETS = T([0, 1, 9, 2, 0]), T([0, -1, 0, 0, 1])
VALUES, TABLE, WEIGHTS = [2, X, 3, 4], [[2, 3], [X, X], [4, 5], [X, X]], [2, X, X, 3, 4]


def of_segments(reduce):
    return lambda v: takeput.segment_reduce(v, IDS, 2, reduce, mode="skip"), [VALUES]


def of_writes(reduce, include_self):
    def call(a, v):
        return takeput.index_reduce(a, 0, IDS, v, reduce, include_self, "skip")[:2]

    return call, [[5, 1, X] if include_self else [X, X, X], VALUES]


def of_edges(reduce):
    def call(table, weights):
        return takeput.gather_reduce(table, SOURCES, TARGETS, 2, reduce, weights, "skip")

    return call, [TABLE, WEIGHTS]


def of_bags(mode, **options):
    def call(table, weights):
        return takeput.embedding_bag(table, SOURCES, [0, 4], "sum", weights, mode, **options)

    return call, [TABLE, [2, X, X if mode == "skip" else 1, 3, 4]]


def weighted_softmax(values):
    """The gradient that comes in for the skipped member is NaN."""
    return (takeput.segment_softmax(values, IDS, 2, mode="skip") * T(VALUES))[IDS >= 0]


QUICK = {
    "segment_reduce, prod": of_segments("prod"),
    "index_reduce, prod": of_writes("prod", True),
    "index_add": (
        lambda a, v, alpha: takeput.index_add(a, 0, IDS, v, alpha, "skip"),
        [[1, 2], VALUES, 3],
    ),
}
CASES = (
    {f"segment_reduce, {x}": of_segments(x) for x in ("mean", "max")}
    | {f"gather_reduce, {x}": of_edges(x) for x in ("sum", "mean", "max", "prod")}
    | {f"index_reduce, {x}, alone": of_writes(x, False) for x in ("prod", "mean", "max")}
    | {f"index_reduce, {x}": of_writes(x, True) for x in ("mean", "max")}
    | {f"bags, {mode}": of_bags(mode, padding_idx=1) for mode in ("skip", "fill")}
    | {
        "gather_dot": (
            lambda a, b: takeput.gather_dot(a, SOURCES, b, TARGETS, "skip"),
            [TABLE, [[1, 2], [3, 4], [X, X]]],
        )
    }
    | {"softmax": (weighted_softmax, [VALUES])}
    | QUICK
)


def derivatives(call, operands, filler):
    """Of the first three orders, in reverse mode; and forward, with the gradient of that."""
    operands = [T(x, dtype=torch.float64) for x in operands]
    steps = [(x / 8).nan_to_num(filler).requires_grad_() for x in operands]
    operands = [x.nan_to_num(filler).requires_grad_() for x in operands]

    def gradients(results, inputs):
        loss = sum(x.sin().sum() for x in results)
        return grad(loss, inputs, create_graph=True, materialize_grads=True)

    found = [[call(*operands)]]
    for _ in range(3):
        found.append(gradients(found[-1], operands))
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(call(*map(forward_ad.make_dual, operands, steps))).tangent
    return [*found, tangent, gradients([tangent], operands + steps)]


@pytest.mark.thinned("sample")
@pytest.mark.parametrize(
    "case", [pytest.param(x, marks=() if x in QUICK else pytest.mark.sample) for x in CASES]
)
def test_what_is_left_out_reaches_no_derivative(case):
    wanted = derivatives(*CASES[case], filler=1.0)
    for filler in math.nan, math.inf:
        assert_close(derivatives(*CASES[case], filler), wanted)


def test_the_gradient_of_a_product_that_skips_a_nan():
    values = T([2, X, 3], dtype=torch.float64, requires_grad=True)
    product = takeput.segment_reduce(values, [0, -1, 0], 1, "prod", mode="skip")
    assert grad(product, values)[0].tolist() == [3, 0, 2]


def test_a_nan_that_no_index_names_passes_its_gradient_on():
    a = T([5, X], dtype=torch.float64, requires_grad=True)
    result = takeput.index_reduce(a, 0, [0], [7.0], "max")
    assert grad(result.sum(), a)[0].tolist() == [0, 1]


def mixed_derivative(factors, by):
    """Of the product of `factors`, once by each of those at the positions `by`."""
    x = T(factors, dtype=torch.float64, requires_grad=True)
    result = takeput.segment_reduce(x, [0] * len(factors), 1, "prod")[0]
    for position in by:
        result = grad(result, x, create_graph=True)[0][position]
    return result.item()


def test_a_products_high_derivatives_are_exact_or_refused():
    assert mixed_derivative([0, 0, 0, 0, 7], [0, 1, 2, 3]) == pytest.approx(7)
    assert mixed_derivative([5, 0, 0, 0, 7], [0, 1, 2, 3]) == pytest.approx(7)
    assert mixed_derivative([0, 0, 0, 0, 7], [0, 1, 1, 3]) == 0
    assert mixed_derivative([0, 0, 0, 0, 0], [0, 1, 2, 3]) == 0
    with pytest.raises(ValueError, match="not available for a product with so many zeros"):
        mixed_derivative([0, 0, 0, 0, 0], [0, 1, 2, 3, 4])


@pytest.mark.sample
def test_a_fifth_derivative_is_refused_only_where_it_would_be_wrong():
    assert mixed_derivative([0, 0, 0, 2, 3, 7], range(5)) == pytest.approx(7)
    assert mixed_derivative([0] * 7, range(5)) == 0


def test_a_products_derivatives_under_vmap():
    def product(x):
        return takeput.segment_reduce(x, IDS, 2, "prod", mode="skip")[0]

    batch = T([VALUES, [0, X, 3, 4]], dtype=torch.float64)
    assert torch.vmap(torch.func.grad(product))(batch).tolist() == [[3, 0, 2, 0], [3, 0, 0, 0]]


@pytest.mark.sample
@pytest.mark.parametrize("target", ["llvm", "cuda-scrambled"])
def test_a_skipped_nan_in_a_graph(target):
    def loss(ops, x):
        return relax.op.sum(ops.segment_reduce(x, IDS.numpy(), 2, "prod", mode="skip"))

    module = relax.transform.Gradient("main")(graph(loss, [np.array(VALUES)]))
    _, (gradient,) = compile_module(module, target, "main_adjoint")(np.array(VALUES))
    assert gradient.tolist() == [3, 0, 2, 1]


@pytest.mark.sample
@pytest.mark.parametrize("case", ["index_add", "gather_reduce, sum", "bags, skip"])
def test_what_is_left_out_reaches_no_gradient_through_vmap(case):
    def gradients(filler):
        call, operands = CASES[case]
        batches = [T([x], dtype=torch.float64).nan_to_num(filler) for x in operands]
        return grad(torch.vmap(call)(*(x.requires_grad_() for x in batches)).sum(), batches)

    assert_close(gradients(math.nan), gradients(1.0))
