"""The back end on CUDA tensors, on the stand-in's GPUs."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from takeput import runtime
from tests.support.fusion import compiled, launches
from tests.takeput.backend.test_regions import EDGES, FUNCTIONS, INDICES, NODES, floats, ids


def attention(x, i, j):
    heads = x.view(-1, 4, 5)
    powers = (heads[i] * heads[j]).sum(-1, keepdim=True).div(5).exp()
    totals = powers.new_zeros(NODES, 4, 1).index_add(0, j, powers)
    return torch.zeros_like(heads).index_add(0, j, heads[i] * powers / totals[j])


def _between(name):
    def layer(x, i, j):
        messages = FUNCTIONS[name](x[i] - x[j] * 0.5)
        return messages.new_zeros(NODES, messages.shape[1]).index_add(0, j, messages)

    return layer, (NODES, 24), (EDGES,), (EDGES,)


CASES = {"attention": (attention, (NODES, 20), (EDGES,), (EDGES,))} | INDICES
CASES |= {name: _between(name) for name in FUNCTIONS}
MARKS = {"attention": (), "split and cat": pytest.mark.sample, "softplus": pytest.mark.sample}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=MARKS.get(x, pytest.mark.sweep)) for x in CASES]
)
def test_regions_run_on_a_gpu(gpus, name):
    torch.manual_seed(0)
    function, shape, *others = CASES[name]
    inputs = floats(*shape), *(ids(*x) if x else torch.tensor(0) for x in others)

    # PyTorch's CPU build has no backward engine for a GPU, so both passes are traced on the CPU.
    def both_passes(x, i, j):
        y = function(x, i, j)
        return y.detach(), *torch.autograd.grad(y.sin().sum(), x)

    traced = make_fx(both_passes)(*inputs)
    for node in traced.graph.nodes:
        if "device" in node.kwargs:
            node.update_kwarg("device", torch.device("cuda:0"))
    traced.recompile()
    with launches() as jobs:
        found = compiled(traced)(*(x.detach().to("cuda:0") for x in inputs))
    assert jobs and all(x.is_cuda for x in found)
    assert any(x.operator == "region" and x.target != "cpu" for x in runtime.kernels.loaded)
    for actual, expected in zip(found, both_passes(*inputs), strict=True):
        torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=2e-3 * expected.abs().max())
