"""The two kinds of `te.Tensor` that definitions are made of."""

from collections.abc import Callable, Sequence

from tvm import te, tirx

from ..spec import Dim
from ..tir import Buffer, Code, Coords, Expr, collect, combine, constant, i64, identity


def compute(shape: Sequence[Dim], value: Callable[[Coords], Expr], name: str) -> te.Tensor:
    return te.compute([i64(dim) for dim in shape], lambda *coords: value(coords), name=name)


def full(shape: Sequence[Dim], number: float, dtype: str) -> te.Tensor:
    return compute(shape, lambda coords: constant(number, dtype), "full")


def reducer(combiner: str) -> Callable[..., Expr]:
    """As `te.sum`, with our arithmetic: integers wrap, and a NaN wins a min or max."""
    return te.comm_reducer(
        lambda old, new: combine(combiner, old, new), lambda dtype: identity(combiner, str(dtype))
    )


def extern(
    name: str, outputs: Sequence[tuple[Sequence[Dim], str]], write: Callable[..., None]
) -> list[te.Tensor]:
    """Returns the `outputs` that `write(code, *buffers)` fills. An unread one is scratch."""
    buffers = [
        tirx.decl_buffer([i64(dim) for dim in shape], dtype, name, layout=None)
        for shape, dtype in outputs
    ]
    code = Code()
    write(code, *buffers)
    body = code.result()
    # Deduplicate by hash, which is by identity, because `==` raises for 0-d tensors.
    inputs = list({hash(tensor): tensor for tensor in collect(body, te.Tensor)}.values())
    results = te.extern(
        [list(buffer.ty.shape) for buffer in buffers],
        inputs,
        lambda ins, outs: body,
        name=name,
        in_buffers=[_buffer_for(tensor) for tensor in inputs],
        out_buffers=buffers,
    )
    return results if isinstance(results, list) else [results]


def _buffer_for(tensor: te.Tensor) -> Buffer:
    return tirx.decl_buffer(tensor.shape, tensor.dtype, tensor.op.name, layout=None)
