"""Unchanged models under `torch.compile(backend="takeput")`, against eager PyTorch."""

import pytest
import torch
from torch import nn

from tests.support import families
from tests.support.fusion import assert_matches_eager, compiled, launches, saved_shapes
from tests.support.geometric import pyg
from tests.support.processes import run_python

sample, sweep = pytest.mark.sample, pytest.mark.sweep
NODES, EDGES, WIDTH = 40, 300, 24


def mlp(width):
    return nn.Sequential(nn.Linear(width, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))


# The layer, the shape of an edge's features, and whether only gathers and scatters see its edges.
LAYERS = {
    "GCN": (lambda: pyg.GCNConv(WIDTH, WIDTH), None, True),
    "SAGE max": (lambda: pyg.SAGEConv(WIDTH, WIDTH, aggr="max"), None, True),
    "GAT": (lambda: pyg.GATConv(WIDTH, 6, heads=4), None, True),
    "SAGE": (lambda: pyg.SAGEConv(WIDTH, WIDTH), None, True),
    "GIN": (lambda: pyg.GINConv(mlp(WIDTH), train_eps=True), None, True),
    "GraphConv, weighted min": (lambda: pyg.GraphConv(WIDTH, WIDTH, aggr="min"), (), True),
    "GATv2": (lambda: pyg.GATv2Conv(WIDTH, 8, heads=3), None, True),
    "GAT, dropout": (lambda: pyg.GATConv(WIDTH, WIDTH, dropout=0.3), None, True),
    "ResGated": (lambda: pyg.ResGatedGraphConv(WIDTH, WIDTH), None, True),
    "APPNP": (lambda: pyg.APPNP(K=2, alpha=0.1), (), True),
    "GINE": (lambda: pyg.GINEConv(mlp(WIDTH)), (WIDTH,), False),
    "Transformer": (lambda: pyg.TransformerConv(WIDTH, 8, heads=3, edge_dim=5), (5,), False),
    "EdgeConv": (lambda: pyg.EdgeConv(mlp(2 * WIDTH)), None, False),
    "CGConv": (lambda: pyg.CGConv(WIDTH, 5), (5,), False),
    "GEN": (lambda: pyg.GENConv(WIDTH, WIDTH, learn_t=True, norm="layer"), (WIDTH,), False),
}


def layer_inputs(features):
    x = torch.randn(NODES, WIDTH, requires_grad=True)
    on_edges = [] if features is None else [torch.rand(EDGES, *features, requires_grad=True)]
    return x, torch.randint(NODES - 2, (2, EDGES)), *on_edges


@pytest.mark.parametrize(
    "name", [x if k < 2 else pytest.param(x, marks=sample) for k, x in enumerate(LAYERS)]
)
def test_pyg_layers(name):
    torch.manual_seed(0)
    make, features, fuses_all = LAYERS[name]
    layer, inputs = make(), layer_inputs(features)
    ours = compiled(layer)
    programs = assert_matches_eager(layer, ours, *inputs)
    assert any(program.grouping for program in programs)
    if fuses_all:
        on_edges = [x for x in saved_shapes(ours, *inputs) if x and x[0] >= EDGES - 20]
        assert all(x[1:].numel() < WIDTH for x in on_edges)


@sweep
@pytest.mark.parametrize("name", ["GCN", "GAT"])
@pytest.mark.parametrize("arguments", [{"dynamic": True}, {"fullgraph": True}], ids=str)
def test_self_loops_in_any_mode(name, arguments):
    torch.manual_seed(0)
    layer, inputs = LAYERS[name][0](), layer_inputs(None)
    ours = compiled(layer, **arguments)
    assert assert_matches_eager(layer, ours, *inputs)
    with torch.inference_mode(), launches() as programs:
        torch.testing.assert_close(ours(*inputs), layer(*inputs))
    assert programs


@sweep
def test_a_pyg_layer_under_autocast():
    torch.manual_seed(0)
    layer, inputs = LAYERS["GAT"][0](), layer_inputs(None)
    cast = torch.autocast("cpu", torch.bfloat16)
    assert assert_matches_eager(cast(layer.forward), cast(compiled(layer)), *inputs, tolerance=0.03)


class Experts(nn.Module):
    """Tokens are sorted by expert, and their weighted results added back."""

    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(WIDTH, 3), nn.ModuleList(mlp(WIDTH) for _ in range(3))

    def forward(self, x):
        shares, chosen = self.gate(x).softmax(-1).topk(2)
        order = chosen.flatten().argsort(stable=True)
        parts = x[order // 2].split(chosen.flatten().bincount(minlength=3).tolist())
        rows = torch.cat([expert(part) for expert, part in zip(self.experts, parts, strict=True)])
        return x.index_add(0, order // 2, rows * shares.flatten()[order, None])


@sample
def test_a_mixture_of_experts():
    torch.manual_seed(0)
    model, x = Experts(), torch.randn(50, WIDTH, requires_grad=True)
    assert any(program.grouping for program in assert_matches_eager(model, compiled(model), x))


@pytest.mark.parametrize(
    "name",
    [
        *(pytest.param(x, marks=sample) for x in ("dlrm", "llama", "experts_by_index_add")),
        *(
            pytest.param(x, marks=sweep)
            for x in ("schnet", "global_pools", "roberta", "t5", "swin")
        ),
    ],
)
def test_other_families(name):
    family = families.build(name)
    ours = compiled(family.model.requires_grad_())
    for size in (0, 1):
        assert_matches_eager(family.model, ours, *family.inputs(size))


@sample
def test_the_example_learns_as_eager_does():
    from examples import train_gcn  # only once PyG has been imported

    torch.compiler.reset()
    with launches() as programs:
        ours, eager = torch.tensor(train_gcn.main(steps=16, most_nodes=200)).t()
    assert programs and ours[-1] < ours[0] / 2
    torch.testing.assert_close(ours, eager, rtol=1e-3, atol=1e-4)


@sample
def test_a_script_finds_the_back_end_and_keeps_one_pool_of_threads():
    script = """
import os, pathlib, sys, torch
assert "takeput" not in sys.modules
def total(x, edges):
    return torch.zeros_like(x).index_add(0, edges[1], x[edges[0]])
inputs = torch.randn(5000, 32), torch.randint(5000, (2, 90_000))
ours, expected = torch.compile(total, backend="takeput"), total(*inputs).numpy()
assert (ours(*inputs).numpy() == expected).all()
assert sys.modules["takeput.runtime"].kernels.loaded
print([x.read_text() for x in pathlib.Path("/proc/self/task").glob("*/comm")])
if not os.fork():
    torch.set_num_threads(1)  # as a DataLoader does, or PyTorch itself would hang
    os._exit(int((ours(*inputs).numpy() != expected).any()))
assert not os.wait()[1]
"""
    assert "takeput" not in run_python(script, TVM_NUM_THREADS="2")
