"""Registers the markers with TVM. Those that no schedule removes are lowered to inline checks."""

import tvm
from tvm import tirx

from ._expr import TRUE, is_constant
from ._failure import then, throw
from ._formulas import FORMULA, expanded
from ._markers import POSITION, REQUIRE, Position, Requirement
from ._types import CallExpr, Expr


def _or_raise(check: Position | Requirement, result: Expr) -> Expr:
    raising = then(check.failure().as_expression(), then(throw(), result))
    return tirx.if_then_else(check.valid(), result, raising)


def _lower_on_host(call: CallExpr) -> Expr:
    if call.op.name == REQUIRE:
        return _or_raise(Requirement.of(call), TRUE)
    return _or_raise(Position.of(call), Position.of(call).resolved())


def _lower_on_device(call: CallExpr) -> Expr:
    if call.op.name == POSITION:
        index = Position.of(call)
        if is_constant(index.valid(), 1):
            return index.resolved()
    raise ValueError(
        "a checked index cannot raise from an unscheduled GPU kernel: "
        "compile with relay_ops.build or schedules.apply"
    )


for _name in (POSITION, REQUIRE, FORMULA):
    tvm.ir.register_op_attr(_name, "TCallEffectKind", tirx.CallEffectKind.Pure.value)
    tvm.ir.register_op_attr(_name, "TScriptPrinterName", _name)
tirx.register_intrin_lowering(FORMULA, "default", f=expanded)
for _name in (POSITION, REQUIRE):
    tirx.register_intrin_lowering(_name, "llvm", f=_lower_on_host)
    tirx.register_intrin_lowering(_name, "default", f=_lower_on_device)
