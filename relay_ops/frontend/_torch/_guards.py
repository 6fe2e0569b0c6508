"""The conditions on its inputs' lengths under which a program was exported."""

import ast
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from tvm import tirx

from topi.tir import Expr, collect

from ..._nodes import shape_of
from ._context import TorchGraph, is_tensor
from ._private import detect_fake_mode, pytree
from ._symbols import FUNCTIONS, as_expr, translate

_ASSUMED_MIN_LENGTH = 2  # PyTorch's bound on every dynamic length, which is not enforced
_MAX_MAGNITUDE = 2**56  # larger than any length, and small enough that sums do not overflow
_SYNTAX = """Add=add Sub=sub Mult=mul Div=truediv FloorDiv=floordiv Mod=mod Pow=pow USub=neg Eq=eq
NotEq=ne Lt=lt LtE=le Gt=gt GtE=ge And=and_ Or=or_ BitAnd=and_ BitOr=or_ Not=not_"""
_OPERATORS = {pair.split("=")[0]: FUNCTIONS[pair.split("=")[1]] for pair in _SYNTAX.split()}


def enforce(
    context: TorchGraph,
    exported: torch.export.ExportedProgram,
    decomposed: torch.export.ExportedProgram,
    inputs: Sequence[Any],
    names: Mapping[Any, str],
) -> None:
    """Adds a guard for each condition on lengths that the export assumed.

    `inputs` are the values of the user's inputs. `names` has each length's name for error messages.
    """

    def require(condition: Expr, shown: str) -> None:
        lengths = [x for x in dict.fromkeys(collect(condition, tirx.Var)) if x in names][:3]
        values = "".join(f"; {names[length]} is {{}}" for length in lengths)
        context.require(condition, f"it was exported for {shown}{values}", *lengths)

    arguments = _arguments(exported, inputs)
    for source in getattr(exported, "_guards_code", ()):  # a saved program keeps only these
        try:
            condition = as_expr(_evaluate(ast.parse(source, mode="eval").body, arguments))
        except (LookupError, SyntaxError, TypeError) as error:
            problem = f"the program's guard {source} cannot be checked"
            raise NotImplementedError(f"from_torch: {problem}") from error
        require(condition, re.sub(r"L\['(\w+)'\]", r"\1", source).replace(".size()", ".shape"))
    known = {str(symbol): names[x] for symbol, x in context.symbols.items() if x in names}
    for traced in filter(context.knows, _traced_conditions(exported, decomposed)):
        shown = re.sub(r"\w+", lambda word: known.get(word[0], word[0]), str(traced))
        numbers = {x: _saturated(int(x)) for x in traced.atoms(sympy.Integer)}
        require(translate(traced, context.symbols | numbers), shown)


def _saturated(number: Any) -> Any:
    """Clamps an integer. PyTorch's guards use int64's limits, which overflow in TVM's rewrites."""
    return max(-_MAX_MAGNITUDE, min(number, _MAX_MAGNITUDE)) if type(number) is int else number


def _traced_conditions(*programs: torch.export.ExportedProgram) -> Iterator[sympy.Basic]:
    """Yields the range constraints and the guards of tracing, including decompositions' guards."""
    examples = [x.meta.get("val") for x in programs[-1].graph.find_nodes(op="placeholder")]
    mode = detect_fake_mode(examples)
    if mode is None or mode.shape_env is None:
        return
    for program in programs:
        for length, bounds in program.range_constraints.items():
            known = mode.shape_env.replace(length)
            if bounds.lower.is_Integer and bounds.lower > _ASSUMED_MIN_LENGTH:
                yield known >= bounds.lower
            if bounds.upper.is_Integer:
                yield known <= bounds.upper
    yield from (mode.shape_env.replace(guard.expr) for guard in mode.shape_env.guards)


def _arguments(program: torch.export.ExportedProgram, inputs: Sequence[Any]) -> dict[str, Any]:
    """Returns the arguments of `forward` by name: the dict that a guard's source calls `L`."""
    args, kwargs = pytree.tree_unflatten(inputs, program.call_spec.in_spec)
    names = program.module_call_graph[0].signature.forward_arg_names or ()
    found = {"flat_args": inputs, "args": args, "kwargs": kwargs, **kwargs}
    for name, value in zip(names, args, strict=False):
        found[name] = value
        stem, _, number = name.rpartition("_")
        if number.isdigit() and stem not in names:  # one of `*stem`
            found[stem] = args[names.index(f"{stem}_0") :] if f"{stem}_0" in names else ()
    return found


def _evaluate(node: ast.expr, arguments: Mapping[str, Any]) -> Any:
    def numbers(*parts: ast.expr) -> list[Expr]:
        return [as_expr(_evaluate(part, arguments)) for part in parts]

    match node:
        case ast.Constant(value):
            return _saturated(value)
        case ast.Name("L"):
            return arguments
        case ast.Subscript(whole, key):
            return _evaluate(whole, arguments)[_evaluate(key, arguments)]
        case ast.Attribute(whole, name) if hasattr(found := _evaluate(whole, arguments), name):
            return getattr(found, name)
        case ast.Call(ast.Attribute(whole, "size"), []):
            tensor = _evaluate(whole, arguments)
            return shape_of(tensor) if is_tensor(tensor) else None
        case ast.Call(ast.Name(name) | ast.Attribute(_, name), operands):
            return FUNCTIONS[name](*numbers(*operands))
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return _OPERATORS[type(op).__name__](*numbers(left, right))
        case ast.BoolOp(op, operands):
            return _OPERATORS[type(op).__name__](*numbers(*operands))
        case ast.UnaryOp(op, operand):
            return _OPERATORS[type(op).__name__](*numbers(operand))
        case ast.IfExp(test, then, otherwise):
            return FUNCTIONS["sym_ite"](*numbers(test, then, otherwise))
    raise SyntaxError(ast.unparse(node))
