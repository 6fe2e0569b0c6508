import ml_dtypes
import numpy as np
import pytest
from tvm import relax

import takeput
from tests.support.levels import assert_same, compile_graph, compile_module, graph, scheduled_rules

A = np.array
TABLE = np.arange(8, dtype=np.float32).reshape(4, 2) - 5


@pytest.mark.thinned("sample")
@pytest.mark.parametrize("target", ["plain", "llvm", "cuda-scrambled"])
@pytest.mark.parametrize(
    ("reduce", "last"), [("sum", [-4, -2]), ("mean", [-2, -1]), ("max", [1, 2])]
)
def test_offsets_in_a_graph(target, reduce, last):
    arrays = TABLE, A([1, 0, -1]), A([0, 1, 1], np.int32)
    run = compile_graph(lambda o, *x: o.embedding_bag(*x, reduce), arrays, target, True)
    assert_same(run(*arrays), A([[-3, -2], [0, 0], last], np.float32))
    for offsets, message in (
        ([0, 2, 1], "1 is outside 2 to 3"),
        ([0, 0, 4], "4 is outside 0 to 3"),
        ([-1, 0, 0], "-1 is"),
    ):
        with pytest.raises(ValueError, match=f"offsets must not decrease or overrun.* {message}"):
            run(*arrays[:2], A(offsets, np.int32))
    with pytest.raises(IndexError, match="embedding_bag: index 4 is out of range"):
        run(TABLE, A([1, 0, 4]), arrays[2])


@pytest.mark.thinned("sample")
@pytest.mark.parametrize(
    ("mode", "expected"), [("clip", [-4, -2]), ("wrap", [-2, 0]), ("fill", [1, 2])]
)
def test_modes(backend, mode, expected):
    assert_same(takeput.embedding_bag(TABLE, [[-1, 5]], mode=mode), A([expected], np.float32))


def test_an_empty_table_has_only_empty_bags(backend):
    assert_same(
        takeput.embedding_bag(TABLE[:0], [], [0, 0], mode="clip"), np.zeros((2, 2), np.float32)
    )
    with pytest.raises(IndexError, match="length 0"):
        takeput.embedding_bag(TABLE[:0], [0], [0, 0], mode="clip")


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_types_accumulate_in_float32(backend, dtype):
    assert_same(
        takeput.embedding_bag(np.ones((1, 24), dtype), np.zeros((1, 4096), int)),
        np.full((1, 24), 4096, dtype),
    )


def test_max_propagates_nan():
    assert np.isnan(
        takeput.embedding_bag(A([[np.nan], [1.0]]), [[0, 1], [1, 0]], reduce="max")
    ).all()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([0],), ValueError, "2-D indices alone"),
        (([[0]], None, "min"), ValueError, "unknown reduce 'min'; use sum, mean, max"),
        (([[0]], None, "max", [[1]]), ValueError, "weights go with reduce='sum'"),
        (([[0]], None, "sum", [1, 2]), ValueError, r"weights \(2,\) must match indices \(1, 1\)"),
        (([0], [0.0]), TypeError, "offsets must have an integer type"),
    ],
)
@pytest.mark.quick
def test_refusals(arguments, error, message):
    with pytest.raises(error, match=message):
        takeput.embedding_bag(TABLE, *arguments)


@pytest.mark.parametrize("reduce", ["sum", "mean"])
@pytest.mark.parametrize("symbolic", [False, True])
def test_take_then_reduce_is_one_kernel(reduce, symbolic, rng):
    arrays = rng.random((90, 44), np.float32), rng.integers(0, 90, (300, 9))
    module = graph(
        lambda o, *x: getattr(relax.op, reduce)(o.take(*x, 0, "raise"), 1), arrays, symbolic
    )
    assert list(scheduled_rules(module).values()) == [["gather-reduce rows"]]
    np.testing.assert_allclose(
        compile_module(module)(*arrays), getattr(np, reduce)(arrays[0][arrays[1]], 1), 1e-5
    )
