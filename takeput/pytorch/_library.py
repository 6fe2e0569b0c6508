"""`torch.ops.takeput`: each description, registered with PyTorch's dispatcher."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import torch

from topi.spec import Operator

from ..arrays import checked, run_unrecorded, true_positions
from . import _batching, _onnx, private
from ._autograd import Tracking, attacher
from ._schemas import SAFE_DEFAULTS, SCHEMAS, Schema
from ._tracing import needs_derivative
from ._types import autocast

_library = torch.library.Library("takeput", "DEF")
_AUTOCAST_KEYS = "AutocastCPU", "AutocastCUDA"
# A call that checks indices or offsets waits for its stream, which a CUDA graph cannot capture. A
# tag cannot depend on the mode, so calls that never wait are tagged `cudagraph_unsafe` too.
_TAGS = torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout, torch.Tag.cudagraph_unsafe


def call(
    operator: Operator, operands: Sequence[Any], attributes: Sequence[Any], deterministic: bool
) -> Any:
    schema = SCHEMAS[operator.name]
    arguments = schema.join(operands, attributes)
    return schema.unlisted(schema.op(*arguments, deterministic=bool(deterministic)))


def _kernel(schema: Schema, *arguments: Any, deterministic: bool = False) -> Any:
    with torch.no_grad():
        result = run_unrecorded(schema.operator, *schema.split(arguments), None, deterministic)
    return schema.listed(result)


def _kernel_in_place(schema: Schema, *arguments: Any, deterministic: bool = False) -> torch.Tensor:
    (data, *others), attributes = schema.split(arguments)
    with torch.no_grad():
        # A compiler may turn a write into an in-place one even if another operand aliases the data.
        others = [x.clone() if _aliases(x, data) else x for x in others]
        return run_unrecorded(schema.operator, (data, *others), attributes, data, deterministic)


def _aliases(operand: object, data: torch.Tensor) -> bool:
    return isinstance(operand, torch.Tensor) and private.is_alias_of(operand, data)


def _fake(schema: Schema, *arguments: Any, deterministic: bool = False) -> Any:
    plan = checked(schema.operator, *schema.split(arguments)).plan
    results = [arguments[0].new_empty(x.shape, dtype=getattr(torch, x.dtype)) for x in plan.results]
    return results if schema.gives_list else results[0]


def _fake_in_place(schema: Schema, *arguments: Any, deterministic: bool = False) -> torch.Tensor:
    _fake(schema, *arguments)
    return arguments[0]


def _autograd(schema: Schema, *arguments: Any, deterministic: bool = False) -> Any:
    operator, (operands, attributes) = schema.operator, schema.split(arguments)
    if private.is_exporting_onnx():
        return schema.listed(_onnx.in_aten(checked(operator, operands, attributes)))
    with private.below_autograd():
        result = schema.op(*arguments, deterministic=deterministic)
    if schema.gives_list or not needs_derivative(operands):
        return result
    tracking = Tracking.of(operator, operands, attributes, deterministic)
    attach = attacher(tracking, both_modes=True, under_transform=private.are_transforms_active())
    return attach(operands, result)


def _in_place_by_copy(schema: Schema, *arguments: Any, deterministic: bool = False) -> torch.Tensor:
    """Writes in place by computing a new tensor and copying it back, as all transforms allow."""
    data, *others = arguments
    # The derivative may save the data, which is about to be overwritten.
    before = data.clone() if needs_derivative(schema.split(arguments)[0]) else data
    return data.copy_(schema.op(before, *others, deterministic=deterministic))


def _autograd_in_place(
    schema: Schema, *arguments: Any, deterministic: bool = False
) -> torch.Tensor:
    if private.is_exporting_onnx() or needs_derivative(schema.split(arguments)[0]):
        return _in_place_by_copy(schema, *arguments, deterministic=deterministic)
    with private.below_autograd():
        return schema.op_in_place(*arguments, deterministic=deterministic)


def _autocast(schema: Schema, *arguments: Any, deterministic: bool = False) -> Any:
    operands, attributes = schema.split(arguments)
    promoted = schema.join(autocast(schema.operator, operands, keep_data=False), attributes)
    with private.below_autocast():
        return schema.op(*promoted, deterministic=deterministic)


def _define(signature: str, kernel: Any, fake: Any, autograd: Any) -> str:
    name: str = _library.define(signature, tags=_TAGS)
    for device in ("CPU", "CUDA"):
        _library.impl(name, kernel, device)
    _library.impl(name, autograd, "Autograd")
    torch.library.register_fake(f"takeput::{name}", fake, lib=_library)
    return name


def _register(schema: Schema) -> None:
    if schema.operator.name in SAFE_DEFAULTS:  # first, since PyTorch picks the first match
        _register_safe_overload(schema)
    name = _define(schema.text(), *(partial(x, schema) for x in (_kernel, _fake, _autograd)))
    for key in _AUTOCAST_KEYS:
        _library.impl(name, partial(_autocast, schema), key)
    if rule := _batching.RULES.get(schema.operator):
        torch.library.register_vmap(schema.op, partial(rule, schema), lib=_library)
    else:
        _library.impl(name, partial(_batching.decomposed, schema), "FuncTorchBatched")
    _library.impl(name, partial(_batching.batched_for_autograd, schema), "Batched")
    if schema.can_update:
        in_place = (
            partial(x, schema) for x in (_kernel_in_place, _fake_in_place, _autograd_in_place)
        )
        name = _define(schema.text(in_place=True), *in_place)
        _library.impl(name, partial(_in_place_by_copy, schema), "FuncTorchBatched")
        _library.impl(name, partial(_in_place_by_copy, schema), "Functionalize")


def _register_safe_overload(schema: Schema) -> None:
    """Registers an overload that has the public function's defaults and calls `default`."""
    defaults = SAFE_DEFAULTS[schema.operator.name]

    def forward(*arguments: Any, **options: Any) -> Any:
        given = dict(zip(schema.operator.signature.parameters, arguments, strict=False))
        return schema.op(**defaults | given | options)

    _library.define(schema.text(safe=True), tags=_TAGS)
    for key in ("CompositeImplicitAutograd", "FuncTorchBatched", "Batched"):
        _library.impl(f"{schema.operator.name}.safe", forward, key)


def _fake_positions(mask: torch.Tensor) -> torch.Tensor:
    return mask.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


def _positions_for_autograd(mask: torch.Tensor) -> torch.Tensor:
    if private.is_exporting_onnx():
        return mask.reshape(-1).nonzero().reshape(-1)
    with private.below_autograd():
        return torch.ops.takeput.true_positions(mask)


def _refuse_batched_mask(*_: Any) -> NoReturn:
    raise RuntimeError("vmap cannot batch a boolean mask, as its count may differ in each batch")


for _schema in SCHEMAS.values():
    _register(_schema)
_define(
    "true_positions(Tensor mask) -> Tensor",
    true_positions,
    _fake_positions,
    _positions_for_autograd,
)
torch.library.register_vmap("takeput::true_positions", _refuse_batched_mask, lib=_library)
