"""Changes to the parameters of a PrimFunc."""

from collections.abc import Sequence
from typing import Any

from tvm import tirx

from topi.tir import Buffer, Expr, dtype_of, equal, substitute, uses

from ._accesses import item_bytes
from ._parse import UnknownFormError, parse
from ._stages import Map


def with_element_alignment(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Declares each buffer parameter as aligned only to its element size.

    TVM assumes 64-byte alignment by default, and vector code then crashes on ordinary arrays.
    """
    return with_params(func, {x: redeclare(x) for x in func.params if tirx.is_buffer_var(x)})


def with_params(func: tirx.PrimFunc, replacements: dict[Buffer, Buffer]) -> tirx.PrimFunc:
    params = [replacements.get(param, param) for param in func.params]
    return tirx.PrimFunc(params, substitute(func.body, replacements), func.ret_type, func.attrs)


def redeclare(
    buffer: Buffer, strides: Sequence[Expr] | None = None, dtype: str | None = None
) -> Buffer:
    return tirx.decl_buffer(
        buffer.ty.shape,
        dtype or dtype_of(buffer),
        buffer.name,
        strides=buffer.ty.strides if strides is None else strides,
        elem_offset=buffer.ty.elem_offset,
        data_alignment=item_bytes(buffer),
        layout=None,
    )


def in_place(func: tirx.PrimFunc, param: Buffer) -> tirx.PrimFunc | None:
    """Returns `func` rewritten to update `param` in place, without its output parameter.

    Returns None unless the only use of `param` is to copy it to the output.
    """
    *inputs, output = func.params
    try:
        stages, _ = parse(func)
    except UnknownFormError:
        return None
    readers: list[Any] = [s for s in stages if uses(s.parts(), param)]
    if len(readers) != 1 or not isinstance(readers[0], Map):
        return None
    copy = readers[0]
    if not copy.target.source.same_as(output) or not equal(param.ty.shape, output.ty.shape):
        return None
    if not equal(substitute(copy.value, {param: output}), copy.target):
        return None
    return tirx.PrimFunc(inputs, substitute(func.body, {output: param}), func.ret_type, func.attrs)
