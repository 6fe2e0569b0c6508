"""The table of converters, and the binding of a node's arguments to a converter's parameters."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ._private import OpOverload, schema_of

Converter = TypeVar("Converter", bound=Callable[..., Any])
CONVERTERS: dict[str, Callable[..., Any]] = {}

# Arguments that change no value, or only a type that PyTorch's record of the result carries.
_IGNORABLE = """device dtype half_to_float implicit layout memory_format non_blocking out_dtype
out_int32 pin_memory scale_grad_by_freq sparse sparse_grad"""


def converts(names: str) -> Callable[[Converter], Converter]:
    """Register `convert(context, *arguments)` for ATen overloads such as `add.Tensor` or `neg`.

    It takes the schema's positional arguments in order, and its keyword-only ones by name.
    """

    def register(convert: Converter) -> Converter:
        for name in names.split():
            CONVERTERS[f"aten.{name}" if "." in name else f"aten.{name}.default"] = convert
        return convert

    return register


def operator_name(target: Any) -> str:
    return str(target) if isinstance(target, OpOverload) else str(target.__name__)


def bind(convert: Callable[..., Any], node: torch.fx.Node) -> tuple[list[Any], dict[str, Any]]:
    """Returns the arguments for `convert`. Any other must be ignorable or have its default."""
    if not isinstance(node.target, OpOverload):
        return list(node.args), dict(node.kwargs)
    _, *taken = inspect.signature(convert).parameters.values()
    keywords = {x.name for x in taken if x.kind is x.KEYWORD_ONLY}
    takes_all = any(x.kind is x.VAR_POSITIONAL for x in taken)
    room = sum(x.kind is x.POSITIONAL_OR_KEYWORD for x in taken)
    args: list[Any] = []
    kwargs = {}
    for at, declared in enumerate(schema_of(node.target).arguments):
        name, default = declared.name, declared.default_value
        value = node.args[at] if at < len(node.args) else node.kwargs.get(name, default)
        if name in keywords:
            kwargs[name] = value
        elif not declared.kwarg_only and (takes_all or len(args) < room):
            args.append(value)
        elif name not in _IGNORABLE.split() and value != default:
            raise NotImplementedError(f"the argument {name}={value} is not supported")
    return args, kwargs
