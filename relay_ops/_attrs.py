"""The attributes that our calls carry.

Saved modules hold these by type key and field name: add fields with defaults, and rename nothing.
"""

from typing import Any

from tvm.ir import Attrs
from tvm_ffi.dataclasses import py_class


@py_class("takeput.TakeAttrs", structural_eq="tree")
class TakeAttrs(Attrs):
    """Of take, take_along_axis, gather_elements and gather_nd."""

    axis: int | None = None
    mode: str = "clip"
    batch_dims: int = 0
    fill_value: Any = 0


@py_class("takeput.WriteAttrs", structural_eq="tree")
class WriteAttrs(Attrs):
    """Attributes of put, the index_* family and the scatters. Each reads those in its signature."""

    mode: str = "raise"
    axis: int = 0
    accumulate: bool = False
    reduce: str = ""
    reduction: str = ""
    include_self: bool = True


@py_class("takeput.BagAttrs", structural_eq="tree")
class BagAttrs(Attrs):
    reduce: str = "sum"
    mode: str = "raise"
    has_offsets: bool = False
    has_weights: bool = False
    padding_idx: int | None = None
    include_last_offset: bool = False
    keep_dtype: bool = True  # a module that was saved without this field keeps the dtype


@py_class("takeput.KeyAttrs", structural_eq="tree")
class KeyAttrs(Attrs):
    """Attributes of index and index_put. `form` is the key's text, with `_` for each argument."""

    form: str = ""
    accumulate: bool = False


@py_class("takeput.CallAttrs", structural_eq="tree")
class CallAttrs(Attrs):
    """Attributes of every other operator. `absent` lists the positions of omitted operands."""

    values: dict[str, Any]
    absent: list[int]
