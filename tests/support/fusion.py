"""Runs a function eagerly and under our back end, and random functions to do that with."""

import random
from contextlib import contextmanager
from unittest import mock

import torch
import torch.nn.functional as F

from takeput.pytorch.backend import _region

EVERYTHING = {"min_rows": 0, "min_dense_elements": 0}


def compiled(function, **arguments):
    torch.compiler.reset()
    return torch.compile(function, backend="takeput", **{"options": EVERYTHING} | arguments)


@contextmanager
def launches():
    """The regions whose kernels run."""
    programs, launch = [], _region.RegionRunner._launch

    def recorded(self, *arguments):
        results = launch(self, *arguments)
        programs.extend([self.job] if results else [])
        return results

    with mock.patch.object(_region.RegionRunner, "_launch", recorded):
        yield programs


def saved_shapes(function, *inputs):
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: shapes.append(x.shape) or x, lambda x: x
    ):
        function(*inputs)
    return shapes


def with_gradients(function, inputs, parameters=()):
    """The results, then the gradients of a loss that weighs each of their elements differently."""
    inputs = [x.detach().requires_grad_(x.requires_grad) for x in inputs]
    torch.manual_seed(0)
    results = torch.utils._pytree.tree_leaves(function(*inputs))
    tracked = [x for x in results if x.requires_grad]
    weights = [torch.randn(x.shape).to(x.device, x.dtype) for x in tracked]
    wanted = [x for x in (*inputs, *parameters) if x.requires_grad]
    found = torch.autograd.grad(tracked, wanted, weights, allow_unused=True) if tracked else ()
    return [*results, *found]


def assert_matches_eager(function, ours, *inputs, tolerance=2e-5):
    """Compares a first call, and a second on the short path. Gives the first one's programs."""
    parameters = list(function.parameters()) if isinstance(function, torch.nn.Module) else []
    with launches() as programs:
        found = with_gradients(ours, inputs, parameters)
    again, wanted = (with_gradients(x, inputs, parameters) for x in (ours, function))
    for actual, expected in zip((*found, *again), (*wanted, *wanted), strict=True):
        scale = 1 if expected is None else max(1, expected.nan_to_num(0, 0, 0).abs().max().item())
        atol = tolerance * scale
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=atol, equal_nan=True)
    return programs


_UNARY = [
    torch.relu,
    torch.sigmoid,
    torch.tanh,
    torch.abs,
    torch.atan,  # which stays with PyTorch
    F.silu,
    F.leaky_relu,
    F.softplus,
    F.gelu,
    torch.cos,
    lambda x: F.layer_norm(x, x.shape[1:], eps=0.1),
    lambda x: x.softmax(1) + (x + 0.01).norm(dim=-1, keepdim=True),
    lambda x: torch.stack(x.unbind(1)[::-1], 1),
    lambda x: x @ torch.eye(x.shape[-1], dtype=x.dtype).roll(1, 0),
    lambda x: x.clamp(-0.5, 0.7),
    lambda x: x.clamp(max=1).exp(),
    lambda x: (x * x + 1).rsqrt(),
    lambda x: 1 - x**2 / 3,
    lambda x: x.masked_fill((x > 0.3) & (x != 1), 0.25),
    lambda x: x.detach() * x,
    lambda x: x.clone().mul_(0.5),
    lambda x: x - x.mean(0),
    lambda x: x.sum(-1, keepdim=True) / 4,
    lambda x: x.mean(1, keepdim=True),
    lambda x: x.amax(-1, keepdim=True),
    lambda x: x[:, -1:],
    lambda x: x[:, :, 0].unsqueeze(-1),
    lambda x: x.flatten(1).tanh().view(x.shape),
    lambda x: torch.cat([x[..., 1::2], x[..., ::2] * 2], -1),
    lambda x: x.transpose(1, 2).contiguous().transpose(1, 2) + 1,
]
_BINARY = [
    torch.add,
    torch.mul,
    torch.maximum,
    lambda a, b: torch.sub(a, b, alpha=0.5),
    lambda a, b: a / (b.abs() + 1),
    lambda a, b: torch.where(a > 0.1, a, b),
]


def _spread(index, like):
    return index.view(-1, 1, 1).expand(-1, *like.shape[1:])


_GATHERS = [
    lambda x, i: x[i],
    lambda x, i: x[i - len(x)],
    lambda x, i: x.index_select(0, i),
    lambda x, i: x.gather(0, _spread(i, x)),
]
_SCATTERS = [
    lambda base, i, x: base.index_add(0, i, x),
    lambda base, i, x: torch.zeros_like(base).index_add_(0, i, x, alpha=0.5),
    lambda base, i, x: base.new_zeros(base.shape).scatter_add_(0, _spread(i, x), x),
    lambda base, i, x: base.index_put((i,), x, accumulate=True),
    lambda base, i, x: base.index_reduce(0, i, x, "mean", include_self=False),
    lambda base, i, x: base.index_reduce(0, i, x, "amin"),
    lambda base, i, x: base.scatter_reduce(0, _spread(i, x), x, "amax", include_self=False),
    lambda base, i, x: base.scatter_reduce(0, _spread(i, x), x, "mean"),
    lambda base, i, x: base.scatter_reduce(0, _spread(i, x), x.sigmoid() + 0.5, "prod"),
]


def random_function(seed):
    """A function that passes values between nodes and edges, and `inputs(nodes, edges)` for it."""
    choose = random.Random(seed)
    row = choose.choice([(1, 16), (2, 24), (3, 7), (4, 33), (17, 2), (5, 130)])
    counts, steps = [2, 2], []  # of the values so far, on nodes and on edges
    for kind in [
        "gather",
        *choose.choices(["gather", "scatter", "unary", "unary", "binary"], k=9),
        "scatter",
    ]:
        side = {"gather": 1, "scatter": 0}.get(kind, choose.randrange(2))
        table = {"gather": _GATHERS, "scatter": _SCATTERS, "unary": _UNARY, "binary": _BINARY}[kind]
        places = [[max(choose.randrange(n) for _ in range(2)), choose.randrange(n)] for n in counts]
        steps.append((kind, side, choose.choice(table), places, choose.randrange(2)))
        counts[side] += 1
    extra = [choose.randrange(n) for n in counts]

    def function(x, scale, features, weights, edges):
        values = [[x, x * scale], [features, weights]]
        for kind, side, operator, places, end in steps:
            picked = [[values[k][place] for place in places[k]] for k in range(2)]
            if kind == "gather":
                result = operator(picked[0][0], edges[end])
            elif kind == "scatter":
                base, updates = (found[0].expand(-1, *row) for found in picked)
                result = operator(base.contiguous(), edges[end], updates)
            else:
                result = operator(*picked[side][: 1 + (kind == "binary")])
            values[side].append(result)
        return values[0][-1], values[0][extra[0]] + 1, (values[1][-1] * values[1][extra[1]]).sum(0)

    def inputs(nodes, edges):
        torch.manual_seed(seed)
        shapes = (nodes, *row), row[1:], (edges, *row), (edges, row[0], 1)
        floats = [torch.randn(x, dtype=torch.float64, requires_grad=True) for x in shapes]
        return *floats, torch.randint(nodes - 2, (2, edges))

    return function, inputs
