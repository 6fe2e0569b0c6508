"""A user's own `te.compute`, whose loaded subscripts the schedules find and check."""

import numpy as np
import pytest
import tvm
from tvm import te, tirx

import schedules
import topi
from tests.support import levels

pytestmark = pytest.mark.filterwarnings("error::schedules.llvm.SerialFallbackWarning")
A = np.arange(800, dtype="f").reshape(100, 8)
TARGETS = pytest.mark.parametrize("target", ["llvm", "cuda-scrambled"])


def rows(_, a, i):
    return te.compute((i.shape[0], 8), lambda n, c: a[i[n], c])


def compiled(call, *arrays, target="llvm", **options):
    return levels.compile_topi(call, arrays, target, **options)


@TARGETS
@pytest.mark.parametrize("call", [rows, lambda _, a, i: tvm.topi.take(a, i, axis=0)])
def test_a_loaded_subscript_is_checked(call, target):
    run = compiled(call, A, np.int32([0, 0]), target=target)
    levels.assert_same(run(A, np.int32([99, 3])), A[[99, 3]])
    for bad in 100, -1, 10**9:
        with pytest.raises(IndexError, match=f"index {bad} is out of range for axis 0 of x0"):
            run(A, np.int32([1, bad]))


def test_a_subscript_in_a_graphs_own_kernel_is_checked():
    body = lambda builder, a, i: builder.emit_te(lambda a, i: rows(None, a, i), a, i)  # noqa: E731
    run = levels.compile_module(levels.module_of(body, (A.shape, "float32"), ((2,), "int64")))
    with pytest.raises(IndexError, match="index 100 is out of range"):
        run(A, np.int64([1, 100]))


@pytest.mark.parametrize("length", [int, lambda n: tirx.const(n, "int64"), lambda _: te.var()])
@pytest.mark.parametrize("gather", [rows, lambda _, a, i: topi.take(a, i, 0, "raise")])
@pytest.mark.quick
def test_the_type_of_the_lengths_changes_no_rule(length, gather):
    a, i = te.placeholder((length(100), 8), "float32"), te.placeholder((length(50),), "int32")
    taken, k = gather(None, a, i), te.reduce_axis((0, 8))
    total = te.compute(i.shape, lambda n: te.sum(taken[n, k], k))
    func = schedules.apply(te.create_prim_func([a, i, total]), "llvm")["main"]
    assert list(func.attrs["takeput.rules"]) == ["sum along rows"]


@TARGETS
def test_a_reduction_between_loaded_bounds(target):
    def csr(_, a, p, col):
        def total(r, c):
            j = te.reduce_axis((p[r], p[r + 1]))
            return te.sum(a[col[j], c], j)

        return te.compute((3, 8), total)

    p, col = np.int32([0, 2, 2, 3]), np.int32([5, 7, 9])
    run = compiled(csr, A, p, col, target=target)
    levels.assert_same(run(A, p, col), np.stack([A[5] + A[7], 0 * A[0], A[9]]))
    for bad in [0, 2, 2, 4], [-1, 2, 2, 3], [0, 2, 1, 3]:
        with pytest.raises(ValueError, match="range must not decrease or overrun"):
            run(A, np.int32(bad), col)
    with pytest.raises(IndexError, match="index 100"):
        run(A, p, np.int32([5, 7, 100]))


@TARGETS
def test_positions_choose_a_mode_nest_and_respect_branches(target):
    def call(_, a, i, j):
        def value(n, c):
            inner = j[topi.position(i[n], 3, "wrap")]
            dropped = a[topi.position(i[n], 100, "skip"), c]
            return tirx.if_then_else(
                i[n] < 50, a[topi.position(inner, 100), c] + a[j[i[n]], c], dropped
            )

        return te.compute((3, 8), value)

    i, j = np.int32([2, 77, 1000]), np.int32([-1, 500, 4])
    run = compiled(call, A, i, j, target=target)
    levels.assert_same(run(A, i, j), np.stack([2 * A[4], A[77], 0 * A[0]]))
    for bad, index in (1, 500), (3, 3), (0, -1):
        with pytest.raises(IndexError, match=f"index {index} is out of range"):
            run(A, np.int32([2, bad, 1000]), j)


def test_a_position_may_be_cast_or_be_of_another_length():
    def call(_, a, i):
        def value(n):
            return a[
                topi.position(i[n], 100, "skip").astype("int32"), topi.position(i[n], 50, "wrap")
            ]

        return te.compute((2,), value)

    run = compiled(call, A, np.int32([0, 0]))
    levels.assert_same(run(A, np.int32([51, 130])), np.float32([A[51, 1], 0]))
    with pytest.raises(IndexError, match="index 8 is out of range for axis 1"):
        run(A, np.int32([8, 0]))


def test_a_reduction_with_two_results_is_checked_though_it_stays_serial():
    def call(_, a, i):
        k = te.reduce_axis((0, 2))
        both = te.comm_reducer(
            lambda x, y: (x[0] + y[0], x[1] * y[1]),
            lambda s, t: (tirx.const(0, s), tirx.const(1, t)),
        )
        return te.compute((8,), lambda c: both((a[i[k], c], a[k, c]), k))[0]

    with pytest.warns(schedules.llvm.SerialFallbackWarning):
        run = compiled(call, A, np.int32([0, 0]), fresh=True)
    levels.assert_same(run(A, np.int32([1, 2])), A[1] + A[2])
    with pytest.raises(IndexError, match="index 100 is out of range"):
        run(A, np.int32([1, 100]))


def test_without_checks_a_branch_still_guards_its_index():
    def call(_, a, i):
        return te.compute((2, 8), lambda n, c: tirx.Select(i[n] >= 0, a[i[n], c], 0.0))

    i = np.int64([-(2**50), 4])
    levels.assert_same(compiled(call, A, i, check_indices=False)(A, i), np.stack([0 * A[0], A[4]]))


def test_a_bag_of_static_shape_compiles_under_tvms_own_pipeline():
    a, i = te.placeholder(A.shape, "float32"), te.placeholder((3, 2), "int64")
    j, out = te.reduce_axis((0, 2)), np.empty((3, 8), "f")
    bag = te.compute((3, 8), lambda b, c: te.sum(a[i[b, j], c], j))
    kernel = tvm.compile(schedules.apply(te.create_prim_func([a, i, bag]), "llvm"), "llvm")
    kernel(A, np.arange(6).reshape(3, 2), out)
    levels.assert_same(out, A[0:6:2] + A[1:6:2])


@pytest.mark.quick
def test_position_refuses_a_bad_mode_or_index():
    with pytest.raises(ValueError, match="unknown mode 'rasie'"):
        topi.position(0, 3, "rasie")
    with pytest.raises(TypeError, match="index must be an integer"):
        topi.position(te.placeholder((1,), "float32")[0], 3)
