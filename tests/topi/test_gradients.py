"""Every gradient against finite differences: through Relax's Gradient pass and through autograd."""

import numpy as np
import pytest
import torch
from tvm import relax

import relay_ops
import takeput
from examples import train_embedding
from tests.support.levels import compile_module, graph, scheduled_rules


class Keys:
    """`np.s_`, which torch.compile cannot trace."""

    def __getitem__(self, key):
        return key


A, S = np.array, Keys()
MASK = A([True, False, True])
# The call, and the shapes of its differentiable operands.
CASES = {
    "take, duplicates": (lambda o, a: o.take(a, A([[2, 2], [0, -1]]), -1, "raise"), [(2, 3)]),
    "take, 0-d": (lambda o, a: o.take(a, A(1), 0, "raise"), [(2, 3)]),
    "take, clip": (lambda o, a: o.take(a, A([-4, 9, 9]), None, "clip"), [(2, 3)]),
    "take, wrap": (lambda o, a: o.take(a, A([-4, 9, 5]), 1, "wrap"), [(2, 3)]),
    "take, fill": (lambda o, a: o.take(a, A([[-4, 1], [2, 2]]), 1, "fill", batch_dims=1), [(2, 3)]),
    "take_along_axis": (lambda o, a: o.take_along_axis(a, A([[1, 1], [0, 2]]), 1), [(1, 3)]),
    "gather_elements": (lambda o, a: o.gather_elements(a, A([[1, 1], [1, 0]])), [(2, 3)]),
    "gather_nd": (lambda o, a: o.gather_nd(a, A([[1, 2], [1, -1]])), [(2, 3, 2)]),
    "index": (lambda o, a: o.index(a, S[::-1, None, A([0, 0, 2])]), [(2, 3)]),
    "index, basic": (lambda o, a: o.index(a, S[-1, ::-2]), [(2, 3)]),
    "put": (lambda o, a, v: o.put(a, A([[1, 4], [1, 9]]), v, mode="fill"), [(2, 3), (4,)]),
    "put, accumulating": (lambda o, a, v: o.put(a, A([1, 4, 1]), v, True), [(2, 3), (3,)]),
    "index_add": (lambda o, a, v: o.index_add(a, 1, A([2, 2]), v, 3), [(2, 3), (2, 2)]),
    "index_copy": (lambda o, a, v: o.index_copy(a, 0, A([1, 5]), v, "wrap"), [(2, 3), (2, 3)]),
    "index_fill": (lambda o, a, v: o.index_fill(a, 1, A([0, 2, 0]), v), [(2, 3), ()]),
    "scatter_elements": (
        lambda o, a, v: o.scatter_elements(a, A([[1, 1]]), v, 1),
        [(2, 3), (2, 3)],
    ),
    "scatter_elements, add": (
        lambda o, a, v: o.scatter_elements(a, A([[1, 1]]), v, 1, "add", include_self=False),
        [(2, 3), (1, 2)],
    ),
    "scatter_nd": (lambda o, a, v: o.scatter_nd(a, A([[1], [1]]), v), [(2, 3), (2, 3)]),
    "scatter_nd, add": (
        lambda o, a, v: o.scatter_nd(a, A([[1, 0], [1, 0]]), v, "add"),
        [(2, 3), (2,)],
    ),
    "index_put": (lambda o, a, v: o.index_put(a, S[A([1, 1]), 1:], v), [(2, 3), (2,)]),
    "index_put, mask": (lambda o, a, v: o.index_put(a, S[:, MASK], v), [(2, 3), ()]),
    "bags, weighted": (
        lambda o, a, w: o.embedding_bag(a, A([2, 0, 0, 1]), A([1, 3, 3]), weights=w),
        [(3, 2), (4,)],
    ),
    "bags, mean": (
        lambda o, a: o.embedding_bag(a, A([[2, 0], [0, 7]]), reduce="mean", mode="fill"),
        [(3, 2)],
    ),
    "bags, max": (lambda o, a: o.embedding_bag(a, A([2, 2, 0, 1]), A([0, 3, 3]), "max"), [(3, 2)]),
    **{
        f"index_reduce, {reduce}, {own}": (
            lambda o, a, v, reduce=reduce, own=own: o.index_reduce(
                a, 0, A([1, 2, 1]), v, reduce, own
            ),
            [(3, 2), (3, 2)],
        )
        for reduce, own in (
            ("mean", True),
            ("mean", False),
            ("amax", True),
            ("amin", False),
            ("prod", True),
            ("prod", False),
        )
    },
}


def differentiated(call, arrays, weights):
    def loss(ops, *operands):
        return relax.op.sum(
            relax.op.multiply(call(ops, *operands), relax.const(weights, "float64"))
        )

    return relax.transform.Gradient("main")(graph(loss, arrays))


@pytest.mark.thinned("sample")
@pytest.mark.parametrize("case", CASES)
def test_in_a_graph(case, rng):
    call, shapes = CASES[case]
    arrays = [np.asarray(rng.standard_normal(shape)) for shape in shapes]
    weights = rng.standard_normal(call(takeput, *arrays).shape)
    module = differentiated(call, arrays, weights)
    for target in ("llvm", "cuda-scrambled"):
        run = compile_module(module, target, "main_adjoint")
        loss, gradients = run(*arrays)
        for array, gradient in zip(arrays, gradients, strict=True):
            for where in np.ndindex(array.shape):
                array[where] += 1e-6
                assert gradient[where] == pytest.approx((run(*arrays)[0] - loss) / 1e-6, abs=1e-4)
                array[where] -= 1e-6


@pytest.mark.thinned("sample")
@pytest.mark.parametrize("case", [*CASES, "mask"])
def test_autograd(case, rng):
    call, shapes = CASES.get(case, (lambda o, a: o.index(a, S[:, MASK]), [(2, 3)]))
    tensors = [torch.tensor(rng.standard_normal(shape), requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(lambda *operands: call(takeput, *operands), tensors)


def test_a_masked_read_in_a_graph():

    a, builder = relax.Var("a", relax.TensorType([3], "float64")), relax.BlockBuilder()
    with builder.function("main", [a]):
        with builder.dataflow():
            kept = builder.emit(relay_ops.index(a, MASK))
            loss = builder.emit_output(relax.op.sum(relay_ops.take(kept, [0, 1, 1], 0, "raise")))
        builder.emit_func_output(loss)
    _, (gradient,) = compile_module(
        relax.transform.Gradient("main")(builder.get()), name="main_adjoint"
    )(A([1.0, 2, 3]))
    assert gradient.tolist() == [1, 0, 2]


@pytest.mark.quick
def test_the_gradient_of_take_runs_on_the_tuned_scatter():
    module = differentiated(
        lambda o, a: relax.op.exp(o.take(a, A([1, 1]), 0)), [np.ones((3, 8))], np.ones((2, 8))
    )
    assert any("scatter rows" in rules for rules in scheduled_rules(module).values())


def test_training_follows_pytorch():
    ours, theirs = np.transpose(train_embedding.train())
    np.testing.assert_allclose(ours, theirs, rtol=1e-3)
    assert ours[-1] < ours[0] / 1000
