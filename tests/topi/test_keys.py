"""`index`, `index_put` and `index_to_onnx` against NumPy's own indexing."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import takeput
from tests.support.levels import (
    assert_same,
    compile_graph,
    compile_topi,
    graph,
    prim_func,
    scheduled_rules,
)

r, A, S = np.arange, np.array, np.s_


@st.composite
def keyed(draw, arrays=2, masks=True):
    """An array and a key for it, with up to `arrays` index arrays."""
    shape = draw(
        hnp.array_shapes(
            min_dims=1, max_dims=4, min_side=draw(st.sampled_from([0, 1, 1, 1])), max_side=5
        )
    )
    bound = st.none() | st.integers(-7, 7) | st.sampled_from([-(2**63), 2**63 - 1])
    parts, block = [], draw(st.sampled_from([(2,), (3, 2), (0,)]))
    for length in shape:
        kind = draw(
            st.sampled_from(["slice", "slice"] + ["int", "array"] * bool(length) + ["mask"] * masks)
        )
        if kind == "int":
            parts.append(draw(st.integers(-length, length - 1)))
        elif kind == "array" and arrays:
            own = draw(st.sampled_from([block, block[-1:], (1,)]))
            parts.append(draw(hnp.arrays(np.int64, own, elements=st.integers(-length, length - 1))))
            arrays, masks = arrays - 1, False
        elif kind == "mask" and masks:
            parts.append(draw(hnp.arrays(bool, length)))
            arrays, masks = 0, False
        else:
            parts.append(
                slice(draw(bound), draw(bound), draw(bound.filter(lambda step: step != 0)))
            )
    begin = draw(st.integers(0, len(parts)))
    if draw(st.booleans()):
        parts[begin : draw(st.integers(begin, len(parts)))] = [...]
    for _ in range(draw(st.integers(0, 2))):
        parts.insert(draw(st.integers(0, len(parts))), None)
    return r(np.prod(shape), dtype=np.float32).reshape(shape), tuple(parts)


def with_operands(key):
    """The arrays of a key, and a function that puts stand-ins in their places."""

    def rebuild(operands):
        rest = iter(operands)
        return tuple(next(rest) if isinstance(part, np.ndarray) else part for part in key)

    return [part for part in key if isinstance(part, np.ndarray)], rebuild


def assigned(a, key, values, accumulate):
    expected = a.copy()
    if accumulate:
        flat = r(a.size).reshape(a.shape)[key]
        np.add.at(expected.reshape(-1), flat, np.broadcast_to(values, flat.shape).copy())
    else:
        expected[key] = values
    return expected


@settings(max_examples=60)
@given(keyed(), st.booleans(), st.integers(0, 2), st.booleans())
def test_random_keys_on_arrays(case, accumulate, dropped, as_tensor):
    a, key = case
    held = torch.from_numpy(a) if as_tensor else a
    assert_same(np.asarray(takeput.index(held, key)), np.asarray(a[key]))
    shape = a[key].shape[dropped:]
    values = -r(np.prod(shape), dtype=np.float32).reshape(shape)
    assert_same(
        np.asarray(takeput.index_put(held, key, values, accumulate)),
        assigned(a, key, values, accumulate),
    )


@pytest.mark.sample
@settings(max_examples=50)
@given(
    keyed(),
    st.booleans(),
    st.booleans(),
    st.sampled_from(["llvm", "llvm", "cuda-scrambled", "plain"]),
)
def test_random_keys_in_graphs(case, accumulate, symbolic, target):
    a, key = case
    arrays, rebuild = with_operands(key)
    symbolic &= len({x.shape for x in arrays}) < 2  # only a static 1 broadcasts
    read = compile_graph(lambda o, a, *xs: o.index(a, rebuild(xs)), [a, *arrays], target, symbolic)
    assert_same(read(a, *arrays), np.asarray(a[key]))
    shape = () if any(x.dtype == bool for x in arrays) else a[key].shape
    operands = [a, np.asarray(-1 - r(np.prod(shape), dtype=np.float32).reshape(shape)), *arrays]
    write = compile_graph(
        lambda o, a, v, *xs: o.index_put(a, rebuild(xs), v, accumulate), operands, target, symbolic
    )
    assert_same(write(*operands), assigned(a, key, operands[1], accumulate))


@settings(max_examples=400)
@given(keyed(arrays=1, masks=False), st.booleans())
@pytest.mark.quick
def test_random_keys_in_onnx_runtime(case, symbolic):
    a, key = case
    try:
        model = takeput.index_to_onnx(
            [f"n{k}" for k in range(a.ndim)] if symbolic else a.shape, a.dtype, key
        )
    except ValueError as error:
        backwards = any(
            isinstance(x, slice) and (x.step or 1) < 0 and (x.start or 0) < -1 for x in key
        )
        assert "apart from the index array" in str(error) or (symbolic and backwards)
        return
    onnx.checker.check_model(model, full_check=True)
    kinds = [node.op_type for node in model.graph.node]
    assert len(kinds) == len(set(kinds))
    assert_same(
        onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"input": a})[0],
        np.asarray(a[key]),
    )


@pytest.mark.quick
def test_onnx_keeps_names_and_uses_few_nodes():
    model = takeput.index_to_onnx(("batch", "tokens", 8), "float32", S[:, -1, ::2])
    assert [node.op_type for node in model.graph.node] == ["Slice", "Squeeze"]
    assert [
        x.dim_param or x.dim_value for x in model.graph.output[0].type.tensor_type.shape.dim
    ] == ["batch", 4]


@pytest.mark.parametrize(
    ("key", "error", "message"),
    [
        (S[[0], [1]], ValueError, r"a second index array: \[1\]"),
        (S[A([True, False])], ValueError, "a boolean mask"),
        (S[:, :, -2::-1], ValueError, r"slice\(-2, None, -1\) on the symbolic dimension 'n'"),
        (S[0, :, [1]], ValueError, "the integer 0 apart from the index array"),
        (S[2], IndexError, "index 2 is out of range for axis 0 of length 2"),
        (S[0.5], TypeError, "0.5"),
    ],
)
@pytest.mark.quick
def test_onnx_refusals(key, error, message):
    with pytest.raises(error, match=message):
        takeput.index_to_onnx((2, 3, "n"), np.float32, key)


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("level", [compile_topi, compile_graph])
@pytest.mark.parametrize(
    ("a", "key"),
    [
        (r(3), S[9:-9:-1,]),
        (r(5), S[3:1,]),
        (r(5), S[0 : 5 : 2**63 - 1,]),
        (r(12).reshape(3, 4), S[:, -1]),
        (r(120).reshape(4, 5, 6), S[A([0, 1, 3]), :, A([5, 0, -1])]),
    ],
)
def test_cases(level, a, key, symbolic):
    arrays, rebuild = with_operands(key)
    assert_same(
        level(lambda o, a, *xs: o.index(a, rebuild(xs)), [a, *arrays], "llvm", symbolic)(
            a, *arrays
        ),
        a[key],
    )
    assert_same(takeput.index(a, key), a[key])


@pytest.mark.parametrize("level", [compile_topi, compile_graph])
def test_gathers_in_definitions_and_graphs(level):
    a, points = r(12).reshape(3, 4), A([[-1, -1], [0, -2]], np.int32)
    assert_same(level(lambda o, *x: o.gather_nd(*x), [a, points])(a, points), A([11, 2]))
    assert_same(
        level(lambda o, *x: o.gather_elements(*x, 1), [a, points])(a, points), A([[3, 3], [4, 6]])
    )
    along = level(lambda o, *x: o.take_along_axis(*x, 1), [a, points[1:]])
    assert_same(along(a, points[1:]), A([[0, 2], [4, 6], [8, 10]]))
    with pytest.raises(ValueError, match=r"longer on axis 0 \(2 is outside 0 to 1\)"):
        level(lambda o, *x: o.gather_elements(*x, 1), [a, points], "llvm", True)(a[:1], points)


@pytest.mark.quick
def test_a_basic_key_is_a_view_or_affine():
    a = r(24).reshape(4, 6)
    assert np.shares_memory(takeput.index(a, S[1, None, ::-2]), a)
    assert list(
        scheduled_rules(graph(lambda o, a: o.index(a, S[1, None, ::-2]), [a])).values()
    ) == [["elementwise"]]


@pytest.mark.thinned("sample", "sweep")
@pytest.mark.parametrize(
    "key",
    [
        S[True],
        S[False, 1],
        S[..., A([[True, False]] * 3)],
        S[A([True, False]), :, [0, 1]],
        S[[]],
        (),
    ],
)
def test_masks_and_oddities_on_arrays(backend, key):
    a = r(12.0).reshape(2, 3, 2)
    assert_same(takeput.index(a, key), a[key])
    assert_same(takeput.index_put(a, key, -a[key]), assigned(a, key, -a[key], False))


def test_a_long_mask(backend, rng):
    a = rng.random((700, 300))
    assert_same(takeput.index(a, a > 0.7), a[a > 0.7])
    assert_same(takeput.index(a.T, a.T > 2), a[a > 2])


def test_index_put_in_place_and_into_out():
    a, out = r(6), np.zeros(6, int)
    assert takeput.index_put(a, S[::2], 9, out=out) is out
    assert takeput.index_put(a, S[[1, 1]], 5, accumulate=True, out=a) is a
    assert_same(np.stack([a, out]), A([[0, 11, 2, 3, 4, 5], [9, 1, 9, 3, 9, 5]]))
    with pytest.raises(IndexError):
        takeput.index_put(a, [0, 6], 7, out=out)
    assert out[0] == 9
    with pytest.raises(ValueError, match="out overlaps values"):
        takeput.index_put(a, S[1:], a[:-1], out=a)


@pytest.mark.parametrize(
    ("key", "error", "message"),
    [
        (S[0, 0, 0], IndexError, "indexes 3 axes of an array of rank 2"),
        (S[..., ...], IndexError, "at most one"),
        (S[:, 3], IndexError, "index 3 is out of range for axis 1 of length 3"),
        (S[1:, [0, -4]], IndexError, "index -4 is out of range for axis 1 of length 3"),
        (S[::0], ValueError, "step cannot be 0"),
        (S[1.5], TypeError, "1.5"),
        (S[A([1.0])], TypeError, "float64"),
        (S[A([True])], IndexError, r"mask of shape \(1,\)"),
        (S[[0, 1], [0, 1, 2]], ValueError, "do not broadcast"),
    ],
)
def test_bad_keys(key, error, message):
    a = r(6).reshape(2, 3)
    with pytest.raises(error, match=message):
        takeput.index(a, key)
    with pytest.raises(error, match=message):
        compile_graph(lambda o, a: o.index(a, key), [a])(a)


@pytest.mark.quick
def test_masks_that_a_kernel_cannot_take_are_refused_by_name():
    arrays = r(4.0).reshape(2, 2), A([True, False])
    with pytest.raises(ValueError, match="a boolean mask takes one value"):
        prim_func(lambda o, a, m: o.index_put(a, m, a), arrays)
    with pytest.raises(TypeError, match="mask cannot stand beside another array"):
        prim_func(lambda o, a, m: o.index_put(a, (m, m), 1), arrays)
    with pytest.raises(TypeError, match="mask gives a run-time length"):
        prim_func(lambda o, a, m: o.index(a, m), arrays)
