"""Networks on graphs and tables, written as their users write them, each with its data and loss."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import pi

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric import nn as pyg
from torch_geometric.utils import to_torch_csr_tensor

Forward = Callable[..., Tensor]
_WIDTH, _EDGE_WIDTH, _RADIAL, _CUTOFF = 64, 16, 20, 5.0
_NODES, _EDGES = 20_000, 300_000


def _mean_square(forward: Forward, *inputs: Tensor) -> Tensor:
    return forward(*inputs).square().mean()


@dataclass
class Task:
    model: nn.Module
    inputs: tuple[Tensor, ...]
    loss: Callable[..., Tensor] = _mean_square  # of the model's forward function and the inputs
    csr_inputs: tuple[Tensor, ...] | None = None  # for PyG's path on a sparse adjacency
    has_second_derivative: bool = False  # which Inductor lacks


def _edges(nodes: int, count: int) -> Tensor:
    pairs = torch.randint(nodes * nodes, (count,)).unique()
    pairs = pairs[torch.randperm(len(pairs))]
    return torch.stack([pairs // nodes, pairs % nodes])


def _graph(scale: float) -> tuple[Tensor, Tensor]:
    nodes = int(_NODES * scale)
    return torch.randn(nodes, _WIDTH), _edges(nodes, int(_EDGES * scale))


def _mlp(*widths: int, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    layers = [x for pair in zip(widths, widths[1:]) for x in (nn.Linear(*pair), activation())]  # noqa: B905, RUF007
    return nn.Sequential(*layers[:-1])


def _summed(messages: Tensor, targets: Tensor, count: int) -> Tensor:
    return messages.new_zeros(count, *messages.shape[1:]).index_add_(0, targets, messages)


def _classifier(make: Callable[..., nn.Module], scale: float) -> Task:
    width, nodes = 96, int(40_000 * scale)
    model, x = make(width, width, num_layers=2), torch.randn(nodes, width)
    labels, edges = torch.randint(width, (nodes,)), _edges(nodes, int(nodes * 12.5))
    return Task(
        model,
        (x, edges),
        lambda forward, *inputs: functional.cross_entropy(forward(*inputs), labels),
        (x, to_torch_csr_tensor(edges.flip(0), size=(nodes, nodes))),
    )


class _AfterEncoder(nn.Module):
    """The layer's input then needs a gradient, as it does inside a network."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.encoder, self.layer = nn.Linear(_WIDTH, _WIDTH), layer

    def forward(self, x: Tensor, *others: Tensor) -> Tensor:
        return self.layer(self.encoder(x), *others)


def _layer(make: Callable[[], nn.Module], edge_width: int, scale: float) -> Task:
    x, edges = _graph(scale)
    features = [torch.randn(edges.shape[1], edge_width)] if edge_width else []
    return Task(_AfterEncoder(make()), (x, edges, *features))


def _pna() -> nn.Module:
    aggregators, scalers = ["mean", "min", "max", "std"], ["identity", "amplification"]
    degrees = torch.zeros(16).index_fill(0, torch.tensor(_EDGES // _NODES), 1)
    return pyg.PNAConv(_WIDTH, _WIDTH, aggregators, scalers, degrees)


class MeshBlock(nn.Module):
    """A processor block of MeshGraphNets."""

    def __init__(self) -> None:
        super().__init__()
        self.on_edges = nn.Sequential(_mlp(3 * _WIDTH, _WIDTH, _WIDTH), nn.LayerNorm(_WIDTH))
        self.on_nodes = nn.Sequential(_mlp(2 * _WIDTH, _WIDTH, _WIDTH), nn.LayerNorm(_WIDTH))

    def forward(self, x: Tensor, edges: Tensor, features: Tensor) -> Tensor:
        source, target = edges
        features = features + self.on_edges(torch.cat([x[source], x[target], features], -1))
        return x + self.on_nodes(torch.cat([x, _summed(features, target, len(x))], -1))


class Egnn(nn.Module):
    """An E(n)-equivariant layer, which updates features and positions."""

    def __init__(self) -> None:
        super().__init__()
        mlp = partial(_mlp, activation=nn.SiLU)
        self.on_edges = nn.Sequential(mlp(2 * _WIDTH + 1, _WIDTH, _WIDTH), nn.SiLU())
        self.on_nodes, self.step = mlp(2 * _WIDTH, _WIDTH, _WIDTH), mlp(_WIDTH, _WIDTH, 1)

    def forward(self, x: Tensor, edges: Tensor, positions: Tensor) -> Tensor:
        source, target = edges
        offsets = positions[target] - positions[source]
        squares = offsets.square().sum(1, keepdim=True)
        messages = self.on_edges(torch.cat([x[target], x[source], squares], 1))
        positions = positions + _summed(offsets * self.step(messages), target, len(x))
        x = x + self.on_nodes(torch.cat([x, _summed(messages, target, len(x))], 1))
        return torch.cat([x, positions], 1)


def _egnn(scale: float) -> Task:
    x, edges = _graph(scale)
    return Task(_AfterEncoder(Egnn()), (x, edges, torch.randn(len(x), 3)))


def _batched_sage(scale: float) -> Task:
    x, edges = _graph(scale / 4)
    return Task(_AfterEncoder(pyg.SAGEConv(_WIDTH, _WIDTH)), (torch.randn(4, *x.shape), edges))


def _triples(scale: float, count: int) -> tuple[int, Tensor, Tensor]:
    nodes, count = int(_NODES * scale), int(count * scale)
    return nodes, torch.randint(nodes, (count,)), torch.randint(200, (count,))


def _transe(scale: float) -> Task:
    nodes, heads, relations = _triples(scale, _EDGES)
    return Task(
        pyg.TransE(nodes, 200, _WIDTH), (heads, relations, torch.randint_like(heads, nodes))
    )


class DistMult(nn.Module):
    """Scores each head and relation against its own K tails."""

    def __init__(self, nodes: int) -> None:
        super().__init__()
        self.nodes, self.relations = nn.Embedding(nodes, _WIDTH), nn.Embedding(200, _WIDTH)

    def forward(self, heads: Tensor, relations: Tensor, tails: Tensor) -> Tensor:
        query = self.nodes(heads) * self.relations(relations)
        return (query[:, None] * self.nodes(tails)).sum(-1)


def _distmult(scale: float) -> Task:
    nodes, heads, relations = _triples(scale, _EDGES // 64)
    return Task(DistMult(nodes), (heads, relations, torch.randint(nodes, (len(heads), 64))))


class _Potential(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(10, _WIDTH)
        self.readout = _mlp(_WIDTH, _WIDTH // 2, 1, activation=nn.SiLU)

    def geometry(self, positions: Tensor, edges: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each pair's offset, distance and cutoff."""
        offsets = positions[edges[0]] - positions[edges[1]]
        distances = offsets.norm(dim=-1, keepdim=True)
        return offsets, distances, 0.5 * (torch.cos(distances * (pi / _CUTOFF)) + 1)


class SchNet(_Potential):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("centres", torch.linspace(0, _CUTOFF, _RADIAL))
        self.filters = _mlp(_RADIAL, _WIDTH, _WIDTH, activation=nn.Softplus)
        self.before = nn.Linear(_WIDTH, _WIDTH, bias=False)
        self.after = _mlp(_WIDTH, _WIDTH, _WIDTH, activation=nn.Softplus)

    def forward(self, positions: Tensor, kinds: Tensor, edges: Tensor) -> Tensor:
        _, distances, cutoff = self.geometry(positions, edges)
        filters = self.filters(torch.exp(-7.2 * (distances - self.centres) ** 2)) * cutoff
        x = self.embed(kinds)
        x = x + self.after(_summed(self.before(x)[edges[0]] * filters, edges[1], len(x)))
        return self.readout(x).sum()


class Painn(_Potential):
    """One message block, on scalar and vector features, and a read-out of both."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("frequencies", torch.arange(1, _RADIAL + 1) * (pi / _CUTOFF))
        self.filters = nn.Linear(_RADIAL, 3 * _WIDTH)
        self.scalars = _mlp(_WIDTH, _WIDTH, 3 * _WIDTH, activation=nn.SiLU)
        self.vectors = nn.Embedding(10, 3 * _WIDTH)

    def forward(self, positions: Tensor, kinds: Tensor, edges: Tensor) -> Tensor:
        (source, target), s, v = edges, self.embed(kinds), self.vectors(kinds).view(-1, 3, _WIDTH)
        offsets, distances, cutoff = self.geometry(positions, edges)
        filters = self.filters(torch.sin(distances * self.frequencies) / distances) * cutoff
        to_s, along_v, along_offset = (self.scalars(s)[source] * filters).split(_WIDTH, -1)
        to_v = (
            v[source] * along_v[:, None] + along_offset[:, None] * (offsets / distances)[..., None]
        )
        s, v = s + _summed(to_s, target, len(s)), v + _summed(to_v, target, len(s))
        return self.readout(s + (v.square().sum(1) + 1e-8).sqrt()).sum()


def _force_loss(forward: Forward, positions: Tensor, *others: Tensor) -> Tensor:
    positions = positions.detach().requires_grad_()
    energy = forward(positions, *others)
    (gradient,) = torch.autograd.grad(energy, positions, create_graph=True)
    return gradient.square().mean() + (energy / len(positions)) ** 2


def _on_forces(make: Callable[[], nn.Module], scale: float) -> Task:
    x, edges = _graph(scale)
    inputs = torch.rand(len(x), 3) * 3, torch.randint(10, (len(x),)), edges[:, edges[0] != edges[1]]
    return Task(make(), inputs, _force_loss, has_second_derivative=True)


class Dlrm(nn.Module):
    def __init__(self, tables: int, rows: int) -> None:
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(rows, _WIDTH, mode="sum") for _ in range(tables))
        self.bottom, self.top = _mlp(13, 128, _WIDTH), _mlp((tables + 1) ** 2 + _WIDTH, 256, 1)

    def forward(self, dense: Tensor, ids: Tensor, offsets: Tensor) -> Tensor:
        x = self.bottom(dense)
        fields = torch.stack([x, *(bag(ids[k], offsets) for k, bag in enumerate(self.bags))], 1)
        return self.top(torch.cat([x, (fields @ fields.mT).flatten(1) / _WIDTH], 1))


def _dlrm(scale: float) -> Task:
    tables, rows, batch, members = 8, int(_NODES * scale), int(2048 * scale), 20
    ids = torch.randint(rows, (tables, batch * members))
    return Task(Dlrm(tables, rows), (torch.randn(batch, 13), ids, torch.arange(batch) * members))


# Each takes the factor by which its graph is grown.
CLASSIFIERS: dict[str, Callable[[float], Task]] = {
    "GCN": partial(_classifier, pyg.GCN),
    "GraphSAGE": partial(_classifier, pyg.GraphSAGE),
    "GAT": partial(_classifier, partial(pyg.GAT, heads=4)),
    "GIN": partial(_classifier, pyg.GIN),
}
OTHERS: dict[str, Callable[[float], Task]] = {
    "EdgeConv": partial(_layer, lambda: pyg.EdgeConv(_mlp(2 * _WIDTH, _WIDTH, _WIDTH)), 0),
    "CGConv": partial(_layer, lambda: pyg.CGConv(_WIDTH, _EDGE_WIDTH), _EDGE_WIDTH),
    "MeshGraphNet": partial(_layer, MeshBlock, _WIDTH),
    "EGNN": _egnn,
    "PNA": partial(_layer, _pna, 0),
    "TransE": _transe,
    "DistMult": _distmult,
    "SAGE-batched": _batched_sage,
    "PaiNN": partial(_on_forces, Painn),
    "SchNet": partial(_on_forces, SchNet),
    "DLRM": _dlrm,
}
