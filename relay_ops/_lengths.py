"""Lengths that are known only at run time."""

from collections.abc import Sequence

import numpy as np
from tvm import relax, te

from topi import compute
from topi.spec import Dim
from topi.tir import variable

from ._kernels import Pattern, emit_helper, kernel_call
from ._nodes import Builder, Node, has_shape


def shaped(builder: Builder, node: Node) -> Node:
    """Returns `node`, with a new symbol for each length if only its rank was known."""
    if not isinstance(node.ty, relax.TensorType) or has_shape(node):
        return node
    lengths = [variable("length") for _ in range(node.ty.ndim)]
    return builder.match_cast(node, relax.TensorType(lengths, node.ty.dtype, node.ty.vdevice))


def sized_by(builder: Builder, lengths: Node) -> Node:
    """Returns an empty tensor whose symbolic shape is the int64 vector `lengths`, which ends in 0.

    A kernel that uses those lengths must take this tensor: FuseOps orders bindings by their data,
    and would otherwise move the kernel ahead of the binding that defines them.
    """
    shape = [variable("count") for _ in range(int(lengths.ty.shape[0]) - 1)]
    empty, values = relax.const(np.zeros(0, np.int8), "int8"), relax.op.tensor_to_shape(lengths)
    loose = relax.TensorType(ndim=len(shape) + 1, dtype="int8")
    view = builder.emit(relax.call_pure_packed("vm.builtin.reshape", empty, values, ty_args=loose))
    return builder.match_cast(view, relax.TensorType([*shape, 0], "int8"))


def lengths_of(builder: Builder, vector: Node) -> list[Dim]:
    """Returns a symbol for each entry of an integer vector. A kernel refuses negative ones."""
    checked = emit_helper(builder, compute.as_lengths, vector)
    return list(sized_by(builder, checked).ty.shape.values)[:-1]


def conformed(builder: Builder, node: Node, shape: Sequence[Dim]) -> Node:
    """Returns `node` with the lengths `shape`, through a kernel that checks them.

    A match_cast cannot do this: one from `min(n, 512)` to `n` would crash TVM.
    """
    return builder.emit(
        kernel_call(builder, "conform", Pattern.INJECTIVE, compute.conform, node, list(shape))
    )


def true_positions(builder: Builder, mask: Node) -> Node:
    """Returns the flat positions of a mask's true elements."""

    def mask_positions(mask: te.Tensor, starts: te.Tensor, sized: te.Tensor) -> te.Tensor:
        return compute.mask_positions(mask, starts, sized.shape[0])

    starts = emit_helper(builder, compute.mask_starts, mask)
    sized = sized_by(builder, emit_helper(builder, compute.mask_total, starts))
    return emit_helper(builder, mask_positions, mask, starts, sized)
