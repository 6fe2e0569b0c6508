"""Expressions on arrays: their types, their errors, and their ways to write."""

import re

import numpy as np
import pytest

import takeput
from takeput import expression, runtime
from tests.support import backends
from tests.support.levels import assert_same

SPMM = "y[dst[e], k] += w[e] * x[src[e], k]"
V, I = np.float32([1, 2, 3]), np.int64([2, 0, 2])  # noqa: E741


@pytest.fixture
def graph(rng):
    """Whole numbers, whose sums are exact in any order, and enough of them for threads."""
    src, dst = rng.integers(0, 300, (2, 20_000))
    x, w = (rng.integers(-3, 4, shape).astype("f") for shape in ((300, 24), 20_000))
    expected = np.zeros_like(x)
    np.add.at(expected, dst, w[:, None] * x[src])
    return {"x": x, "w": w, "src": src, "dst": dst}, expected


def test_a_target_is_a_shape_an_array_or_a_destination(graph):
    (given, expected), f = graph, expression(SPMM)
    for _ in range(2):
        assert_same(f(**given, y=(300, 24)), expected)
        first = np.ones_like(expected)
        assert_same(f(**given, y=first), expected + 1)
        assert (first == 1).all()
        assert f(**given, y=first, out=first) is first
        assert_same(first, expected + 1)
    given["src"][-1] = 300
    with pytest.raises(IndexError, match="index 300 is out of range for axis 0 of x of length 300"):
        f(**given, y=first, out=first)
    assert_same(first, expected + 1)


def test_segments_stand_for_their_ids_and_spare_the_sort(graph):
    (given, expected), f = graph, expression(SPMM)
    given["dst"] = takeput.Segments(given["dst"], 300)
    assert_same(f(**given), expected)
    assert "scatter" not in f.explain(**given)
    assert_same(f(**given, y=(301, 24))[:300], expected)


@pytest.mark.sample
def test_segments_that_a_line_has_written_lose_their_grouping():
    f = expression("ids[e] = 0; y[ids[e], k] += x[e, k]")
    assert f(ids=takeput.Segments([1, 0], 2), x=[[1], [2]], y=(2, 1)).tolist() == [[3], [0]]


@pytest.mark.sample
def test_any_strides_and_byte_order(graph):
    (given, expected), f = graph, expression(SPMM)
    given["x"], given["src"] = np.asfortranarray(given["x"]), given["src"].astype(">i4")
    given["w"] = np.repeat(given["w"][::-1], 2)[::-2]
    out = np.empty((300, 48), "f")[:, ::2]
    assert f(**given, y=(300, 24), out=out) is out
    assert_same(out, expected)


def test_a_gather_follows_fortran_order():
    f, a = expression("y[n, k] = a[i[n], k]"), np.arange(12.0).reshape(3, 4)
    for order in "FCF":
        assert_same(found := f(i=I, a=np.array(a, order=order)), a[I])
        assert found.flags.f_contiguous == (order == "F")


def test_a_write_in_place_may_be_any_line():
    y = V.copy()
    assert expression("out[n] += 2 * v[n]")(out=y, v=V) is y
    assert_same(y, 3 * V)


def test_a_warm_call_with_new_lengths_and_numbers_compiles_nothing(monkeypatch):
    f = expression("y[n] = scale * v[i[n] + shift]")
    f(v=V, i=I, scale=1.5, shift=0)
    monkeypatch.setattr(runtime.kernels, "get", None)  # nor does it leave the short path
    assert_same(
        f(v=np.float32([5, 6, 7, 8]), i=np.int64([1, 2]), scale=-2.0, shift=1),
        np.float32([-14, -16]),
    )


def test_lines_fuse_so_that_no_row_is_written_for_an_edge(graph):
    given, _ = graph
    f = expression("m[e, k] = x[src[e], k]; n[e, k] = m[e, k] * w[e]; y[dst[e], k] += n[e, k]")
    for dst in given["dst"], takeput.Segments(given["dst"], 300):
        assert "gather rows" not in f.explain(**given | {"dst": dst}, y=(300, 24))


@pytest.mark.quick
def test_explain_gives_ranges_rules_and_derivatives(graph):
    text = expression(SPMM).explain(**graph[0], y=(300, 24))
    assert "for e in range(20000), axis 0 of dst" in text
    assert "scatter rows" in text
    assert "d_x[src[e], k] += d_y[dst[e], k] * w[e]" in text


@pytest.mark.parametrize(
    "text",
    ["y[i[n]] += v[n]", "s += v[i[n]]"]
    + [
        pytest.param(x, marks=pytest.mark.sample)
        for x in ["y[i[n], k] += v[n]", "y[k] += v[n] * u[k]"]
    ],
)
def test_a_sum_of_a_million_floats_stays_accurate(text):
    given = {"v": np.full(10**6, 1000.1, "f"), "i": np.zeros(10**6, int), "u": np.ones(5, "f")}
    given = {k: x for k, x in given.items() if f"{k}[" in text}
    shape = {"y": (1, 5)[: 1 + ("k" in text)]} if text.startswith("y[i") else {}
    np.testing.assert_allclose(expression(text)(**given, **shape), 1000.1e6, rtol=1e-5)


U8, HUGE = np.uint8([200, 100, 3]), np.int64([2**62, -(2**63), 7])
NANS = np.float32([np.nan, np.inf, -1.5])
VALUES = [
    ("y[n] = a[n] + a[n]", U8, np.uint8([144, 200, 6])),
    ("y += a[n]", U8, np.array(303, "uint64")),
    ("y[n] = a[n] / 2", U8, np.float32([100, 50, 1.5])),
    ("y[n] = (a[n] > 5) + (a[n] > 150)", U8, np.int64([2, 1, 0])),
    ("y[n] = a[n] < 300 and a[n] != 3", U8, np.array([True, True, False])),
    ("y[n] = a[(a[n] + a[n]) // 200]", U8, np.uint8([3, 100, 200])),
    ("y[n] = a[n] + n * n + a[2 * n - 3]", I, np.int64([4, 3, 6])),
    ("y[n] = " + "tanh(" * 12 + "a[n]" + ")" * 12, np.zeros(40, "f"), np.zeros(40, "f")),
    ("y[n] = " + "a[" * 8 + "n" + "]" * 8, np.int64([1, 2, 0]), np.int64([2, 0, 1])),
    ("t[n] = a[n] if a[n] > 5 else -1; y[n] = t[n] * 0.5", U8, np.float32([100, 50, 127.5])),
    ("y[n] = max(a[n], -1)", np.uint64([5]), np.uint64([5])),
    (
        "y[n] = min(a[n] / 0, 1e39) + (1 / (1 - 1) < 0)",
        V - 2,
        np.float32([-np.inf, np.nan, np.inf]),
    ),
    ("y[n] = a[n] == 0.1", np.float16([0.1, 0.2]), np.array([True, False])),
    ("y[n] = a[n] * 4 % 7", HUGE, np.int64([0, 0, 0])),
    ("y[n] = a[n] // -1 - abs(a[n])", HUGE, np.int64([-(2**63), 0, -14])),
    ("y[n] = a[n] > -1", np.uint64([2**63, 0]), np.array([True, True])),
    ("y[n] = int(a[n])", NANS, np.int64([-(2**63), 2**63 - 1, -1])),
    ("y[n] = a[n] - a[n]", NANS, np.float32([np.nan, np.nan, 0])),
    ("y[n] = (a[n] + 8388608) - 8388608", np.float32([0.3, 1.7]), np.float32([0, 2])),
    ("y[n] = 0 / sqrt(a[n])", NANS, np.float32([np.nan, 0, np.nan])),
    ("y[n] = a[n] != a[n]", NANS, np.array([True, False, False])),
    ("y[n] = not a[n] < 0", NANS, np.array([True, True, False])),
    ("y[n] = min(a[n], 0)", NANS, np.float32([np.nan, 0, -1.5])),
    ("y = max(y, a[n])", NANS, np.array(np.nan, "f")),
    ("y[n] = a[n] // -2 + a[n] % -2", V, np.float32([-2, -1, -3])),
    ("y[n] = a[floor(a[n] / 2)] or 9", V - 1, np.float32([9, 9, 1])),
    ("y[n] = a[n] * a[n] / 1024", np.float16([1024, 2]), np.float16([1024, 2**-8])),
    ("y[n] = erf(a[n]) + tanh(a[n])", np.float64([1e-9]), np.float64([2.1283791670955126e-9])),
]


@pytest.mark.parametrize(
    "kernels", ["llvm", pytest.param("cuda-scrambled", marks=pytest.mark.sample)]
)
@pytest.mark.parametrize(("text", "a", "expected"), VALUES, ids=[x[0] for x in VALUES])
def test_types_and_arithmetic(text, a, expected, kernels, monkeypatch):
    backends.use(kernels, monkeypatch)
    found = expression(text)(a=a)
    if expected.dtype == "float64":
        np.testing.assert_allclose(found, expected, rtol=1e-15, strict=True)
    else:
        assert_same(found, expected)


@pytest.mark.parametrize("mode", ["raise", "fast"])
@pytest.mark.filterwarnings("ignore:.*mode='fast'")
def test_a_branch_that_is_not_taken_is_neither_checked_nor_read(mode):
    f = expression("y[n] = v[j[i[n]]] if i[n] < 3 else -1", mode)
    assert_same(f(v=V, j=I, i=np.int64([1, 2**50])), np.float32([1, -1]))
    assert_same(f(v=V[:0], j=I[:0], i=np.int64([3, 4])), np.float32([-1, -1]))


def test_a_number_may_be_numpys_or_a_boolean():
    assert_same(expression("y[n] = v[n] * a + b")(v=V, a=np.float64(2), b=True), 2 * V + 1)


def test_an_integer_divisor_of_zero_raises():
    with pytest.raises(ZeroDivisionError):
        expression("y[n] = 1 // i[n]")(i=I)


def test_names_stay_text(backend):
    f = expression("größe[float] = main[double[float]]")
    assert_same(f(main=V, double=I), V[I])
    with pytest.raises(IndexError, match=r"axis 0 of \\u03b1"):
        expression("y[n] = α[i[n]]")(α=V[:2], i=I)  # noqa: RUF001


@pytest.mark.parametrize(
    ("text", "message", "marked"),
    [
        ("y[n] -= v[n]", "a statement must be", "y[n] -= v[n]"),
        ("y[n] = v[n] +", "invalid syntax", ""),
        ("y[n] = v[1:]", "a slice is not allowed", "1:"),
        ("y[n] = v.T[n]", "this syntax is not allowed", "v.T[n]"),
        ("y[n] = __import__('os')", "unknown function", "__import__('os')"),
        ("y[n] = v[n] + 'a'", "this syntax is not allowed", "'a'"),
        ("y[n] = exp(v[n], 2)", "exp takes 1", "exp(v[n], 2)"),
        ("for n in grid(v.shape[0]): y[n] = v[n]", "a statement must be", None),
        ("y[n] = where(v[n], 1, 2)", "unknown function", "where(v[n], 1, 2)"),
        ("y[n] = v[n] * u[n]", "no array is passed for u", "u[n]"),
        ("y[n] = v[n] * alpha", "alpha has no range", "alpha"),
        ("y[n] = v[n] + v", "v is an array", "v"),
        ("y[n] = v[n] + v[m]", "m is not in the target", "m"),
        ("y[n] = v[n] + y[n - 1]", "y is read by the statement that writes it", "y[n - 1]"),
        ("y[n] += v[n, k]", "v has shape (3,), but 2 subscript(s)", "v[n, k]"),
        ("y[n + 1] = v[n]", "pass its shape as y=", "n + 1"),
        ("t[n] = v[n]\ny[n] = v[n]", "no later line reads t", "t[n]"),
        ("é[n] = u[n]", "the text does not use v", "é[n]"),
        ("y[n] = " + "-" * 200 + "v[n]", "the limit of nesting is 100", None),
        ("y[n] = " + "(" * 3000 + "v[n]" + ")" * 3000, "too many nested", None),
        ("y[n] = " + "v[" * 9 + "n" + "]" * 9, "subscripts nest at most 8 deep", "v[n]"),
        ("y += " + "*".join(f"v[n{k}]" for k in range(9)), "9 loops; the limit is 8", "y"),
        ("y[n] += v[n]\n" * 65, "the limit is 64 lines", "y[n] += v[n]"),
        ("y[n] = v[n]" + " " * 10_000, "above the limit of 10,000", None),
        ("# nothing", "no statement", None),
    ],
    ids=lambda x: str(x)[:24],
)
@pytest.mark.quick
def test_bad_text_is_refused_with_its_place(text, message, marked):
    with pytest.raises(ValueError, match=re.escape(message)) as caught:
        expression(text)(v=V)
    if marked is not None:
        *_, row, marks = str(caught.value).split("\n")
        assert row[marks.index("^") : len(marks)] == marked


def test_bad_operands_are_refused():
    f = expression("y[i[n]] += v[n]")
    assert_same(f(v=V, i=I, y=3), np.float32([2, 0, 4]))
    for changed, kind, message in [
        ({"v": V[:2]}, ValueError, r"n runs along axis 0 of v \(2\) and axis 0 of i \(3\)"),
        ({"y": -1}, ValueError, "a length of y cannot be negative"),
        ({"y": (3, 2)}, ValueError, r"y has shape \(3, 2\), but 1 subscript"),
        ({"y": 1.5}, ValueError, "y is a target"),
        ({"v": 1.5}, ValueError, "v has subscripts"),
        ({"i": V}, TypeError, "a subscript must be an integer, not float32"),
        ({"y": I}, TypeError, "y has type int64, which cannot hold float32"),
        ({"v": V.astype(complex)}, TypeError, "v has type complex128"),
    ]:
        with pytest.raises(kind, match=message):
            f(**{"v": V, "i": I, "y": 3} | changed)
    with pytest.raises(ValueError, match="unknown mode 'rasie'"):
        expression("y[n] = v[n]", "rasie")
