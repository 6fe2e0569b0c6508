"""The back end gives eager's derivatives, or raises. Its options are the defaults here."""

import gc
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad, functional, grad
from torch.testing import assert_close

from tests.support.fusion import compiled, launches, random_function, saved_shapes

sample, sweep = pytest.mark.sample, pytest.mark.sweep
HUB = torch.zeros(512, dtype=torch.int64)
IDS = torch.randint(30, (600,), generator=torch.Generator().manual_seed(0))


def fused(function, **arguments):
    return compiled(function, options=None, **arguments)


def summed(h, ids=HUB):
    return torch.zeros_like(h).index_add(0, ids, h[ids] * 2)


def rows(count=30, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return (torch.randn(count, 16, generator=generator) / 8).requires_grad_()


def assert_as_eager(experiment, function, ours=None, tolerance=1e-4):
    """`experiment` takes the function, and returns what must agree."""
    torch.manual_seed(0)
    expected = experiment(function)
    torch.manual_seed(0)
    with launches() as programs:
        found = experiment(ours or fused(function))
    for actual, wanted in zip(found, expected, strict=True):
        scale = 1 if wanted is None else max(1, wanted.nan_to_num(0, 0, 0).abs().max().item())
        assert_close(actual, wanted, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
    return programs


def penalty(function, x=None):
    """A gradient, and the gradient of its size."""
    x = rows() if x is None else x
    loss = sum(y.sin().sum() for y in torch.utils._pytree.tree_leaves(function(x * 1)))
    (first,) = grad(loss, x, create_graph=True)
    return first, *grad(first.square().sum(), x, allow_unused=True)


def test_a_dual_tensor_keeps_its_tangent():
    ours, x = fused(lambda x: summed(x) @ torch.eye(16) + x), torch.ones(2, 16)
    for _ in range(2):
        with launches() as programs:
            ours(x)
        assert programs
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(ours(forward_ad.make_dual(x, x))).tangent
        assert tangent[:, 0].tolist() == [1025, 1]


@pytest.mark.parametrize("ordinary_passes", [0, 1])
def test_a_hessian_vector_product(ordinary_passes):
    ours, x = fused(lambda x: summed(x.tanh()).sum()), torch.ones(2, 16)
    for _ in range(ordinary_passes):
        ours(x.clone().requires_grad_()).backward()
    for _ in range(2):
        assert functional.vhp(ours, x, x)[1][0, 0].item() == pytest.approx(-655.05, abs=0.01)
    with launches() as programs:
        ours(x.clone().requires_grad_()).backward()
    assert len(programs) == 2


@pytest.mark.parametrize("unused", [{"allow_unused": True}, {"materialize_grads": True}], ids=str)
def test_a_force_loss(unused):
    class Energy(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.norm = nn.Linear(3, 16), nn.BatchNorm1d(16)

        def forward(self, positions):
            h = summed(F.dropout(self.embed(positions), 0.2), IDS).div(50).tanh()
            torch._dynamo.graph_break()
            return summed(F.dropout(self.norm(h), 0.2).sigmoid(), IDS).sum()

    model = Energy()

    def train(energy):
        model.norm.reset_running_stats()
        found = []
        for _ in range(3):
            positions = torch.randn(30, 3, requires_grad=True)
            total = energy(positions)
            (force,) = grad(total, positions, create_graph=True)
            found += grad(force.square().sum() + total, list(model.parameters()), **unused)
        return *found, model.norm.running_mean.clone(), torch.rand(3)

    assert assert_as_eager(train, model, tolerance=1e-3)


def _views(x):
    h = summed(x.tanh(), IDS)
    return h[:, :3], h.t()


def _residual(x):
    x += summed(x.tanh(), IDS) / 50
    return x


def _residual_in_a_view(x):
    return _residual(x[:, :16])


@pytest.mark.parametrize("function", [_views, _residual, _residual_in_a_view])
def test_a_second_derivative_of_views_and_writes(function):
    assert assert_as_eager(lambda f: [*penalty(f), *penalty(f)], function)


def test_a_replay_has_the_autocast_of_its_call():
    def layer(x):
        return summed((x @ torch.eye(16)).float().square(), IDS)

    assert assert_as_eager(lambda f: penalty(torch.autocast("cpu")(f))[:1], layer)


def test_a_second_derivative_is_refused_once_an_input_is_gone():
    def layer(x):
        return summed(x.tanh(), IDS)

    ours = fused(layer)
    ours(rows() * 1).sum().backward()
    with pytest.raises(RuntimeError, match=r"an input has been freed.*repeat the call"):
        penalty(ours)
    assert_as_eager(penalty, layer, ours)


def test_a_second_derivative_is_refused_after_a_hidden_write():
    x = rows()
    y = fused(lambda x: summed(x.tanh(), IDS))(x)
    x.data.mul_(0.999)
    with pytest.raises(RuntimeError, match="an input has been written to"):
        grad(y, x, torch.zeros_like(y, requires_grad=True), create_graph=True)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, incoming):
        return 3 * ctx.saved_tensors[0] ** 2 * incoming


@pytest.mark.parametrize("ids", [IDS, IDS[:5]], ids=["fused", "too small"])
def test_a_custom_function_never_loses_its_second_derivative(ids):
    def layer(x, cube=Cube.apply):
        return summed(x.tanh(), ids) / 50 + cube(x * 4)

    def first(function):
        return grad(function(x := rows()).sum(), x, create_graph=True)

    assert_as_eager(first, layer)
    with pytest.raises(RuntimeError, match=r"custom autograd\.Function twice"):
        penalty(fused(layer))
    outside = torch.compiler.disable(lambda x: Cube.apply(x))
    assert_as_eager(penalty, lambda x: layer(x, outside))


def test_inputs_that_depend_on_each_other_to_the_third_order():
    def experiment(function):
        x, calls, found = rows().double(), [], []
        x.register_hook(lambda _: calls.append(None))
        value = function(x, x.exp()).sin()
        for _ in range(3):
            (value,) = grad(value.square().sum(), x, create_graph=True)
            found.append(value)
        return *found, torch.tensor(float(len(calls)))

    assert assert_as_eager(experiment, lambda a, b: summed(a * b.tanh(), IDS) / 40)


def test_ordinary_training_keeps_no_input_alive():
    ours = fused(lambda x: summed(x.tanh(), IDS))
    gc.disable()
    try:
        for step in range(2):
            x = rows() * 1
            memory, y = weakref.ref(x.untyped_storage()), ours(x)
            del x
            assert (memory() is None) == bool(step)
            y.sum().backward()
            assert memory() is None
        x = rows() * 1
        x += fused(lambda x: summed(x.tanh(), IDS))(x)  # no backward pass follows
        memory = weakref.ref(x.untyped_storage())
        del x
        assert memory() is None
    finally:
        gc.enable()


def test_a_graph_can_be_retained_after_an_ordinary_pass():
    def experiment(function):
        function(x := rows()).sum().backward()
        y = function(x).sum()
        return *grad(y, x, retain_graph=True), *grad(y, x)

    assert assert_as_eager(experiment, lambda x: summed(x.tanh(), IDS).sin())


def test_batched_gradients():
    x = torch.ones(2, 16, requires_grad=True)
    (found,) = grad(fused(summed)(x), x, torch.ones(3, 2, 16), is_grads_batched=True)
    assert found[:, :, 0].tolist() == [[1024, 0]] * 3


def test_a_maximum_finds_its_winner_for_batched_and_dual_gradients():
    def pool(x):
        messages = (x[IDS] * 9).tanh() + x[IDS.flip(0)].exp()
        spread = IDS[:, None].expand(-1, 16)
        return torch.zeros_like(x).scatter_reduce(0, spread, messages, "amax", include_self=False)

    def experiment(function):
        y, given = function(x := rows()), torch.randn(3, 30, 16)

        def pull(incoming):
            return grad(y, x, incoming, retain_graph=True)[0]

        with forward_ad.dual_level():
            dual = forward_ad.unpack_dual(pull(forward_ad.make_dual(*given[:2].clone())))
        batched = grad(y, x, given, retain_graph=True, is_grads_batched=True)
        return *dual, *batched

    assert assert_as_eager(experiment, pool)


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_vectorised_jacobian_of_a_sum(create_graph):
    def experiment(function):
        return [
            functional.jacobian(lambda x: function(x).sum(0), rows(), create_graph, vectorize=True)
            for _ in range(2)
        ]

    assert assert_as_eager(experiment, lambda x: summed(x.tanh(), IDS))


def test_a_vectorised_hessian():
    def experiment(function):
        return [functional.hessian(function, rows(2), vectorize=True)]

    assert assert_as_eager(experiment, lambda x: (summed(x.tanh()) / 500).square().sum())


@pytest.mark.parametrize("size", [30, 5000], ids=["small table", "large table"])
@pytest.mark.parametrize("write", ["after a break", "in the graph", "assigned", "no_grad"])
def test_a_codebook_that_is_updated_before_the_backward_pass(write, size):
    def loss(z, codebook):
        error = (z - codebook[IDS]).square().mean()
        if write in ("after a break", "no_grad"):
            torch._dynamo.graph_break()
        if write == "assigned":
            codebook.data = codebook.data * 0.5
        elif write == "no_grad":
            with torch.no_grad():
                codebook.mul_(0.5)
        else:
            codebook.data.mul_(0.5)
        return error * 1e4

    def experiment(function):
        z, codebook = rows(600, 1), nn.Parameter(rows(size))
        return [x for _ in range(2) for x in grad(function(z, codebook), (z, codebook))] + [
            codebook
        ]

    assert bool(assert_as_eager(experiment, loss)) == (write in ("after a break", "no_grad"))


def test_results_and_ids_may_be_overwritten_before_the_backward_pass():
    def weighted(x, w, ids):
        h = x * 2
        return h, torch.zeros_like(h).index_add(0, IDS, h[ids] * w)

    def experiment(function):
        w, ids = torch.ones(600, 1, requires_grad=True), IDS.flip(0)
        h, y = function(rows().detach(), w, ids)
        h.numpy()[:], ids.numpy()[:] = 7, 0
        return grad(y.square().sum(), w)

    assert assert_as_eager(experiment, weighted)


def test_a_large_table_is_not_copied():
    ours = fused(lambda table: table[IDS].square().sum(0))
    assert (5000, 16) not in saved_shapes(ours, rows(5000))


def test_reading_through_data_is_still_fused():
    assert assert_as_eager(lambda f: [f(rows())], lambda x: summed(x.data, IDS) * x)


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_inductors_modes_are_accepted(mode):
    assert assert_as_eager(lambda f: [f(rows(2))], summed, fused(summed, mode=mode))


def test_float16_scalars_do_not_overflow():
    def scaled(x, small, scale):
        return x[IDS] / scale + 0, small[IDS] * scale

    x, small = (torch.full((30, 16), n, dtype=torch.float16) for n in (1024, 2**-10))
    with launches() as programs:
        down, up = fused(scaled)(x, small, torch.tensor(65536.0))
    assert programs and (down == 2**-6).all() and (up == 64).all()


def test_bfloat16_scalars_round_as_in_eager():
    table = torch.full((30, 16), -0.3, dtype=torch.bfloat16, requires_grad=True)
    with launches() as programs:
        doubled, clamped = fused(lambda t: ((t[IDS] + 0.3) * 2, (t[IDS] + 0.3).clamp_min(0)))(table)
    assert programs and (doubled == 0).all()
    assert_close(*(grad(x.sum(), table) for x in (clamped, (table[IDS] + 0.3).clamp_min(0))))


_WITH_SCALARS = [
    lambda x, s: x + s,
    lambda x, s: s + x,
    lambda x, s: x - s,
    lambda x, s: s - x,
    lambda x, s: x * s,
    lambda x, s: s * x,
    lambda x, s: x / s,
    lambda x, s: s / (x.abs() + 1),
    lambda x, s: torch.where(x > s, x, s),
    lambda x, s: x.clamp(min=s),
    lambda x, s: x.masked_fill(x < 0, s),
    lambda x, s: F.leaky_relu(x, 0.3) - s,
    lambda x, s: torch.add(x, s, alpha=0.7),
    lambda x, s: torch.sub(x, x.abs(), alpha=0.3) * s,
]


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(k, marks=sample if k < 2 else sweep) for k in range(1, 20))]
)
def test_random_scalars_with_half_types_give_eagers_bits(seed):
    choose, dtype = random.Random(seed), [torch.bfloat16, torch.float16][seed % 2]
    scalars = [0.3, -1.7, 3, *map(torch.tensor, (0.3, 259)), torch.tensor(-0.11).double()]
    steps = [(step, choose.choice(scalars)) for step in _WITH_SCALARS]

    def function(x, shift):
        values = x[IDS] + shift
        return [step(values, scalar) for step, scalar in steps]

    def experiment(function):
        # With 64 columns eager works in whole vectors. Its scalar loop rounds more often.
        shift = torch.randn(600, 64).to(dtype).requires_grad_()
        results = function(torch.randn(30, 64).to(dtype), shift)
        return *results, *grad(results, shift, list(map(torch.randn_like, results)))

    assert assert_as_eager(experiment, function, tolerance=0)


def _loss(results):
    return sum((x * torch.randn_like(x)).sum() for x in results)


def with_duals(function, floats, edges):
    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(x, torch.randn_like(x)) for x in floats]
        return [forward_ad.unpack_dual(x).tangent for x in function(*duals, edges)]


def with_batched_gradients(function, floats, edges):
    results = function(*floats, edges)
    given = [torch.randn(2, *x.shape, dtype=x.dtype) for x in results]
    return grad(
        results, floats, given, is_grads_batched=True, materialize_grads=False, allow_unused=True
    )


def with_writes_through_data(function, floats, edges):
    loss = _loss(function(*floats, edges))
    for x in floats:
        x.data.mul_(0.5)
    return grad(loss, floats, allow_unused=True)


def with_second_derivatives(function, floats, edges):
    loss = _loss(x.square() for x in function(*floats, edges))
    first = grad(loss, floats, create_graph=True, allow_unused=True)
    return *first, *grad(_loss(x for x in first if x is not None), floats, allow_unused=True)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(k, marks=sample if k < 3 else sweep) for k in range(1, 28))]
)
def test_random_regions_under_every_kind_of_derivative(seed):
    function, inputs = random_function(seed)
    ours, compared = fused(function, dynamic=seed % 3 == 2), []
    ours(*inputs(23, 600))  # newer releases give up on a function that they first see with duals
    kinds = [with_duals, with_batched_gradients, with_writes_through_data, with_second_derivatives]
    for kind in random.Random(seed).sample(kinds * 2, 8):

        def experiment(function):
            *floats, edges = inputs(23, 600)
            return kind(function, floats, edges)

        try:
            experiment(function)
        except (NotImplementedError, RuntimeError):  # eager lacks it for one of the operators
            continue
        programs = assert_as_eager(experiment, function, ours, tolerance=1e-8)
        assert bool(programs) == (kind is not with_duals)
        compared.append(kind)
    assert set(compared) >= set(kinds if seed == 0 else kinds[2:])
