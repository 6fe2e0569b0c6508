"""A program's signature: its inputs, weights, state and outputs."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch
import tvm
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from tvm import relax

from topi.spec import Dim
from topi.tir import i64, variable

from ..._nodes import Node
from ..._signature import DETERMINISTIC, OUTPUT_NAMES, STATE
from .. import _tensors as tensors
from . import _guards
from ._context import TorchGraph, own_copy, type_name
from ._decompositions import decomposed
from ._interpreter import Interpreter
from ._private import pytree
from ._symbols import as_expr, expression_of

_WRITES_STATE = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)


def convert(exported: ExportedProgram, strict: bool) -> tvm.IRModule:
    if not isinstance(exported, ExportedProgram):
        raise TypeError(f"from_torch: expected an ExportedProgram, not {type(exported).__name__}")
    program = decomposed(exported)
    signature = program.graph_signature
    _refuse_other_effects(signature.output_specs)
    weights = {**program.state_dict, **program.constants}
    written = [x.target for x in signature.output_specs if x.kind in _WRITES_STATE]
    placeholders = program.graph.find_nodes(op="placeholder")
    specs = dict(zip(placeholders, signature.input_specs, strict=True))
    users = [node for node, spec in specs.items() if spec.kind is InputKind.USER_INPUT]

    inputs = _Inputs()
    params = {node: inputs.param(node.name, node.meta.get("val")) for node in users}
    state = {name: inputs.param(name.replace(".", "_"), weights[name]) for name in written}
    context = TorchGraph(program.range_constraints, strict)
    attrs: dict[str, Any] = {OUTPUT_NAMES: _output_names(program)}
    if state:
        attrs[STATE] = [own_copy(weights[name]) for name in written]
    with context.main([x for x in (*params.values(), *state.values()) if x is not None], attrs):
        values = inputs.bind(context, params)
        _guards.enforce(context, exported, program, list(values.values()), inputs.names)
        held = weights | state
        given = [values[node] if node in values else held[x.target] for node, x in specs.items()]
        results = Interpreter(context).results(program.graph_module, given)
        pairs = list(zip(signature.output_specs, results, strict=True))
        shown = [x for spec, x in pairs if spec.kind is OutputKind.USER_OUTPUT and x is not None]
        kept = [x for spec, x in pairs if spec.kind in _WRITES_STATE]
        outputs = [context.as_tensor(x) for x in (*shown, *kept)]
        context.builder.emit_func_output(outputs[0] if len(outputs) == 1 and shown else outputs)
    module = context.module()
    if context.deterministic:
        module["main"] = module["main"].with_attr(DETERMINISTIC, True)
    return module


def _refuse_other_effects(outputs: Sequence[Any]) -> None:
    if written := [str(x.target) for x in outputs if x.kind is OutputKind.USER_INPUT_MUTATION]:
        problem = f"the model writes in place to {', '.join(written)}"
        raise NotImplementedError(f"from_torch: {problem}; return the new value, or use a buffer")
    for spec in outputs:
        if spec.kind not in (OutputKind.USER_OUTPUT, *_WRITES_STATE):
            raise NotImplementedError(f"from_torch: an output of kind {spec.kind.name} is refused")


def _output_names(program: ExportedProgram) -> list[str]:
    """Names each output by its key in a dict or a named tuple, or else `output_<position>`."""
    outputs = [x for x in program.graph_signature.output_specs if x.kind is OutputKind.USER_OUTPUT]
    tree = pytree.tree_unflatten(range(len(outputs)), program.call_spec.out_spec)
    paths = [
        path
        for path, at in pytree.tree_leaves_with_path(tree)
        if isinstance(at, int) and getattr(outputs[at].arg, "value", at) is not None
    ]
    return [
        f"output_{at}"
        if all(isinstance(key, pytree.SequenceKey) for key in path)
        else "_".join(str(key).strip("[].'") for key in path)
        for at, path in enumerate(paths)
    ]


class _Inputs:
    """The parameters of `main`. A number is a 0-d tensor, and any other constant is left out."""

    def __init__(self) -> None:
        self.names: dict[Any, str] = {}
        self._lengths: dict[sympy.Basic, Dim] = {}

    def param(self, name: str, example: Any) -> Node | None:
        if isinstance(example, torch.Tensor):
            shape = [self._length(name, *pair) for pair in enumerate(example.shape)]
            try:
                return relax.Var(name, relax.TensorType(shape, type_name(example.dtype)))
            except NotImplementedError as error:
                raise NotImplementedError(f"from_torch: input {name}: {error}") from None
        if not isinstance(example, torch.SymInt | bool | int | float):
            return None
        dtype = "int64" if isinstance(example, torch.SymInt) else as_expr(example).ty.dtype
        return relax.Var(name, relax.TensorType([], dtype))

    def _length(self, name: str, axis: int, dim: Any) -> Dim:
        if (length := expression_of(dim)).is_Integer:
            return i64(int(length))
        if length not in self._lengths:
            self._lengths[length] = variable(f"{name}_{axis}")
            self.names[self._lengths[length]] = f"{name}.shape[{axis}]"
        return self._lengths[length]

    def bind(self, context: TorchGraph, params: dict[Any, Node | None]) -> dict[Any, Any]:
        """Defines PyTorch's symbols, and returns the value of each placeholder."""
        values = {node: node.meta.get("val") for node in params}
        for node, param in params.items():
            example = values[node]
            if isinstance(example, torch.Tensor):
                values[node] = param
            elif param is not None:
                context.place = f"input {node.name!r}"
                values[node] = self._number(context, node.name, param, example)
        context.place = "model"
        context.symbols |= {x: length for x, length in self._lengths.items() if x.is_Symbol}
        for expression, length in self._lengths.items():
            if len(unknown := expression.free_symbols - context.symbols.keys()) == 1:
                _solve(context, expression, length, *unknown)
        for node, param in params.items():
            if param is not None and isinstance(example := node.meta.get("val"), torch.Tensor):
                context.place = f"input {node.name!r}"
                wanted = [context.length(expression_of(dim)) for dim in example.shape]
                problem = f"a length is {{}}, but must be {{}} for the shape {tuple(example.shape)}"
                values[node] = context.agree(param, wanted, problem)
        context.place = "model"
        return values

    def _number(self, context: TorchGraph, name: str, param: Node, example: Any) -> Any:
        if isinstance(example, torch.SymInt) and (symbol := expression_of(example)).free_symbols:
            number = tensors.item(context, param, context.is_length(symbol))
            self.names[number] = name
            return context.checked(number, example)
        fixed = int(example) if isinstance(example, torch.SymInt) else example
        wanted = tensors.scalar(context, fixed, tensors.dtype_of(param))
        is_same = tensors.item(context, tensors.apply(context, "equal", param, wanted))
        context.require(is_same, f"the program was exported for the value {fixed} alone")
        return fixed


def _solve(context: TorchGraph, expression: sympy.Basic, length: Dim, symbol: sympy.Symbol) -> None:
    """Solves for a symbol that appears only in a derived length, such as `2 * n + 1`."""
    slope = sympy.diff(expression, symbol)
    if slope.is_Integer and slope > 0:
        offset = context.length(expression.subs(symbol, 0))
        context.symbols[symbol] = context.simplify((i64(length) - offset) // int(slope))
