"""Each operator's arguments, as PyTorch's dispatcher takes them.

Exported programs hold these calls, so a schema may only gain arguments that have defaults.
"""

from collections.abc import Sequence
from functools import cached_property
from inspect import Parameter
from typing import Any, get_args

import torch

from topi import spec
from topi.spec import OPERATORS, Operator, Role, Write

from ..arrays import checked
from ._checks import TensorChecks

_TYPES = {int: "int", int | None: "int?", float: "float", bool: "bool", str: "str"}
_ROLE_TYPES = {Role.INDEX_LIST: "Tensor[]", Role.OPERAND_LIST: "Tensor[]", Role.LENGTH: "SymInt"}
# The defaults of the public functions, where they are safer than those of the released schemas.
# A saved program omits arguments that are at their defaults, so an overload's can never change.
SAFE_DEFAULTS: dict[str, dict[str, Any]] = {
    "take": {"mode": "raise"},
    "embedding_bag": {"keep_dtype": False},
    "segment_reduce": {"keep_dtype": False, "deterministic": True},
    "segment_softmax": {"deterministic": True},
    "gather_reduce": {"keep_dtype": False, "deterministic": True},
    "gather_dot": {"deterministic": True},
}


class Schema:
    """An operator's PyTorch schema, with its arguments in the description's order.

    Operands that are numbers are passed as tensors, except for lengths.
    """

    def __init__(self, operator: Operator) -> None:
        self.operator = operator
        self._parameters = [
            x.replace(default=spec.SAVED_DEFAULTS.get(x.name, x.default))
            for x in operator.signature.parameters.values()
        ]
        plan = operator.describe.__annotations__["return"]
        self.gives_list = any(x.gives_list for x in get_args(plan) or [plan])
        self.can_update = plan is Write

    @cached_property
    def op(self) -> Any:
        return getattr(torch.ops.takeput, self.operator.name).default

    @cached_property
    def op_in_place(self) -> Any:
        return getattr(torch.ops.takeput, f"{self.operator.name}_").default

    def text(self, in_place: bool = False, safe: bool = False) -> str:
        changed = SAFE_DEFAULTS[self.operator.name] if safe else {}
        declared = [
            self._declaration(x.replace(default=changed.get(x.name, x.default)))
            for x in self._parameters
        ]
        for k in reversed(range(len(declared) - 1)):  # only the last arguments may have defaults
            if "=" not in declared[k + 1]:
                declared[k] = declared[k].partition("=")[0]
        name, results = self.operator.name, "Tensor[]" if self.gives_list else "Tensor"
        if in_place:
            name, results = f"{name}_", "Tensor(a!)"
            declared[0] = declared[0].replace("Tensor", "Tensor(a!)")
        declared += ["*", f"bool deterministic={changed.get('deterministic', False)}"]
        return f"{name}{'.safe' * safe}({', '.join(declared)}) -> {results}"

    def split(self, arguments: Sequence[Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Returns operands and attributes, with the trailing defaults that the dispatcher omits."""
        given = dict(zip(self.operator.signature.parameters, arguments, strict=False))
        left_out = {x.name: x.default for x in self._parameters[len(arguments) :]}
        return self.operator.split(**given, **left_out)

    def unlisted(self, result: Any) -> Any:
        """Converts a result of `op` to the form that `run` returns: a tensor, or a tuple."""
        return result if not self.gives_list else tuple(result) if len(result) > 1 else result[0]

    def listed(self, result: Any) -> Any:
        return result if not self.gives_list else [*result] if type(result) is tuple else [result]

    def join(self, operands: Sequence[Any], attributes: Sequence[Any]) -> list[Any]:
        operator, data = self.operator, operands[0]
        given = dict(zip(operator.attributes, attributes, strict=True))
        given |= {name: [] for name, role in operator.roles.items() if role.is_list}
        for name, operand in zip(operator.labels(len(operands)), operands, strict=True):
            role = operator.roles[name]
            if not (operand is None or role is Role.LENGTH or isinstance(operand, torch.Tensor)):
                dtype = data.dtype if role.has_data_type else torch.int64
                dtype = self._result_type(operands, attributes) if role is Role.FILL else dtype
                dtype = _own_type(operand) if role is Role.OPERAND_LIST else dtype
                operand = torch.full((), operand, dtype=dtype, device=data.device)
            given[name] = [*given[name], operand] if role.is_list else operand
        return [self._typed(parameter, given[parameter.name]) for parameter in self._parameters]

    def _result_type(self, operands: Sequence[Any], attributes: Sequence[Any]) -> torch.dtype:
        """Returns the result's type. Raises if the fill value (the last operand) does not fit."""
        *others, fill = operands
        known = 0 if isinstance(fill, torch.SymInt | torch.SymFloat) else fill
        (result,) = checked(self.operator, (*others, known), attributes).plan.results
        return getattr(torch, result.dtype)

    def _typed(self, parameter: Parameter, value: Any) -> Any:
        kind = _TYPES.get(parameter.annotation)
        if kind == "int" or (kind == "int?" and value is not None):
            return TensorChecks(self.operator.name).integer(parameter.name, value)
        return bool(value) if kind == "bool" else value

    def _declaration(self, parameter: Parameter) -> str:
        role, has_default = (
            self.operator.roles.get(parameter.name),
            parameter.default is not parameter.empty,
        )
        if role is None:
            default = f'"{parameter.default}"' if parameter.annotation is str else parameter.default
            return f"{_TYPES[parameter.annotation]} {parameter.name}" + f"={default}" * has_default
        kind = _ROLE_TYPES.get(role, "Tensor")
        if has_default:
            return f"{kind}? {parameter.name}=None"
        is_optional = type(None) in get_args(get_args(parameter.annotation)[0])
        return f"{kind}{'?' * is_optional} {parameter.name}"


def _own_type(number: object) -> torch.dtype:
    if isinstance(number, float | torch.SymFloat):
        return torch.float64
    return torch.bool if isinstance(number, bool | torch.SymBool) else torch.int64


# These operators do not validate each other's results, so they are not registered with PyTorch. It
# gets `true_positions` instead.
_UNCHECKED = spec.mask_starts, spec.mask_positions, spec.mask_read
SCHEMAS = {name: Schema(x) for name, x in OPERATORS.items() if x not in _UNCHECKED}
