"""Reshapes run no kernel, and products read their operands where they lie."""

import numpy as np
import pytest
import torch
import tvm
from torch.nn import functional
from tvm import relax, tirx

import relay_ops
import schedules
import takeput
from relay_ops import frontend
from relay_ops.pipeline import kernel_names, lower
from schedules.analysis import Step, loads, stride
from tests.relay_ops.frontend.test_torch_semantics import Call, agrees, exported
from tests.support.levels import assert_same, compile_module, m, module_of, n, prim_func
from tests.support.models import exported_to_onnx
from topi.tir import collect, is_constant

op, sample = relax.op, pytest.mark.sample
TABLE = torch.arange(5000 * 24.0).reshape(5000, 24) % 17


def ids(*shape):
    return torch.randint(len(TABLE), shape, generator=torch.Generator().manual_seed(shape[0]))


def kernels(module):
    return kernel_names(lower(module, schedules.resolve_target("llvm")))


@pytest.fixture
def steps(monkeypatch):
    """Each stage that is scheduled meanwhile, with its rule."""
    seen, apply_first = [], Step.apply_first

    def noting(step, rules, context):
        seen.append((apply_first(step, rules, context), step.stage))
        return seen[-1][0]

    monkeypatch.setattr(Step, "apply_first", noting)
    return seen


def divides(stage):
    indices = [load.indices for load in loads(stage.parts())]
    return bool(collect(indices, (tirx.FloorDiv, tirx.FloorMod, tirx.Div, tirx.Mod)))


def unit_strides(stage):
    """Whether the table moves by one element along the row, and the ids along their last axis."""
    row, members = stage.axes[-1].var, (getattr(stage, "over", ()) or stage.axes[:-1])[-1].var
    read = loads(stage.value)
    tables = {is_constant(stride(x, row), 1) for x in read if x.ty.dtype == "float32"}
    indices = [x for x in read if x.ty.dtype == "int64"]
    return tables, any(is_constant(stride(x, members), 1) for x in indices)


class OfIds(Call):
    def forward(self, ids):
        return self.function(ids)


ONE_OPERATOR = {
    "rows": (lambda i: functional.embedding(i, TABLE), lambda topi, t, i: topi.take(t, i, 0)),
    "flattened rows": (lambda i: TABLE[i].flatten(1), lambda topi, t, i: topi.take(t, i, 0)),
    "flattened ids": (lambda i: TABLE[i.view(-1)], lambda topi, t, i: topi.take(t, i, 0)),
    "bags": (
        lambda i: functional.embedding_bag(i, TABLE, mode="sum"),
        lambda topi, t, i: topi.embedding_bag(t, i),
    ),
}


@pytest.mark.parametrize("route", ["export", pytest.param("dynamo", marks=sample)])
@pytest.mark.parametrize("axes", [{}, {0: "n"}], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", ONE_OPERATOR)
def test_one_operator_has_the_kernel_of_its_array_call(name, axes, route, steps):
    (function, call), example = ONE_OPERATOR[name], ids(300, 20)
    schedules.apply(prim_func(call, [TABLE.numpy(), example.numpy()], symbolic=True), "llvm")
    ((rule, stage),) = steps
    if route == "export":
        shapes = [dict.fromkeys(axes, torch.export.Dim.AUTO)]
        kernels(frontend.from_torch(exported(function, example, shapes=shapes)))
    else:
        model = exported_to_onnx(OfIds(function).eval(), (example,), {"ids": axes}, route)
        kernels(frontend.from_onnx(model))
    ((own_rule, own),) = [x for x in steps[1:] if x[1].target.ty.dtype == "float32"]
    assert (own_rule, unit_strides(own)) == (rule, unit_strides(stage)) == (rule, ({True}, True))
    assert not any(divides(stage) for _, stage in steps)


def test_reshapes_anywhere_leave_no_division(steps):
    def function(i):
        rows = TABLE[i.flatten()].view(-1, 6, 24)
        wide = TABLE[i].flatten(1)
        return rows.sum(1), wide.relu().view(-1, 8, 18), wide.view(-1, 24), i.view(-1)

    model = agrees(function, [ids(3, 6)], [ids(4000, 6)], [ids(2, 6)])
    assert not any(divides(stage) for _, stage in steps)
    assert model.manifest.fresh_outputs == (True, True, True, True)


@pytest.mark.parametrize("target", ["llvm", pytest.param("cuda-forward", marks=sample)])
def test_joined_lookups_are_written_once(target, steps, rng):
    def body(builder, table, i, other):
        rows = [relay_ops.take(table, relay_ops.index(i, np.s_[:, k]), 0, "raise") for k in (0, 1)]
        return op.concat([rows[0], other, rows[1]], -1)

    module = module_of(body, ([9, 36], "float32"), ([n, 2], "int64"), ([n, 36], "float32"))
    run, table = compile_module(module, target, fresh=True), rng.random((9, 36), "f4")
    assert len(steps) == 3 and len({stage.target.source for _, stage in steps}) == 1
    for count in 0, 3, 30_000 if target == "llvm" else 300:
        i, other = rng.integers(0, 9, (count, 2)), rng.random((count, 36), "f4")
        assert_same(run(table, i, other), np.hstack([table[i[:, 0]], other, table[i[:, 1]]]))
    with pytest.raises(IndexError, match="index 9"):
        run(table, np.array([[0, 9]]), other[:1])


def test_no_result_is_a_view_of_an_input_a_weight_or_another_result():
    def body(builder, x):
        made = builder.emit(op.negative(x))
        return relax.Tuple([op.flatten(x), made, op.flatten(made), op.flatten(op.flatten(made))])

    model, x = takeput.compile(module_of(body, ([n, 2], "int64"))), np.arange(6).reshape(3, 2)
    for _ in range(2):
        every = [x, *model(x)]
        assert [y.sum() for y in every] == [15, 15, -15, -15, -15]
        assert not any(np.shares_memory(y, z) for k, y in enumerate(every) for z in every[:k])


@pytest.mark.parametrize("target", ["llvm", "cuda-forward"])
def test_a_write_into_a_view_leaves_the_others_alone(target):
    def body(builder, x, i):
        once, twice = builder.emit(op.cumsum(x, 0)), builder.emit(op.cumsum(x, 1))
        written = (relay_ops.put(op.flatten(y), i, -1) for y in (x, once, twice))
        return relax.Tuple([*written, twice, x])

    module, x = module_of(body, ([n, 2], "int64"), ([m], "int64")), np.ones((2, 2), int)
    assert sum(name.endswith("in_place") for name in kernels(module)) == 1
    found = [y.ravel().tolist() for y in compile_module(module, target)(x, np.array([0]))]
    assert found == [[-1, 1, 1, 1], [-1, 1, 2, 2], [-1, 2, 1, 2], [1, 2, 1, 2], [1, 1, 1, 1]]


@pytest.mark.parametrize("cpu", [{}, pytest.param({"mcpu": "x86-64-v3"}, marks=sample)])
@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=sample)])
def test_a_product_reads_a_transposed_operand_in_place(dtype, cpu, rng):
    depth = tirx.Var("depth", "int64")
    body = lambda _, a, b: op.matmul(a, op.permute_dims(b, [0, 2, 1]))  # noqa: E731
    module = module_of(body, ([2, n, depth], dtype), ([2, m, depth], dtype))
    assert kernels(module) == ["matmul"]
    run = takeput.compile(module, {"kind": "llvm", **cpu})
    for rows, columns, inner in (1, 3000, 64), (4, 33, 15), (5, 1, 17), (205, 70, 600), (3, 2, 0):
        a, b = (rng.integers(-3, 4, (2, k, inner)).astype(dtype) for k in (rows, columns))
        assert_same(run(a, b), a @ b.transpose(0, 2, 1))


def repeated(x):
    return x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)


PRODUCTS = {
    "heads": lambda q, k: q @ repeated(k).transpose(-1, -2) @ repeated(k),
    "a slice": lambda q, k: q[:, :2] @ k[:, :, 1:].mT,
    "left": lambda q, k: k.mT @ k,
    "attention": lambda q, k: functional.scaled_dot_product_attention(q, *[repeated(k)] * 2),
    "einsum": lambda q, k: torch.einsum("bhqd,bhkd->bhqk", q, repeated(k)),
}


@pytest.mark.parametrize(
    "name", [x if x == "heads" else pytest.param(x, marks=sample) for x in PRODUCTS]
)
def test_no_stage_copies_the_keys_of_a_decoding_step(name, steps):
    def inputs(length):
        return torch.randn(3, 4, 1, 32), torch.randn(3, 2, length, 32)

    shapes = [None, {2: torch.export.Dim.AUTO}]
    agrees(PRODUCTS[name], inputs(9), inputs(3000), shapes=shapes, rtol=1e-4, atol=1e-3)
    sizes = (tvm.sym.Analyzer().simplify(stage.target.source.ty.shape[0]) for _, stage in steps)
    per_key = [x.b for x in sizes if isinstance(x, tirx.Mul)]
    assert all(int(count) < 3 * 2 * 32 for count in per_key)
