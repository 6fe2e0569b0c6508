"""Lets elementwise work that stays with PyTorch overwrite the matrix product that only it reads."""

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

aten = torch.ops.aten
_PRODUCTS = aten.mm.default, aten.addmm.default  # their results share memory with nothing
_IN_PLACE = {aten.relu.default: aten.relu_.default, aten.add.Tensor: aten.add_.Tensor}
OVERWRITING = *_IN_PLACE, aten.threshold_backward.default


def overwrite_products(graph: Graph) -> None:
    for node in graph.nodes:
        if node.target in _IN_PLACE and _may_overwrite(node):
            node.target = _IN_PLACE[node.target]
        elif node.target is aten.threshold_backward.default and _may_overwrite(node):
            node.target = aten.threshold_backward.grad_input
            node.update_kwarg("grad_input", node.args[0])


def _may_overwrite(node: Node) -> bool:
    source = node.args[0]
    if not isinstance(source, Node) or source.target not in _PRODUCTS or len(source.users) > 1:
        return False
    old, new = source.meta["val"], node.meta["val"]
    same_layout = sym_eq((*old.shape, *old.stride()), (*new.shape, *new.stride()))
    return old.dtype is new.dtype and statically_known_true(same_layout)
