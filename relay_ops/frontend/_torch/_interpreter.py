"""Walks an FX graph and converts each node. Unsupported nodes are reported together at the end."""

import operator
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tvm import relax

from .. import _tensors as tensors
from ._context import TorchGraph, own_copy, type_name
from ._private import OpOverload, pytree
from ._registry import CONVERTERS, bind, operator_name
from ._sparse import SparseMatrix
from ._symbols import SYMBOLIC

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_TORCH = str(Path(torch.__file__).parent)
_MAX_FOLDED_GROWTH = 2**16  # elements; a larger constant is cheaper to compute than to store
_REFUSED = object()  # the value of a node that was refused, and of all that depend on it


def place_of(node: torch.fx.Node) -> str:
    """Returns the node's name, operator and line in the model's source, for error messages."""
    name = operator_name(node.target)
    if (original := str(node.meta.get("original_aten", name))) != name:
        name = f"{name}, from {original}"
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith(f"{_TORCH}/")] or frames
    source = f" at {Path(own[-1][0]).name}:{own[-1][1]}" if own else ""
    return f"node {node.name} ({name}){source}"


class Interpreter:
    """A node's value is a Relax tensor, a constant `torch.Tensor`, a number, or a list of them."""

    def __init__(self, context: TorchGraph) -> None:
        self._context = context
        self._constants: dict[int, tuple[torch.Tensor, Any]] = {}
        self._refusals: dict[tuple[str, str], str] = {}  # (operator, reason) to its first place

    def results(self, module: torch.fx.GraphModule, inputs: Sequence[Any]) -> list[Any]:
        results = self._run(module, inputs)
        if self._refusals:
            listed = (f"{place}: {reason}" for (_, reason), place in self._refusals.items())
            raise NotImplementedError(f"from_torch: {'; '.join(listed)}")
        return [self._in_graph(result) for result in results]

    def _run(self, module: torch.fx.GraphModule, inputs: Sequence[Any]) -> list[Any]:
        values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in module.graph.nodes:
            if node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(module)
            elif node.op == "call_function":
                values[node] = self._visit(node, values)
        return list(torch.fx.map_arg(module.graph.output_node().args[0], values.__getitem__))

    def _visit(self, node: torch.fx.Node, values: dict[torch.fx.Node, Any]) -> Any:
        self._context.node, self._context.place = node, place_of(node)
        try:
            return self._convert(node, values)
        except (IndexError, ValueError) as error:
            raise type(error)(f"from_torch: {place_of(node)}: {_one_line(error)}") from error
        except (RuntimeError, TypeError) as error:  # includes NotImplementedError and TVM's errors
            self._refusals.setdefault(
                (operator_name(node.target), _one_line(error)), place_of(node)
            )
            return _REFUSED

    def _convert(self, node: torch.fx.Node, values: dict[torch.fx.Node, Any]) -> Any:
        context, name, recorded = self._context, operator_name(node.target), node.meta.get("val")
        given = pytree.tree_leaves([values[source] for source in node.all_input_nodes])
        is_cut_off = any(value is _REFUSED for value in given)
        if node.target is operator.getitem:
            return _REFUSED if is_cut_off else _part(values[node.args[0]], node.args[1])
        if not is_cut_off and _folds(node, given):
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
            with torch.no_grad():
                return node.target(*args, **kwargs)
        convert = self._cond if name == "cond" else CONVERTERS.get(name)
        if convert is None:
            raise NotImplementedError("the operator is not supported")
        arguments = bind(convert, node)
        if is_cut_off:
            return _REFUSED
        if isinstance(recorded, torch.Tensor) and _is_empty(recorded) and _has_shape(context):
            return tensors.full(context, context.shape, 0, context.dtype)
        args, kwargs = torch.fx.map_arg(arguments, lambda source: self._in_graph(values[source]))
        result = convert(context, *args, **kwargs)
        context.node, context.place = node, place_of(node)
        return context.checked(result, recorded)

    def _in_graph(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        dtype = type_name(value.dtype)
        is_matrix = value.layout != torch.strided and value.ndim == value.sparse_dim() == 2
        if id(value) not in self._constants:  # the entry holds the tensor, so its id is not reused
            made = SparseMatrix.of(value) if is_matrix else relax.const(own_copy(value))
            self._constants[id(value)] = value, made
        _, constant = self._constants[id(value)]
        return self._context.from_sparse(constant, dtype) if is_matrix else constant

    def _cond(self, context: TorchGraph, test: Any, *rest: Any) -> Any:
        *branches, operands = rest
        node = context.node

        def side(module: torch.fx.GraphModule) -> Any:
            outer = dict(context.symbols)
            results = self._run(module, operands)
            context.symbols = outer
            if any(result is _REFUSED for result in results):
                raise NotImplementedError("a branch is refused")
            return [context.as_tensor(self._in_graph(x)) for x in results]

        condition = tensors.reshape(context, context.operand(test, "bool"), ())
        sides = [context.branch(partial(side, module)) for module in branches]
        results = context.fields(relax.If(condition, *sides))
        return [
            x if isinstance(y, torch.Tensor) else tensors.item(context, x)
            for x, y in zip(results, node.meta["val"], strict=True)
        ]


def _part(results: Sequence[Any], at: int) -> Any:
    if results[at] is None:
        raise NotImplementedError(f"result {at} of the operator is not supported")
    return results[at]


def _folds(node: torch.fx.Node, given: Sequence[Any]) -> bool:
    """Whether the node is a constant that is worth working out now, such as a transposed weight."""
    target, results = node.target, pytree.tree_leaves(node.meta.get("val"))
    if not isinstance(target, OpOverload) or target.namespace != "aten":
        return False
    if torch.Tag.nondeterministic_seeded in target.tags or "empty" in target.__name__:
        return False
    if not all(isinstance(x, torch.Tensor | bool | int | float) for x in given):
        return False
    sizes: list[Any] = [x.numel() if isinstance(x, torch.Tensor) else None for x in results]
    if not all(isinstance(size, int) for size in sizes):
        return False
    held = sum(x.numel() for x in given if isinstance(x, torch.Tensor))
    return sum(sizes) <= held + _MAX_FOLDED_GROWTH


def _is_empty(recorded: torch.Tensor) -> bool:
    return any(not isinstance(dim, SYMBOLIC) and dim == 0 for dim in recorded.shape)


def _has_shape(context: TorchGraph) -> bool:
    lengths = (dim.node.expr for dim in context.recorded.shape if isinstance(dim, SYMBOLIC))
    return all(map(context.knows, lengths))


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())
