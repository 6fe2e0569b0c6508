"""A GraphSAGE layer at the size of ogbn-arxiv, on a random graph.

The gather and the index_add compile into one kernel, which never writes out the messages.
"""

import torch

import takeput

NODES, EDGES, FEATURES, HIDDEN = 169_343, 1_166_243, 128, 256


class GraphSage(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.own = torch.nn.Linear(FEATURES, HIDDEN)
        self.neighbours = torch.nn.Linear(FEATURES, HIDDEN, bias=False)

    def forward(self, x: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
        source, target = edges[0], edges[1]
        total = torch.zeros_like(x).index_add_(0, target, x.index_select(0, source))
        degree = x.new_zeros(x.shape[0]).index_add_(0, target, x.new_ones(target.shape[0]))
        return torch.relu(self.own(x) + self.neighbours(total / degree.clamp(min=1)[:, None]))


def prepare(nodes: int = NODES, edges: int = EDGES) -> tuple:
    """The compiled model, the PyTorch one, and inputs for both."""
    torch.manual_seed(0)
    layer = GraphSage().eval().requires_grad_(False)
    inputs = torch.randn(nodes, FEATURES), torch.randint(nodes, (2, edges))
    dynamic = {0: torch.export.Dim("nodes")}, {1: torch.export.Dim("edges")}
    return (
        takeput.compile(torch.export.export(layer, inputs, dynamic_shapes=dynamic)),
        layer,
        inputs,
    )


if __name__ == "__main__":
    compiled, reference, inputs = prepare()
    torch.testing.assert_close(compiled(*inputs), reference(*inputs), rtol=1e-4, atol=1e-4)
    print(f"GraphSAGE on {NODES:,} nodes and {EDGES:,} edges matches PyTorch")
