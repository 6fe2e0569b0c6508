"""Small models that are mostly indexing, as their authors would write them in PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

import takeput

ROWS, WIDTH = 200_000, 64
Tensor = torch.Tensor


class Formula(nn.Module):
    """`forward(self, *inputs)`, on a module that holds the given layers and buffers."""

    def __init__(self, forward: Callable[..., Tensor], **members: Any) -> None:
        super().__init__()
        self._forward = forward
        for name, member in members.items():
            (self.register_buffer if isinstance(member, Tensor) else self.add_module)(name, member)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self._forward(self, *inputs)


@dataclass
class SmallModel:
    module: nn.Module
    inputs: tuple[Tensor, ...]
    dynamic_axes: tuple[int | None, ...]  # of each input, in the dynamic form
    has_state: bool = False  # ONNX has none
    array_call: Callable[..., Any] | None = None  # for a model of one operator


def _ids(*shape: int, below: int = ROWS) -> Tensor:
    return torch.randint(below, shape)


def _on_table(forward: Callable[..., Tensor], *inputs: Tensor) -> SmallModel:
    return SmallModel(Formula(forward, table=nn.Embedding(ROWS, WIDTH)), inputs, (0,) * len(inputs))


def _lookup(count: int) -> SmallModel:
    model = _on_table(lambda m, ids: m.table(ids), _ids(count))
    table = model.module.table.weight.detach().numpy()
    model.array_call = partial(takeput.take, table, axis=0, mode="strict")
    return model


def bag() -> SmallModel:
    module = Formula(lambda m, ids: m.bag(ids), bag=nn.EmbeddingBag(ROWS, WIDTH, mode="sum"))
    call = partial(takeput.embedding_bag, module.bag.weight.detach().numpy(), reduce="sum")
    return SmallModel(module, (_ids(2048, 20),), (0,), array_call=call)


def flattened_fields() -> SmallModel:
    return _on_table(lambda m, ids: m.table(ids).flatten(1), _ids(1024, 26))


def paged_cache() -> SmallModel:
    def forward(m: Any, slots: Tensor, keys: Tensor) -> Tensor:
        m.cache.view(-1, 8, 64)[slots] = keys
        return m.cache.view(-1, 8, 64)[slots]

    module = Formula(forward, cache=torch.zeros(512, 16, 8, 64))
    return SmallModel(module, (torch.randperm(8192)[:4], torch.randn(4, 8, 64)), (0, 0), True)


def layer_cache() -> SmallModel:
    def forward(m: Any, places: Tensor, keys: Tensor) -> Tensor:
        m.cache[2].index_copy_(1, places, keys)
        return m.cache[2].index_select(1, places)

    module = Formula(forward, cache=torch.zeros(4, 8, 2048, 64))
    return SmallModel(module, (torch.tensor([5, 6]), torch.randn(8, 2, 64)), (0, 1), True)


def topk() -> SmallModel:
    return SmallModel(Formula(lambda m, x: x.topk(10).indices), (torch.randn(16, 100_000),), (0,))


def decoding_step() -> SmallModel:
    def forward(m: Any, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return (query @ keys.transpose(-1, -2) / 8).softmax(-1) @ values

    inputs = tuple(torch.randn(1, 8, length, 64) for length in (1, 2048, 2048))
    return SmallModel(Formula(forward), inputs, (None, 2, 2))


def grid_sample() -> SmallModel:
    module = Formula(lambda m, image, grid: F.grid_sample(image, grid, align_corners=False))
    inputs = torch.randn(4, 16, 128, 128), torch.rand(4, 128, 128, 2) * 2.1 - 1.05
    return SmallModel(module, inputs, (0, 0))


def hashed_ids() -> SmallModel:
    return _on_table(lambda m, ids: m.table(ids * 31 % ROWS), _ids(16_384, below=2**40))


def transposed_ids() -> SmallModel:
    return _on_table(lambda m, ids: m.table(ids.T).sum(0), _ids(2048, 20))


def masked_mean() -> SmallModel:
    def forward(m: Any, ids: Tensor, mask: Tensor) -> Tensor:
        return (m.table(ids) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)

    return _on_table(forward, _ids(512, 50), (torch.rand(512, 50) < 0.7).float())


def joined_fields() -> SmallModel:
    def forward(m: Any, ids: Tensor) -> Tensor:
        return torch.cat([table(ids[:, k]) for k, table in enumerate(m.tables)], 1)

    tables = nn.ModuleList(nn.Embedding(ROWS // 4, WIDTH) for _ in range(4))
    return SmallModel(Formula(forward, tables=tables), (_ids(4096, 4, below=ROWS // 4),), (0,))


def normalised_rows() -> SmallModel:
    layers = {"table": nn.Embedding(30_000, 384), "norm": nn.LayerNorm(384)}
    module = Formula(lambda m, ids: m.norm(m.table(ids)), **layers)
    return SmallModel(module, (_ids(16, 128, below=30_000),), (0,))


def neighbour_sums() -> SmallModel:
    def forward(m: Any, x: Tensor, source: Tensor, target: Tensor) -> Tensor:
        return torch.zeros_like(x).scatter_add(0, target[:, None].expand(-1, WIDTH), x[source])

    edges = (_ids(100_000, below=10_000) for _ in range(2))
    return SmallModel(Formula(forward), (torch.randn(10_000, WIDTH), *edges), (0, 0, 0))


SMALL_MODELS: dict[str, Callable[[], SmallModel]] = {
    "four_ids": partial(_lookup, 4),
    "lookup": partial(_lookup, 16_384),
    **{
        make.__name__: make
        for make in (
            *(bag, flattened_fields, paged_cache, layer_cache, topk, decoding_step, grid_sample),
            *(hashed_ids, transposed_ids, masked_mean, joined_fields, normalised_rows),
            neighbour_sums,
        )
    },
}
