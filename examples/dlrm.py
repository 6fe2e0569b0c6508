"""A DLRM-style recommender with random weights: embedding bags, their interactions, and MLPs."""

import torch
from torch import nn

import takeput

TABLES, ROWS, WIDTH, DENSE, BATCH, BAG = 8, 200_000, 64, 13, 2_048, 20


class Recommender(nn.Module):
    def __init__(self, rows: int) -> None:
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(rows, WIDTH, mode="sum") for _ in range(TABLES))
        self.bottom = nn.Sequential(
            nn.Linear(DENSE, 128), nn.ReLU(), nn.Linear(128, WIDTH), nn.ReLU()
        )
        self.register_buffer("pairs", torch.triu_indices(TABLES + 1, TABLES + 1, 1))
        features = WIDTH + self.pairs.shape[1]
        self.top = nn.Sequential(
            nn.Linear(features, 128), nn.ReLU(), nn.Linear(128, 1), nn.Sigmoid()
        )

    def forward(
        self, dense: torch.Tensor, ids: torch.Tensor, offsets: torch.Tensor
    ) -> torch.Tensor:
        bottom = self.bottom(dense)
        vectors = torch.stack(
            [bottom, *(bag(ids[k], offsets[k]) for k, bag in enumerate(self.bags))], 1
        )
        products = vectors @ vectors.transpose(1, 2)
        return self.top(torch.cat([bottom, products[:, self.pairs[0], self.pairs[1]]], 1))


def prepare(rows: int = ROWS, batch: int = BATCH) -> tuple:
    """The compiled model, the PyTorch one, and inputs for both. Bags vary in length."""
    torch.manual_seed(0)
    model = Recommender(rows).eval().requires_grad_(False)
    for bag in model.bags:
        bag.weight *= 0.05
    offsets = torch.randint(batch * BAG, (TABLES, batch)).sort().values
    offsets[:, 0] = 0
    inputs = torch.randn(batch, DENSE), torch.randint(rows, (TABLES, batch * BAG)), offsets
    samples, lookups = torch.export.Dim("batch"), torch.export.Dim("lookups")
    program = torch.export.export(
        model, inputs, dynamic_shapes=({0: samples}, {1: lookups}, {1: samples})
    )
    return takeput.compile(program), model, inputs


if __name__ == "__main__":
    compiled, reference, inputs = prepare()
    torch.testing.assert_close(compiled(*inputs), reference(*inputs), rtol=1e-4, atol=1e-4)
    print(f"The recommender matches PyTorch on {BATCH:,} samples")
