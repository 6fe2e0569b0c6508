"""Arrays as people hold them."""

import inspect
import re
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pandas
import pytest
import torch

import takeput
from takeput import runtime
from takeput.arrays import _dispatch
from takeput.runtime import _results
from tests.support.levels import assert_same

r, A = np.arange, np.array


def misaligned(a, offset):
    memory = np.zeros(a.nbytes + 128, np.uint8)
    start = -memory.ctypes.data % 64 + offset
    view = memory[start : start + a.nbytes].view(a.dtype).reshape(a.shape)
    view[...] = a
    return view


def read_only(a):
    a = a.copy()
    a.flags.writeable = False
    return a


def in_a_record(a):
    records = np.zeros(a.shape, [("pad", "u1"), ("value", a.dtype)])
    records["value"] = a
    return records["value"]


LAYOUTS = {
    "fortran": np.asfortranarray,
    "sliced": lambda a: np.repeat(a, 2, -1)[..., ::2],
    "reversed": lambda a: np.flip(np.flip(a).copy()),
    "element-aligned": lambda a: misaligned(a, a.itemsize),
    "unaligned": lambda a: misaligned(a, 1),
    "read-only": read_only,
    "byte-swapped": lambda a: a.astype(a.dtype.newbyteorder()),
    "record field": in_a_record,
    "tensor": lambda a: torch.from_numpy(np.asfortranarray(a)),
}
OPERATORS = {
    "take": lambda a, i, v, **out: takeput.take(a, i[0], 0, **out),
    "flat take": lambda a, i, v, **out: takeput.take(a, i, **out),
    "take_along_axis": lambda a, i, v, **out: takeput.take_along_axis(a, i, 0, **out),
    "gather_elements": lambda a, i, v, **out: takeput.gather_elements(a, i, 1, **out),
    "gather_nd": lambda a, i, v, **out: takeput.gather_nd(a, i[:, :2], **out),
    "index": lambda a, i, v, **out: takeput.index(a, (i, slice(1, None)), **out),
    "embedding_bag": lambda a, i, v, **out: takeput.embedding_bag(a, i, weights=v, **out),
    "put": lambda a, i, v, **out: takeput.put(a, i, v, **out),
    "index_add": lambda a, i, v, **out: takeput.index_add(a, 0, i[:, 0], v, **out),
    "index_copy": lambda a, i, v, **out: takeput.index_copy(a, 0, i[:, 0], v, **out),
    "index_fill": lambda a, i, v, **out: takeput.index_fill(a, 1, i[:, 0], 3, **out),
    "index_reduce": lambda a, i, v, **out: takeput.index_reduce(a, 0, i[:, 0], v, "amax", **out),
    "scatter_elements": lambda a, i, v, **out: takeput.scatter_elements(a, i, v, 0, "add", **out),
    "scatter_nd": lambda a, i, v, **out: takeput.scatter_nd(a, i[:, :1], v, **out),
    "index_put": lambda a, i, v, **out: takeput.index_put(a, i[:, 0], v, **out),
}


@pytest.mark.thinned("sample")
@pytest.mark.parametrize("name", OPERATORS)
def test_any_layout_gives_the_same_answer(name, rng):
    operands = (
        rng.random((6, 19), np.float32),
        rng.integers(0, 6, (5, 19)),
        rng.random((5, 19), np.float32),
    )
    expected = OPERATORS[name](*operands)
    for label, layout in LAYOUTS.items():
        np.testing.assert_array_equal(
            OPERATORS[name](*map(layout, operands)), expected, err_msg=label
        )
    for label in ("reversed", "byte-swapped"):
        out = LAYOUTS[label](np.zeros_like(expected))
        assert OPERATORS[name](*operands, out=out) is out
        np.testing.assert_array_equal(out, expected, err_msg=label)
    broadcast = [np.broadcast_to(x[:1], x.shape) for x in operands]
    assert_same(OPERATORS[name](*broadcast), OPERATORS[name](*map(np.ascontiguousarray, broadcast)))


@pytest.mark.parametrize("length", [3, 100_000])
def test_an_index_into_a_broadcast_axis_is_checked(length):
    table = np.broadcast_to(np.arange(4, dtype="f4"), (5, 4))
    good, bad = np.arange(length) % 5, np.append(np.arange(length - 1) % 5, 9)
    for lookup in (
        lambda i: takeput.take(table, i, axis=0)[-1],
        lambda i: takeput.take(table.T, i, axis=1)[:, -1],
        lambda i: takeput.embedding_bag(table, i, np.array([0, length - 1]))[-1],
        lambda i: takeput.gather_reduce(table, i, good, 5, "max")[0],
    ):
        assert lookup(good).tolist() == [0, 1, 2, 3]
        with pytest.raises(IndexError, match="9"):
            lookup(bad)


@pytest.mark.parametrize(
    "layout", ["fortran", "reversed", "unaligned", "byte-swapped", "record field"]
)
def test_in_place_in_any_layout(layout):
    a = LAYOUTS[layout](np.zeros((2, 3), np.float32))
    takeput.put_(a, [1, 3], [5, 6])
    takeput.put_(a, [1, 1], 2, accumulate=True)
    assert a.tolist() == [[0, 9, 0], [6, 0, 0]]


@pytest.mark.parametrize("offset", [4, 16, 36])
def test_large_results_at_any_alignment(offset, rng):
    for shape, count in (((999,), 2_200_001), ((999, 12), 200_001)):
        a, indices = rng.random(shape, np.float32), rng.integers(-3, 999, count)
        out = misaligned(np.zeros((count, *shape[1:]), np.float32), offset)
        assert_same(takeput.take(misaligned(a, offset), indices, 0, out=out), a[indices])


def test_tables_are_read_where_they_lie(tmp_path):
    np.memmap(tmp_path / "table", np.float32, "w+", shape=(10_000_000, 1000))[-1] = r(
        1000
    )  # a sparse 40 GB
    table = np.memmap(tmp_path / "table", np.float32, "r", shape=(10_000_000, 1000))
    tracemalloc.start()
    assert takeput.take(table, [-1], 0)[0, 7] == takeput.take(table.T, [7 * 10**7 + 10**7 - 1]) == 7
    assert takeput.embedding_bag(table, [[-1, -1]])[0, 7] == 14
    assert tracemalloc.get_traced_memory()[1] < 50e6
    tracemalloc.stop()
    assert_same(takeput.take(r(6).reshape(2, 3).T, [1, -2]), A([3, 2]))


@pytest.mark.thinned("sample")
@pytest.mark.parametrize(
    "dtype",
    [
        bool,
        "f2",
        ml_dtypes.bfloat16,
        "c8",
        "c16",
        "g",
        "M8[s]",
        "m8[ns]",
        "S3",
        "U2",
        ">i2",
        "u1,f4",
    ],
)
def test_any_fixed_size_type_moves(dtype):
    a = r(12).reshape(4, 3).astype(dtype)
    assert_same(takeput.take(a, [3, 0], 0), a[[3, 0]])
    assert_same(takeput.take(a, [9], 0, "fill"), np.zeros((1, 3), dtype))
    expected = a.copy()
    expected[[1, 2]] = a[2:]
    assert_same(takeput.index_copy(a, 0, [1, 2], a[2:]), expected)
    assert_same(takeput.index_copy(a, 0, [1, 2], a[2:].copy(), out=a), expected)


def test_bits_survive_a_move():
    for kind in ("2", "4", "8"):
        a = np.full((2, 40), -1, f"i{kind}") - (
            1 << {"2": 9, "4": 22, "8": 51}[kind]
        )  # signalling NaNs
        assert takeput.take(a.view(f"f{kind}"), [1, 0], 0, "fill").tobytes() == a.tobytes()


def test_lists_and_scalars():
    assert_same(takeput.take([[1, 2], [3, 4]], np.int8(-1), 1), A([2, 4]))
    assert_same(takeput.take(r(3), []), r(0))
    assert_same(takeput.take(r(3), range(2), axis=np.int64(0)), r(2))
    assert_same(
        takeput.put(np.zeros(2, np.uint64), (1,), [2**64 - 1]), A([0, 2**64 - 1], np.uint64)
    )
    assert_same(
        takeput.put(np.zeros(3, np.float32), [0, 2], [np.float64(0.5)]),
        A([0.5, 0, 0.5], np.float32),
    )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: takeput.take(A([None]), [0]), TypeError, "take: object arrays"),
        (lambda: takeput.take(np.ma.array([1]), [0]), TypeError, "take: masked arrays"),
        (lambda: takeput.take(r(2), np.ma.array([1])), TypeError, "take: masked arrays"),
        (
            lambda: takeput.put_(read_only(r(2)), [0], 1),
            ValueError,
            "put: the destination is read-only",
        ),
        (lambda: takeput.put_([1, 2], [0], 1), TypeError, "out must be a NumPy array, not list"),
        (lambda: takeput.take(r(2), [0.0]), TypeError, "integer type, not float64"),
        (lambda: takeput.take(r(2), [True]), TypeError, "integer type, not bool"),
        (lambda: takeput.take(r(2), [2**70]), IndexError, str(2**70)),
        (
            lambda: takeput.take(r(2), [0], axis=[0]),
            TypeError,
            r"axis must be an integer, not \[0\]",
        ),
        (
            lambda: takeput.take(r(2), [0], out=np.zeros(1)),
            TypeError,
            "out has type float64, but must be int64",
        ),
        (lambda: takeput.put(r(2), [0], 0.5), TypeError, "int64 cannot hold the value 0.5"),
        (
            lambda: takeput.put(r(4), [0, 1, 2], [1, 2]),
            ValueError,
            r"values \(2,\) must be one, or as many",
        ),
        (
            lambda: takeput.put(r(2) * 1j, [0], 1, True),
            TypeError,
            "complex128 can be moved, but not computed",
        ),
        (
            lambda: takeput.take(np.zeros((1, 10**6)), np.broadcast_to(0, 10**9), 0),
            MemoryError,
            "take: a result",
        ),
        (lambda: takeput.take(torch.eye(2).to_sparse(), [0]), TypeError, "must be dense"),
        (
            lambda: takeput.take(torch.ones(2), torch.zeros(1, dtype=int, device="meta")),
            ValueError,
            "on meta, but the data is on cpu",
        ),
    ],
)
@pytest.mark.quick
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_read_that_raises_leaves_out_alone(backend):
    out = np.zeros(3, int)
    with pytest.raises(IndexError):
        takeput.take(r(1, 4), [0, 1, 3], out=out)
    assert not out.any()


def test_a_new_length_compiles_nothing(rng):
    def call(rows, width, count):
        a, index = rng.random((rows, width)), rng.integers(0, rows, count)
        takeput.index_add(a, 0, index, takeput.take(a, index, 0), rng.random())
        takeput.index(a, (index, slice(None)))

    call(5, 5, 5)
    known = set(runtime.kernels.loaded)
    for sizes in ((1, 1, 1), (9, 3, 0), (5000, 300, 9000)):
        call(*sizes)
    assert set(runtime.kernels.loaded) == known


def test_a_repeated_call_notices_what_changed():
    a, indices = r(6.0), A([5, 1])
    for table, index in (
        (a, indices),
        (read_only(a), indices),
        (a.view(np.int64), indices),
        (a, indices.astype(np.uint8)),
        (a[:0], indices[:0]),
        (a, A(3)),
        *((layout(a), indices) for name, layout in LAYOUTS.items() if name != "tensor"),
        *((a, layout(indices)) for name, layout in LAYOUTS.items() if name != "tensor"),
    ):
        for _ in range(2):
            np.testing.assert_array_equal(takeput.take(table, index), table[index])
    with pytest.raises(IndexError, match="take: index 6 is out of range"):
        takeput.take(a, indices + 1)
    with pytest.raises(TypeError):
        takeput.take(a, indices.astype(float))
    tensor, index = torch.ones(6), torch.tensor([5, 1])
    assert not takeput.take(tensor, index).requires_grad
    assert takeput.take(tensor.requires_grad_(), index).requires_grad


def test_a_huge_spare_block_is_left_to_the_kernel(monkeypatch):
    def lazily_freed():
        return int(re.search(r"LazyFree:\s*(\d+)", Path("/proc/self/smaps_rollup").read_text())[1])

    monkeypatch.setattr(_results, "_HOARDED_BYTES", 0)
    a, indices, before = np.ones((2, 1024), np.float32), np.zeros(5000, int), lazily_freed()
    takeput.take(a, indices, 0)
    assert lazily_freed() - before > 10_000  # kB
    assert (takeput.take(a * 2, indices, 0) == 2).all()


def test_large_results_are_recycled_only_once_dead():
    a, indices = np.ones((2, 1024), np.float32), np.zeros(2048, int)
    kept = takeput.take(a, indices, 0)[5:7].T
    address = (other := takeput.take(a * 2, indices, 0)).ctypes.data
    assert (kept == 1).all()
    del other
    assert takeput.take(a, indices, 0).ctypes.data == address


def test_a_large_result_into_a_misaligned_tensor():
    count = 3 << 20
    out = torch.frombuffer(bytearray(4 * count + 1), dtype=torch.float32, offset=1)
    takeput.take(torch.ones(3), torch.zeros(count, dtype=torch.int32), out=out)
    assert (np.array(out.numpy()) == 1).all()


def test_high_rank():
    a = r(6).reshape((1,) * 30 + (2, 3))
    assert_same(takeput.take(a, [[2]], -1), a.take([[2]], -1))
    assert_same(takeput.index_fill(a.T, 0, [0], 0), a.T * (a.T % 3 > 0))
    with pytest.raises(ValueError, match="rank 33 is above the limit, 32"):
        takeput.take(a[None], [0])


def test_a_result_reached_through_its_base_is_not_recycled():
    a, indices = np.ones((2, 1024), np.float32), np.zeros(2048, int)
    seen = np.frombuffer(takeput.take(a, indices, 0).base, np.float32)
    takeput.take(a * 2, indices, 0)
    assert (seen == 1).all()


def test_an_equal_attribute_of_another_type_is_checked_again():
    a, indices = np.ones((2, 2)), A([0])
    takeput.take(a, indices, 1)
    for axis in (1.0, True):
        with pytest.raises(TypeError, match="axis must be an integer"):
            takeput.take(a, indices, axis)


@pytest.mark.parametrize("held", [np.asarray, torch.from_numpy])
def test_values_are_cast_where_that_is_safe(held):
    def put(dtype, values):
        return takeput.put(held(np.zeros(2, dtype)), [1], held(values)).tolist()

    assert put("f8", np.float32([0.5])) == [0, 0.5]
    assert put("i8", np.int32([-3])) == [0, -3]
    assert put("i8", A([True])) == [0, 1]
    for dtype, values in (("f4", A([0.5])), ("i8", A([1.0])), ("u8", A([1]))):
        with pytest.raises(TypeError, match="values has type"):
            put(dtype, values)


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("held", [pandas.Series, OnlyDLPack, np.ndarray.tolist])
def test_other_holders_count_as_their_arrays(held):
    a, ids, mask = r(5, 8), A([2, 0, 2]), A([True, False, True])
    assert_same(takeput.take(held(a), held(ids)), a[ids])
    assert_same(takeput.index(a, held(ids)), a[ids])
    assert_same(takeput.index(a, (held(mask), None)), a[mask, None])
    assert_same(takeput.index_add(a, 0, held(ids), held(a)), A([11, 6, 19]))
    assert takeput.index_put(torch.zeros(3), held(ids), held(a)).tolist() == [6, 0, 7]


def test_a_series_is_read_where_it_lies():
    a, ids = np.zeros(4, int), pandas.Series(np.ones(10**6, int))
    takeput.put_(a, ids[:9], ids[:9], True)
    assert peak_bytes(lambda: takeput.put_(a, ids, ids, True)) < 10**5
    assert a[1] == 10**6 + 9


def peak_bytes(call):
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def test_a_number_is_added_at_each_index():
    assert takeput.index_add(np.zeros(3, int), 0, [2, 0, 2], 1).tolist() == [1, 0, 2]
    assert takeput.index_copy(torch.zeros(2, 2), 1, [1], torch.tensor(4.0)).tolist() == [[0, 4]] * 2


@pytest.mark.parametrize("dtype", ["S101", "U64", "S33,i8"])
def test_a_wide_element_is_moved_by_one_kernel(dtype, rng, monkeypatch):
    a = rng.integers(1, 127, (40, np.dtype(dtype).itemsize), np.uint8).view(dtype)[:, 0]
    ids, expected, launches, get = A([7, 39, 7]), a.copy(), [], runtime.kernels.get
    monkeypatch.setattr(runtime.kernels, "recipes", {})
    monkeypatch.setattr(runtime.kernels, "get", lambda key: launches.append(key) or get(key))
    assert takeput.take(a, ids).tobytes() == a[ids].tobytes()
    expected[ids] = a[:3]
    assert takeput.put_(a, ids, a[:3].copy()).tobytes() == expected.tobytes()
    assert len(launches) == 2


UPDATES = {
    "sum": lambda a: takeput.put_(a, [5, -1, 5], [1, 2, 3], True),
    "scaled": lambda a: takeput.index_add(a, 0, [7, 7], 2, 3, out=a),
    "mean": lambda a: takeput.index_reduce(
        a, 0, [1, 1, -2], [3, 5, 9], "mean", False, "skip", out=a
    ),
    "bag": lambda a: takeput.embedding_bag(
        a.reshape(-1, 2), [[0, 3], [-1, 10**8]], None, "mean", mode="fill"
    ),
}


@pytest.mark.parametrize("name", UPDATES)
@pytest.mark.parametrize("layout", ["byte-swapped", "record field"])
def test_a_few_elements_of_a_large_odd_array_cost_little(name, layout):
    plain = r(10.0**6)
    a = LAYOUTS[layout](plain)
    np.testing.assert_array_equal(UPDATES[name](a), UPDATES[name](plain))
    assert peak_bytes(lambda: UPDATES[name](a)) < 10**5


def test_a_fill_in_place_walks_memory_forwards(monkeypatch):
    a, launches, get = np.zeros((6, 5), order="F"), [], runtime.kernels.get
    monkeypatch.setattr(runtime.kernels, "recipes", {})
    monkeypatch.setattr(runtime.kernels, "get", lambda key: launches.append(key) or get(key))
    takeput.index_put(a, np.s_[1:5, ::2], r(3.0), out=a)
    assert a[1:5, ::2].tolist() == [[0, 1, 2]] * 4 and a.sum() == 12
    assert launches[0].operands[0].strides[-1] == 1


@pytest.mark.quick
def test_a_key_that_does_not_broadcast_is_both_errors():
    for kind in (IndexError, ValueError):
        with pytest.raises(kind, match="do not broadcast"):
            takeput.index(np.ones((3, 3)), ([0, 1], [0, 1, 2]))


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize(
    "held", [np.asarray, torch.from_numpy, lambda x: torch.tensor(x, requires_grad=x.dtype == "f4")]
)
def test_new_lengths_take_the_short_path(name, held, rng, monkeypatch):
    def operands(rows, count, width):
        values = rng.random((count, width), np.float32)
        return rng.random((rows, width), np.float32), rng.integers(0, 6, (count, width)), values

    OPERATORS[name](*map(held, operands(6, 5, 19)))
    expected = OPERATORS[name](*(others := operands(9, 3, 7)))
    monkeypatch.setattr(_dispatch, "as_operands", None)
    result = OPERATORS[name](*map(held, others))
    assert result.tolist() == expected.tolist()
    assert getattr(result, "requires_grad", 0) == getattr(held(expected), "requires_grad", 0)


def test_a_number_is_written_into_strings_as_text():
    words = np.array(["a", "b"])
    assert takeput.put(words, [1], 0).tolist() == ["a", "0"]
    assert takeput.put(words.astype("S"), [0, 1], [0, 0]).tolist() == [b"0", b"0"]
    assert takeput.take(words, [1, 2], mode="fill").tolist() == ["b", ""]
    for too_long in 10, 0.0, "xy", ["xy"]:
        with pytest.raises(TypeError, match="U1 cannot hold the value"):
            takeput.put(words, [1], too_long)


@pytest.mark.parametrize("shape", [(1,), (2, 2)])
@pytest.mark.parametrize("held", [np.asarray, torch.as_tensor])
def test_out_in_the_place_of_an_option(shape, held):
    a, ids, out = map(held, (np.ones((2, 2)), np.array([0, 1]), np.ones(shape)))
    grid, segments = held(np.zeros((2, 2), int)), takeput.Segments(ids)
    calls = [
        (takeput.take, a, ids, 0),
        (takeput.take_along_axis, a, grid, 0),
        (takeput.gather_elements, a, grid, 0),
        (takeput.gather_nd, a, grid, 0),
        (takeput.embedding_bag, a, grid, None, "sum", None),
        (takeput.put, a, ids, 1.0, False),
        (takeput.index_put, a, ids, 1.0, False),
        (takeput.index_put, a, np.s_[:1], 1.0, False),
        (takeput.index_put, a, np.s_[:, ::2], 1.0, False),
        (takeput.index_add, a, 0, ids, a, 1),
        (takeput.index_copy, a, 0, ids, a),
        (takeput.index_fill, a, 0, ids, 1.0),
        (takeput.index_reduce, a, 0, ids, a, "sum", True),
        (takeput.scatter_elements, a, grid, a, 0, "add"),
        (takeput.scatter_nd, a, grid, 1.0, "add"),
        (takeput.gather_dot, a, segments, a, ids),
        (takeput.gather_reduce, a, ids, segments, 2, "sum", None),
        *((takeput.segment_reduce, a, x, 2, "sum", 0) for x in (ids, segments)),
        (takeput.segment_softmax, a, ids, 2, 0),
    ]
    optional_arrays = "offsets", "weights", "alpha"
    for function, *arguments in calls:
        for place, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
            is_option = parameter.default is not parameter.empty and name not in optional_arrays
            if is_option and parameter.kind is not parameter.KEYWORD_ONLY:
                with pytest.raises(TypeError, match=rf"{name} cannot be an array; .* out="):
                    function(*arguments[:place], out)


@pytest.mark.quick
def test_a_mode_in_the_place_of_accumulate():
    with pytest.raises(TypeError, match="accumulate must be True or False, not 'clip'"):
        takeput.put(np.ones(2), [1], 5.0, "clip")
