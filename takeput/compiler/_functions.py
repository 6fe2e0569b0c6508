"""Defines a kernel's two functions, `main` and `shapes`, before scheduling."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tvm
from tvm import te, tirx

from schedules.kernels import IN_ORDER, REQUIRES, RULES, in_place, redeclare, with_params
from topi.compute import SymbolicChecks, checked_call, define
from topi.spec import INTERNAL_OPERATORS, OPERATORS, Dim, Tensor, is_float, with_words
from topi.spec.expressions import Region
from topi.tir import Buffer, Code, Expr, i64, substitute, uses, variable

from ..runtime import Key, Layout, Scalar


def define_functions(key: Key) -> tuple[tirx.PrimFunc, tirx.PrimFunc]:
    """`main`, and the function that gives the shapes of its results."""
    operator = (OPERATORS | INTERNAL_OPERATORS)[key.operator]
    labels = operator.labels(len(key.operands))
    operands: list[Any] = []
    params: list[Any] = []
    given: list[Dim] = []
    for label, kind in zip(labels, key.operands, strict=True):
        role = operator.roles[label]
        if isinstance(kind, Layout):
            shape = tuple(variable(f"{label}_length") if n is None else n for n in kind.shape)
            words = (key.words,) if key.words > 1 and role.has_data_type else ()
            params.append(te.placeholder([*map(i64, shape + words)], kind.dtype, label))
            operands.append(Tensor(shape, kind.dtype, params[-1]))
            given += shape
        elif isinstance(kind, Scalar):
            params.append(bits := variable(label))
            is_value = role.holds_elements
            operands.append(Tensor((), kind.dtype, _unpack(bits, kind.dtype)) if is_value else bits)
            given.append(bits)
        else:
            operands.append(None)
    call = checked_call(operator, operands, key.attributes)
    found = [dim for result in call.plan.results for dim in result.shape]
    if key.words > 1:
        call = replace(call, plan=with_words(call.plan, key.words))
    main = te.create_prim_func([*params, *define(call)], "int64")
    for result in reversed(call.plan.results if key.in_place else ()):
        assert result.updates
        place = next(k for k, param in enumerate(params) if param is result.updates.value)
        main = _written_to(main, main.params[place])
    kinds = [kind for kind in key.operands if kind is not None]
    strided = {
        param: _strided(param, kind.strides)
        for param, kind in zip(main.params, [*kinds, key.out], strict=False)
        if isinstance(kind, Layout) and kind.strides is not None
    }
    # The short path skips Python's checks, so the kernel repeats all that depend on lengths.
    assert isinstance(call.check, SymbolicChecks)
    main = with_params(main, strided).with_attr(REQUIRES, call.check.holds())
    if isinstance(call.plan, Region):
        places = [
            [-1 if x is None else operands.index(x) for x in y] for y in call.plan.ids_in_order
        ]
        main = main.with_attr(IN_ORDER, places)
    return main, _shape_function(given, found)


def _written_to(main: tirx.PrimFunc, param: Buffer) -> tirx.PrimFunc:
    """Returns `main` with its last result written to `param`, which it updates or never reads."""
    if uses(main.body, param):
        return in_place(main, param)
    *inputs, output = main.params
    return tirx.PrimFunc(inputs, substitute(main.body, {output: param}), main.ret_type, main.attrs)


def _unpack(bits: Expr, dtype: str) -> Expr:
    if dtype == "float64":
        return tirx.reinterpret(dtype, bits)
    if is_float(dtype):
        return tirx.reinterpret("float32", bits.astype("int32")).astype(dtype)
    return tirx.NE(bits, i64(0)) if dtype == "bool" else bits.astype(dtype)


def _strided(param: Buffer, strides: Sequence[int | None]) -> Buffer:
    steps = [variable("stride") if step is None else i64(step) for step in strides]
    # The last stride is that of the axis of words, if there is one.
    return redeclare(param, steps + [i64(1)] * (len(param.ty.shape) - len(steps)))


def _shape_function(given: Sequence[Dim], found: Sequence[Dim]) -> tirx.PrimFunc:
    source, target = (
        tirx.decl_buffer([i64(len(x))], "int64", "lengths", data_alignment=8, layout=None)
        for x in (given, found)
    )
    code = Code()
    loads = {dim: source[i64(k)] for k, dim in enumerate(given) if not isinstance(dim, int)}
    for k, dim in enumerate(found):
        code.store(target, k, substitute(i64(dim), loads))
    on_host = tvm.target.Target("llvm", host="llvm")
    attributes = {"global_symbol": "shapes", "target": on_host, RULES: []}
    return tirx.PrimFunc([source, target], code.result()).with_attrs(attributes)
