"""The graph passes: run-time lengths, checks that survive fusion, and use in TVM's pipelines."""

import math

import numpy as np
import pytest
import tvm
from tvm import relax, te, tirx

import relay_ops
import takeput
from relay_ops import index, take, transform
from relay_ops._lengths import lengths_of
from relay_ops.pipeline import kernel_names, lower
from schedules import resolve_target
from tests.support.levels import assert_same, compile_module, m, module_of, n, scheduled_rules

op, A = relax.op, np.array
HALF = relax.const(0.5, "float64")


def named(builder, node):
    node = builder.emit(node)
    lengths = [tirx.Var("length", "int64") for _ in range(node.ty.ndim)]
    return builder.match_cast(node, relax.TensorType(lengths, node.ty.dtype))


def test_one_mask_is_counted_once_for_all_its_uses():
    def body(builder, x):
        best, place = builder.emit(op.max(x, -1)), builder.emit(op.argmax(x, -1))
        keep = builder.emit(op.greater(best, HALF))
        return op.add(index(best, keep), op.astype(index(op.negative(place), keep), "float64"))

    module, x = module_of(body, ([n, 2], "float64")), np.random.default_rng(0).random((9, 2))
    assert_same(compile_module(module)(x), (x.max(-1) - x.argmax(-1))[x.max(-1) > 0.5])
    kernels = kernel_names(lower(module, resolve_target("llvm")))
    assert sum("mask_starts" in name for name in kernels) == 1


def test_a_fused_kernel_waits_for_the_length_that_it_uses():
    def body(builder, x):
        early = builder.emit(op.negative(op.sum(x)))
        (count,) = named(builder, index(x, op.greater(x, HALF))).ty.shape.values
        return op.add(op.astype(op.arange(0, count, 1, "int64"), "float64"), early)

    assert_same(compile_module(module_of(body, ([n], "float64")))(A([1.0, 0, 2])), A([-3.0, -2]))


@pytest.mark.parametrize("renames", [False, True])
def test_self_loops_replaced_in_an_edge_list(renames):
    def body(builder, x, edges):
        kept = index(edges, np.s_[:, op.not_equal(index(edges, 0), index(edges, 1))])
        if renames:  # with a kernel that was made for the second names
            kept = named(builder, kept)
            kept = builder.emit_te(lambda a: te.compute(a.shape, lambda *at: a(*at)), kept)
        loops = op.broadcast_to(op.arange(0, n, 1, "int64"), [2, n])
        return take(x, index(op.concat([kept, loops], 1), 0), 0, "raise")

    run = compile_module(module_of(body, ([n], "float64"), ([2, m], "int64")))
    assert_same(run(A([5.0, 6, 7]), A([[0, 2, 1], [0, 1, 2]])), A([7.0, 6, 5, 6, 7]))


def test_a_cast_to_a_length_that_has_a_name_stays_a_check():
    def body(builder, x, y):
        return op.add(x, builder.match_cast(index(y, op.greater(y, HALF)), x.ty))

    run = compile_module(module_of(body, ([n], "float64"), ([m], "float64")))
    assert_same(run(A([1.0, 2]), A([3.0, 0, 4])), A([4.0, 6]))
    with pytest.raises((ValueError, RuntimeError), match="match"):
        run(A([1.0, 2]), A([3.0, 0, 0]))


SOURCES = {
    "broadcast": lambda x: op.broadcast_to(index(x, np.s_[:1]), [4, 3]),
    "one row": lambda x: index(x, np.s_[:1]),
    "one row, computed": lambda x: op.exp(op.sum(x, 0, keepdims=True)),
    "constant": lambda x: op.full_like(x, HALF),
}


@pytest.mark.parametrize("target", ["llvm", "cuda-forward"])
@pytest.mark.parametrize("source", SOURCES)
def test_fusion_keeps_the_check_of_an_index_that_the_source_ignores(source, target):
    def body(builder, x, ids):
        rows = builder.emit(take(SOURCES[source](x), ids, 0, "raise"))
        return op.sum(rows, 0)

    run = compile_module(module_of(body, ([2, 3], "float64"), ([n], "int64")), target)
    assert run(np.ones((2, 3)), A([0, -1])).shape == (3,)
    with pytest.raises(IndexError, match="index 99 is out of range"):
        run(np.ones((2, 3)), A([0, 99]))


@pytest.mark.parametrize("zero", [0, False])
def test_a_product_with_zero_keeps_the_check(zero):
    def body(builder, x, ids):
        rows = take(x, ids, 0, "raise")
        if zero is False:
            return op.where(relax.const(False), rows, relax.const(1, "int64"))
        return op.multiply(rows, relax.const(0, "int64"))

    run = compile_module(module_of(body, ([2], "int64"), ([n], "int64")))
    with pytest.raises(IndexError, match="index 99 is out of range"):
        run(A([1, 2]), A([0, 99]))


def test_rows_written_through_a_mask():
    def body(builder, x, rows):
        return relay_ops.index_put(x, op.greater(index(x, np.s_[:, 0]), HALF), rows)

    run = compile_module(module_of(body, ([n, 2], "float64"), ([m, 2], "float64")))
    x = A([[1.0, 1], [0, 0], [2, 2]])
    assert run(x, A([[3.0, 4], [5, 6]])).tolist() == [[3, 4], [0, 0], [5, 6]]
    with pytest.raises(ValueError, match="do not broadcast"):
        run(x, np.ones((3, 2)))


def test_the_passes_run_in_a_pipeline_of_tvms():
    def body(builder, x, ids):
        return relay_ops.index_fill(op.mean(op.take(x, ids, 0), 0), 0, A([0]), 9)

    passes = [transform.NameLengths, transform.LegalizeOps, transform.FuseKernels]
    module = tvm.transform.Sequential([make() for make in [*passes, transform.WriteInPlace]])(
        module_of(body, ([2, 2], "float64"), ([n], "int64"))
    )
    first, second = kernel_names(module)
    assert "take" in first and "mean" in first and second.endswith("in_place")
    run = compile_module(module, "plain")
    assert run(A([[1.0, 2], [3, 6]]), A([0, 1])).tolist() == [9, 4]
    with pytest.raises(IndexError):
        run(np.ones((2, 2)), A([2]))


@pytest.mark.thinned("sample")
@pytest.mark.parametrize("target", ["llvm", "cuda-forward"])
def test_sorts_are_stable_and_put_nan_last(target, rng):
    def body(builder, x):
        best = builder.emit(op.topk(x, 3, axis=0, dtype="int64"))
        return relax.Tuple([op.sort(x), op.argsort(x, 0, dtype="int64"), best[0], best[1]])

    run = compile_module(module_of(body, ([n, m], "float32")), target)
    for shape in [(3, 1), (37, 6), (64, 0), (5, 300)]:
        x = rng.choice(np.float32([-np.inf, 0, 1, 2, 3, np.nan]), shape)
        order = np.argsort(-np.nan_to_num(x, nan=9), 0, stable=True)[:3]
        expected = np.sort(x), np.argsort(x, 0, stable=True), np.take_along_axis(x, order, 0), order
        for pair in zip(run(x), expected, strict=True):
            assert_same(*pair)
    with pytest.raises(ValueError, match="k is more than the axis holds"):
        run(np.ones((2, 2), np.float32))


def test_a_running_sum_of_narrow_floats_rounds_once():
    run = compile_module(module_of(lambda _, x: op.cumsum(x, 0), ([n, 2], "float16")))
    assert run(np.ones((3000, 2), np.float16))[[0, -1]].tolist() == [[1, 1], [3000, 3000]]
    assert run(np.ones((0, 2), np.float16)).shape == (0, 2)


def test_a_length_from_a_value():
    def body(builder, counts):
        return op.arange(0, *lengths_of(builder, counts), 1, "int64")

    run = compile_module(module_of(body, ([1], "int32")))
    assert_same(run(A([3], np.int32)), np.arange(3))
    with pytest.raises(ValueError, match="a computed length is out of range"):
        run(A([-1], np.int32))


def test_a_fused_kernel_takes_lengths_that_no_operand_has():
    def body(builder, x, y):
        shifted = lambda a, by: te.compute(a.shape, lambda k: a[k] + by)  # noqa: E731
        return builder.emit_te(shifted, builder.emit(op.arange(0, n, 1, "int64")), m)

    run = compile_module(module_of(body, ([n], "int64"), ([m], "int64")))
    assert_same(run(A([0, 0]), A([0, 0, 0])), A([3, 4]))


def test_a_long_chain_of_elementwise_steps_stays_small():
    def body(builder, x):
        for _ in range(24):
            x = builder.emit(op.multiply(x, x))
        return x

    assert compile_module(module_of(body, ([n], "float64")))(A([-1.0, 0.5])).tolist() == [1, 0]


@pytest.mark.parametrize("cpu", [{}, pytest.param({"mcpu": "x86-64-v3"}, marks=pytest.mark.sample)])
def test_a_matmul_by_packed_weights(cpu, rng):
    weights = rng.integers(-3, 4, (70, 600)).astype(np.float32)
    body = lambda _, x: op.matmul(x, op.permute_dims(relax.const(weights)))  # noqa: E731
    module, target = module_of(body, ([n, 600], "float32")), {"kind": "llvm", **cpu}
    assert ["matmul of packed weights"] in scheduled_rules(module, target).values()
    run = takeput.compile(module, target)
    for rows in (0, 1, 16, 17, 205):
        x = rng.integers(-3, 4, (rows, 600)).astype(np.float32)
        assert_same(run(x), x @ weights.T)


def test_erf_and_tanh_are_within_a_few_units_in_the_last_place():
    def body(builder, x):
        tanh = builder.emit(op.tanh(x))  # inlined twice
        return relax.Tuple([op.erf(x), op.multiply(op.add(tanh, tanh), relax.const(0.5))])

    sizes = np.r_[0, np.geomspace(1e-30, 1e30, 2000), np.linspace(0, 10, 20_000), np.inf, np.nan]
    x = np.r_[sizes, -sizes].astype(np.float32)
    results = compile_module(module_of(body, ([n], "float32")))(x)
    for actual, function in zip(results, (math.erf, math.tanh), strict=True):
        np.testing.assert_allclose(actual, np.vectorize(function)(x.astype(float)), rtol=3e-7)
