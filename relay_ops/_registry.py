"""Registers an operator with TVM. Its type, its kernel and its gradient all come from its plan."""

import inspect
import numbers
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import tvm
from tvm import relax, te, tirx

import topi
from topi._expr import collect, i64, variable
from topi._plan import Gradient, Plan, rule_of
from topi._rule import Spec, is_float
from topi._slices import conform

Node: TypeAlias = Any  # a Relax expression
Planner = Callable[[Sequence[Any], Any], Plan]  # (arguments, attrs)
Expander = Callable[[relax.BlockBuilder | None, list[Any], Any], list[Any]]

PREFIX = "takeput"
BROADCAST, INJECTIVE, REDUCTION, OPAQUE = 1, 2, 3, 8  # TVM's op patterns, which decide fusion
_UNKNOWN = "takeput_unknown"


class Operator:
    """`expand` may add arguments that take a graph to compute, such as a mask's positions."""

    def __init__(self, name: str, planner: Planner, expand: Expander | None = None) -> None:
        self.name, self._planner = name, planner
        self._expand: Expander = expand or (lambda builder, arguments, attrs: arguments)
        self._op = f"{PREFIX}.{name}"
        hooks = {
            "FInferType": lambda call, builder: self._infer(call.args, call.attrs),
            "FLegalize": self._legalize,
            "FPrimalGradient": self._differentiate,
            "FPurity": True,
            "FDataDependent": True,
            "RequiresArgumentShapes": False,
        }
        for key, hook in hooks.items():
            tvm.ir.register_op_attr(self._op, key, hook)

    def __call__(self, arguments: Sequence[Any], attrs: Any) -> Node:
        nodes = [as_node(self.name, argument) for argument in arguments]
        if all(_has_type(node) for node in nodes):
            self._infer(nodes, attrs)  # refuses a bad call where it is written
        return relax.Call(tvm.ir.Op.get(self._op), nodes, attrs)

    def _infer(self, nodes: Sequence[Node], attrs: Any) -> Any:
        arguments = self._expand(None, [_describe(self.name, node) for node in nodes], attrs)
        plan = self._planner(arguments, attrs)
        shape, vdevice = [i64(dim) for dim in plan.shape], nodes[0].ty.vdevice
        if any(var.name == _UNKNOWN for var in collect(shape, tirx.Var)):
            return relax.TensorType(ndim=len(shape), dtype=plan.dtype, vdevice=vdevice)
        return relax.TensorType(shape, plan.dtype, vdevice)

    def _legalize(self, builder: relax.BlockBuilder, call: Node) -> Node:
        nodes, attrs = self._shaped_arguments(builder, call), call.attrs
        plan = self._planner([_describe(self.name, node) for node in nodes], attrs)
        pattern = INJECTIVE if plan.only_moves and not plan.updates_data else REDUCTION
        return self._kernel(builder, lambda *xs: self._planner(xs, attrs).tensor(), nodes, pattern)

    def _differentiate(self, var: Node, call: Node, incoming: Node, builder: Any) -> list[Node]:
        nodes, attrs = self._shaped_arguments(builder, call), call.attrs
        plan = self._planner([_describe(self.name, node) for node in nodes], attrs)
        if incoming.ty.shape is None or call.ty.shape is None:
            incoming = builder.match_cast(incoming, relax.TensorType(list(plan.shape), plan.dtype))

        def gradient(position: int, node: Node) -> Node:
            if not isinstance(node.ty, relax.TensorType) or not is_float(node.ty.dtype):
                return relax.op.grad.no_grad(node)

            def define(flowing: te.Tensor, *arguments: Any) -> te.Tensor:
                return Gradient(
                    self._planner(arguments, attrs), arguments[position], flowing
                ).compute()

            return self._kernel(builder, define, [incoming, *nodes], OPAQUE, "_gradient")

        return [gradient(position, node) for position, node in enumerate(call.args)]

    def _shaped_arguments(self, builder: relax.BlockBuilder, call: Node) -> list[Node]:
        return self._expand(builder, [shaped(builder, node) for node in call.args], call.attrs)

    def _kernel(
        self,
        builder: relax.BlockBuilder,
        define: Callable[..., te.Tensor],
        nodes: Sequence[Node],
        pattern: int,
        suffix: str = "",
    ) -> Node:
        return builder.call_te(
            define,
            *map(_as_number, nodes),
            primfunc_name_hint=f"{PREFIX}_{self.name}{suffix}",
            primfunc_attrs={"op_pattern": pattern},
        )


def by_name(name: str, operands: str) -> Operator:
    """The `topi` operator `name`: these arguments are the call's, and the rest are attributes."""
    rule = rule_of(getattr(topi, name))
    names = operands.split()
    fields = [field for field in inspect.signature(rule).parameters if field not in names]

    def planner(arguments: Sequence[Any], attrs: Any) -> Plan:
        given = dict(zip(names, arguments, strict=True))
        return rule(**given, **{field: getattr(attrs, field) for field in fields})

    return Operator(name, planner)


def as_node(name: str, value: Any) -> Node:
    if isinstance(value, tvm.ir.Expr):
        return value
    if isinstance(value, numbers.Integral | np.bool_):
        return tirx.const(int(value), "int64" if int(value) < 2**63 else "uint64")
    if isinstance(value, numbers.Real):
        return tirx.const(float(value), "float64")
    if isinstance(value, np.ndarray | list | tuple):
        array = np.asarray(value, np.int64 if isinstance(value, list) and not value else None)
        return relax.const(array, str(array.dtype))
    raise TypeError(f"{name}: expected a Relax expression, an array or a number, not {value!r}")


def shaped(builder: relax.BlockBuilder, node: Node) -> Node:
    """`node`, with a name for each length where only its rank was known."""
    if not isinstance(node.ty, relax.TensorType) or isinstance(node.ty.shape, relax.ShapeExpr):
        return node
    lengths = [variable("length") for _ in range(node.ty.ndim)]
    return builder.match_cast(node, relax.TensorType(lengths, node.ty.dtype, node.ty.vdevice))


def emit_helper(
    builder: relax.BlockBuilder, define: Callable[..., te.Tensor], *arguments: Any
) -> Node:
    """A kernel of its own for one of `topi`'s helpers."""
    name, attrs = f"{PREFIX}_{define.__name__}", {"op_pattern": OPAQUE}
    return builder.emit_te(define, *arguments, primfunc_name_hint=name, primfunc_attrs=attrs)


def sized_by(builder: relax.BlockBuilder, lengths: Node) -> Node:
    """An empty tensor whose symbolic shape is the int64 vector `lengths`, which ends in a 0.

    A kernel that uses those lengths must take this tensor: FuseOps orders bindings by their data,
    and would otherwise move the kernel ahead of the binding that defines them.
    """
    shape = [variable("count") for _ in range(int(lengths.ty.shape[0]) - 1)]
    empty, values = relax.const(np.zeros(0, np.int8), "int8"), relax.op.tensor_to_shape(lengths)
    loose = relax.TensorType(ndim=len(shape) + 1, dtype="int8")
    view = builder.emit(relax.call_pure_packed("vm.builtin.reshape", empty, values, ty_args=loose))
    return builder.match_cast(view, relax.TensorType([*shape, 0], "int8"))


def conformed(builder: relax.BlockBuilder, node: Node, shape: Sequence[Any]) -> Node:
    """A checked change of lengths. A match_cast from `min(n, 512)` to `n` would crash TVM."""
    attrs = {"op_pattern": INJECTIVE}
    return builder.emit_te(
        conform, node, list(shape), primfunc_name_hint="conform", primfunc_attrs=attrs
    )


def unknown_length() -> Any:
    return variable(_UNKNOWN)


def _has_type(node: Node) -> bool:
    return isinstance(node.ty, relax.TensorType | tvm.ir.PrimType)


def _as_number(node: Node) -> Any:
    return node.value if isinstance(node, tirx.IntImm | tirx.FloatImm) else node


def _describe(name: str, node: Node) -> Any:
    if tvm.ir.is_prim_expr(node):
        return _as_number(node)
    ty = node.ty
    if not isinstance(ty, relax.TensorType) or ty.ndim < 0 or not ty.dtype:
        raise TypeError(f"{name}: an operand must be a tensor of known rank and type, not {ty}")
    if isinstance(ty.shape, relax.ShapeExpr):
        return Spec(tuple(ty.shape.values), str(ty.dtype))
    return Spec(tuple(unknown_length() for _ in range(ty.ndim)), str(ty.dtype))
