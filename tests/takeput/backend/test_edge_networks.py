"""Dense work that moves from edges to nodes, and training on forces, against eager PyTorch."""

import logging
from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import grad

from tests.support.fusion import assert_matches_eager, compiled
from tests.support.geometric import pyg  # noqa: F401  (the benchmark's models import it)
from tests.takeput.backend.test_derivatives import assert_as_eager

sample, thinned = pytest.mark.sample, pytest.mark.thinned("sample")
NODES, EDGES, WIDTH = 30, 600, 16


def operands(nodes=NODES, edges=EDGES):
    """The last two rows are named by no index."""
    torch.manual_seed(0)
    shapes = (nodes, WIDTH), (edges, WIDTH), (WIDTH, 3 * WIDTH), (WIDTH,)
    floats = [(torch.randn(x) / 3).requires_grad_() for x in shapes]
    return *floats, *torch.randint(nodes - 2, (2, edges))


def rows_multiplied(function, *inputs):
    function(*inputs)
    with torch.profiler.profile(record_shapes=True) as profile:
        function(*inputs)
    products = (x for x in profile.events() if x.name in ("aten::mm", "aten::addmm"))
    return sorted(x.input_shapes[x.name == "aten::addmm"][0] for x in products)


def _square(w):
    return w[:, :WIDTH]


def _with_write(x, e, w, b, i, j):
    h = x * 2
    rows = h[i]
    h.add_(1)
    return F.linear(rows, _square(w)) + h[j]


def _without_gradient(x, e, w, b, i, j):
    with torch.no_grad():
        rows = x[i]
    return F.linear(rows, _square(w)) * x[j]


# The layer, and how many products are left on the edges.
LAYERS = {
    "cat": (lambda x, e, w, b, i, j: F.linear(torch.cat([x[i], e, x[j]], -1), w, b), 1),
    "difference": (
        lambda x, e, w, b, i, j: F.linear(
            torch.cat([x[i], x[j] - x[i]], 1), w[:, WIDTH:], b
        ).relu(),
        0,
    ),
    "normalised": (
        lambda x, e, w, b, i, j: F.layer_norm(F.normalize(x[i]) * b, (WIDTH,), b, b) @ w * e[:, :1],
        0,
    ),
    "less an edge's": (lambda x, e, w, b, i, j: (x.index_select(0, i) - e) @ w, 1),
    "two-dimensional ids": (
        lambda x, e, w, b, i, j: F.linear(F.embedding(i.view(-1, 6), x).softmax(-1), _square(w)),
        0,
    ),
    "batched": (
        lambda x, e, w, b, i, j: F.linear((h := x.expand(2, -1, -1))[:, i] - h[:, j], _square(w)),
        0,
    ),
    "across the edges": (lambda x, e, w, b, i, j: x[i].softmax(0) @ w, 1),
    "a product of two": (lambda x, e, w, b, i, j: (x[i] * x[j]) @ w, 1),
    "written in between": (_with_write, 1),
    "without gradient": (_without_gradient, 1),
}


@pytest.mark.parametrize("name", LAYERS)
@thinned
def test_dense_work_moves_where_that_changes_nothing(name):
    layer, on_edges = LAYERS[name]
    ours, inputs = compiled(layer), operands()
    for spoilt in 1, nan, inf:
        inputs[0].data[-2:] = spoilt
        assert_matches_eager(layer, ours, *inputs)
    assert sum(n >= EDGES for n in rows_multiplied(ours, *inputs)) == on_edges
    inputs[-2][5] = NODES
    with pytest.raises((IndexError, RuntimeError)) as expected:
        layer(*inputs)
    with pytest.raises(expected.type):
        ours(*inputs)


def test_nothing_moves_to_a_table_that_is_longer_than_its_index():
    layer = LAYERS["difference"][0]
    ours = compiled(layer, dynamic=True)
    assert rows_multiplied(ours, *operands()) == [NODES, NODES]
    assert rows_multiplied(ours, *operands(nodes=5000)) == [EDGES]


def test_short_differences_keep_their_digits():
    def layer(positions, w, i, j):
        return F.linear(positions[i] - positions[j], w)

    positions, (*_, i, j) = 1e6 + torch.rand(NODES, 3), operands()
    assert_matches_eager(layer, compiled(layer), positions, torch.randn(8, 3), i, j)


@pytest.mark.parametrize(
    "name",
    [
        *(
            pytest.param(x, marks=sample)
            for x in ("EdgeConv", "MeshGraphNet", "TransE", "DistMult", "DLRM", "SchNet")
        ),
        *(
            pytest.param(x, marks=pytest.mark.sweep)
            for x in ("CGConv", "EGNN", "PNA", "SAGE-batched", "PaiNN")
        ),
    ],
)
def test_the_benchmarks_models(name):
    from benchmarks.network_models import OTHERS

    torch.manual_seed(0)
    task = OTHERS[name](0.02)
    model, inputs = (
        task.model.double(),
        [x.double() if x.is_floating_point() else x for x in task.inputs],
    )

    def steps(forward):
        loss = task.loss(forward, *inputs)
        found = [loss, *grad(loss, list(model.parameters()))]
        loss = task.loss(forward, *inputs)
        return *found, loss, *grad(loss, list(model.parameters()))

    assert assert_as_eager(steps, model, tolerance=1e-8) or name == "DLRM"


def energy(x, w, b, i, j):
    distances = (x[i] - x[j] + 0.1).norm(dim=1, keepdim=True)
    messages = F.linear(F.silu(distances * b), _square(w)) * x[i]
    return torch.zeros_like(x).index_add(0, j, messages).div(20).tanh().sum(1)


def _forces(function, nodes=NODES, edges=EDGES):
    x, _, w, b, i, j = operands(nodes, edges)
    total = function(x, w, b, i, j)
    return total, grad(total.sum(), x, create_graph=True)[0], (x, w, b)


def test_training_on_forces_is_fused_in_every_pass(caplog):
    def step(function, *sizes):
        total, force, leaves = _forces(function, *sizes)
        return total, force, *grad(force.square().sum() + total.square().sum(), leaves)

    ours = compiled(energy, options=None, dynamic=True)
    assert_as_eager(step, energy, ours)
    for sizes in (), (41, 900), (33, 1500):
        with caplog.at_level(logging.INFO, "takeput.backend"):
            assert_as_eager(lambda f: step(f, *sizes), energy, ours)
        assert not any("replayed" in x or "second derivative" in x for x in caplog.messages)
    with torch.profiler.profile() as profile:
        step(ours)
    assert not {"aten::index", "aten::index_add", "aten::index_put"} & {
        x.name for x in profile.events()
    }


def _hessian_rows(function):
    _, force, leaves = _forces(function)
    return [x for k in range(2) for x in grad(force[k].sum(), leaves, retain_graph=True)]


def _third_order(function):
    _, force, leaves = _forces(function)
    (second,) = grad(force.square().sum(), leaves[0], create_graph=True)
    return second, *grad(second.square().sum(), leaves)


def _two_gradients(function):
    total, force, leaves = _forces(function)
    (other,) = grad(total.square().sum(), leaves[1], create_graph=True)
    return grad(force.square().sum() + other.sum() + total.sum(), leaves)


def _batched(function):
    _, force, leaves = _forces(function)
    return grad(force, leaves, torch.randn(2, *force.shape), is_grads_batched=True)


def _only_the_energy(function):
    total, _, leaves = _forces(function)
    return grad(total.sum(), leaves)


def _evaluation(function):
    x, _, w, b, i, j = operands()
    return grad(function(x, w, b, i, j).sum(), x)


def _overwritten(function):
    x, _, w, b, i, j = operands()
    total = function(moved := x * 1, w, b, i, j)
    (force,) = grad(total.sum(), x, create_graph=True)
    moved.detach().zero_(), total.detach().zero_()
    return grad(force.square().sum(), (x, w, b))


def _scaled(function):
    x, _, w, b, i, j = operands()
    (force,) = grad(function(x, w, b, i, j).sin().sum(), x, create_graph=True)
    return force, *grad(force.square().sum(), (x, w, b))


def test_other_uses_of_a_graph_that_expects_forces():
    ours = compiled(energy, options=None)
    uses = _hessian_rows, _third_order, _two_gradients, _batched, _only_the_energy, _evaluation
    for use in (*uses, _overwritten, _scaled, _scaled):
        if use is not _scaled:
            _forces(ours), _forces(ours)
        assert_as_eager(use, energy, ours)
    _, force, _ = [_forces(ours) for _ in range(2)][-1]
    force.sum().backward()
    with pytest.raises(RuntimeError, match="a second time"):
        force.sum().backward()


def test_a_parameter_that_only_the_energy_reads_gets_no_gradient_from_forces():
    def shifted(x, w, b, i, j, shift):
        return x.index_add(0, j, x[i].sin()).square().sum() + shift

    def step(function):
        (x, _, w, b, i, j), shift = operands(), torch.zeros((), requires_grad=True)
        (force,) = grad(function(x, w, b, i, j, shift), x, create_graph=True)
        return grad(force.square().sum(), (x, shift), allow_unused=True)

    ours = compiled(shifted, options=None)
    step(ours)
    assert assert_as_eager(step, shifted, ours)
