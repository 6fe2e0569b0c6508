"""PyG, also beside a PyTorch that has no `torch.jit.script`, which PyG calls as it is imported."""

from unittest import mock

import torch

with mock.patch.object(torch.jit, "script", getattr(torch.jit, "script", lambda x: x), create=True):
    import torch_geometric.nn as pyg
    from torch_geometric import EdgeIndex

__all__ = ["EdgeIndex", "pyg"]
