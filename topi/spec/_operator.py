"""The one description of an operator, from which every package builds its own version.

It is a function that checks its arguments and returns a plan. Its annotations say which arguments
are operands and what role each plays. The rest are attributes, which are fixed in a kernel.
"""

import enum
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias, TypeVar, get_args

from ._checks import Checks
from ._plans import Plan
from ._tensors import Dim, Operand, Tensor


class Role(enum.Enum):
    DATA = enum.auto()  # comes first, and sets the type, the device and the kind of array
    VALUES = enum.auto()  # a tensor of the data's type, or a number
    FILL = enum.auto()  # a number, or a 0-d tensor of the result's type
    INDICES = enum.auto()
    POINTS = enum.auto()  # indices whose last axis holds coordinates, and so is fixed in a kernel
    INDEX_LIST = enum.auto()  # any number of indices, masks and integers
    LENGTH = enum.auto()  # an integer that a kernel takes as an argument
    OPERAND_LIST = enum.auto()  # any number of tensors and numbers, each of its own type

    @property
    def is_list(self) -> bool:
        return self in (Role.INDEX_LIST, Role.OPERAND_LIST)

    @property
    def has_data_type(self) -> bool:
        return self in (Role.DATA, Role.VALUES)

    @property
    def holds_elements(self) -> bool:
        """Whether it holds elements of the data or the result, rather than indices or a length."""
        return self.has_data_type or self in (Role.FILL, Role.OPERAND_LIST)


Data: TypeAlias = Annotated[Tensor, Role.DATA]
Values: TypeAlias = Annotated[Operand, Role.VALUES]
OptionalValues: TypeAlias = Annotated[Tensor | None, Role.VALUES]
OptionalFill: TypeAlias = Annotated[Operand | None, Role.FILL]
Indices: TypeAlias = Annotated[Tensor, Role.INDICES]
OptionalIndices: TypeAlias = Annotated[Tensor | None, Role.INDICES]
Points: TypeAlias = Annotated[Tensor, Role.POINTS]
IndexList: TypeAlias = Annotated[Sequence[Any], Role.INDEX_LIST]
OperandList: TypeAlias = Annotated[Sequence[Any], Role.OPERAND_LIST]
Length: TypeAlias = Annotated[Dim, Role.LENGTH]

Function = TypeVar("Function", bound=Callable[..., Any])
OPERATORS: dict[str, "Operator"] = {}
INTERNAL_OPERATORS: dict[str, "Operator"] = {}
# What a saved call means by an attribute that it does not name, where that is not the default.
SAVED_DEFAULTS = {"keep_dtype": True}


class Operator:
    """As a decorator, registers the description `describe(check, *arguments)`.

    A call is passed as two flat sequences in the order of the arguments: operands, with None for
    one that is left out, and attributes.
    """

    def __init__(self, describe: Callable[..., Plan], is_public: bool = True) -> None:
        """Only a public operator is registered as a graph operator and a PyTorch operator."""
        self.name, self.describe, self.__doc__ = describe.__name__, describe, describe.__doc__
        _, *parameters = inspect.signature(describe).parameters.values()
        self.signature = inspect.Signature(parameters)
        self.roles: dict[str, Role] = {
            x.name: role for x in parameters if isinstance(role := _marked(x.annotation), Role)
        }
        self.attributes = tuple(x.name for x in parameters if x.name not in self.roles)
        (OPERATORS if is_public else INTERNAL_OPERATORS)[self.name] = self

    def __repr__(self) -> str:
        return self.name

    def labels(self, count: int) -> list[str]:
        """The argument that each of `count` operands belongs to."""
        listed = count - len(self.roles) + 1
        return [
            name for name, role in self.roles.items() for _ in range(listed if role.is_list else 1)
        ]

    def roles_of(self, count: int) -> list[Role]:
        return [self.roles[name] for name in self.labels(count)]

    def split(self, *args: Any, **kwargs: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """The operands and the attributes of a call."""
        bound = self.signature.bind(*args, **kwargs)
        given = bound.arguments
        operands = [
            operand
            for name, role in self.roles.items()
            for operand in (given[name] if role.is_list else [given.get(name)])
        ]
        bound.apply_defaults()
        return tuple(operands), tuple(bound.arguments[name] for name in self.attributes)

    def check(self, check: Checks, operands: Sequence[Any], attributes: Sequence[Any]) -> "Call":
        given = dict(zip(self.attributes, attributes, strict=True))
        arguments: dict[str, Any] = {name: [] for name, role in self.roles.items() if role.is_list}
        for name, operand in zip(self.labels(len(operands)), operands, strict=True):
            if self.roles[name].is_list:
                arguments[name].append(operand)
            elif operand is not None or self._is_required(name):
                arguments[name] = operand
        plan = self.describe(check, **arguments, **given)
        normal = {name: check.attributes.get(name, value) for name, value in given.items()}
        return Call(self, tuple(operands), normal, plan, check)

    def lend_signature(self, function: Function, module: str) -> Function:
        """Give `function` this operator's name, docstring and arguments."""
        plain = [x.replace(annotation=x.empty) for x in self.signature.parameters.values()]
        function.__name__ = function.__qualname__ = self.name
        function.__module__, function.__doc__ = module, self.__doc__
        function.__signature__ = inspect.Signature(plain)  # type: ignore[attr-defined]
        return function

    def _is_required(self, name: str) -> bool:
        return self.signature.parameters[name].default is inspect.Parameter.empty


@dataclass(frozen=True, eq=False)
class Call:
    """A call that has passed its checks."""

    operator: Operator
    operands: tuple[Any, ...]
    attributes: Mapping[str, Any]
    plan: Plan
    check: Checks

    def with_operands(self, changed: Mapping[Tensor, Any]) -> list[Any]:
        """Returns the `value` of each operand, or its replacement from `changed`."""
        return [changed.get(x, x.value) if isinstance(x, Tensor) else x for x in self.operands]


def warn_if_unchecked(call: Call, stacklevel: int) -> None:
    if call.attributes.get("mode") == "fast":
        warn_unchecked(call.operator.name, stacklevel + 1)


def warn_unchecked(name: str, stacklevel: int) -> None:
    warnings.warn(
        f"{name}: mode='fast' does not check its indices; one that is out of range or negative "
        "reaches memory outside the tensor",
        stacklevel=stacklevel + 1,
    )


def _marked(annotation: Any) -> object:
    return (get_args(annotation) or [None])[-1]
