"""Compiled models: calling, saving, loading, and TVM's own operators in them."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from tvm import relax

import takeput
from tests.support.levels import assert_same, compile_module, graph, scheduled_rules
from tests.support.processes import run_python

r, A, op = np.arange, np.array, relax.op
TABLE, IDS = r(12.0).reshape(4, 3), A([3, -1])


def lookup(scale=1.0, target="llvm"):
    return takeput.compile(
        graph(lambda o, i: o.take(TABLE * scale, i, 0, "raise"), [IDS], True), target
    )


def test_inputs_by_position_or_name_in_any_layout():
    model = takeput.compile(
        graph(lambda o, a, i: relax.Tuple([o.take(a, i, 1), a]), [TABLE, IDS], True)
    )
    assert model.input_names == ("x0", "x1")
    for a in (
        TABLE,
        np.asfortranarray(TABLE),
        TABLE.astype(">f8"),
        np.broadcast_to(TABLE, (4, 3)),
        TABLE[:0],
    ):
        taken, same = model(a, x1=[2])
        assert_same(taken, TABLE[: len(a), 2:])
        assert taken.flags.writeable
        assert not np.shares_memory(same, a)
    assert isinstance(model(torch.from_numpy(TABLE), IDS)[0], torch.Tensor)


def test_results_outlive_later_calls():
    model = lookup()
    first = model(IDS)
    for length in range(40):
        model(np.zeros(length, int))
    assert_same(first, TABLE[IDS])


@pytest.mark.parametrize(
    ("arrays", "named", "error", "message"),
    [
        ([], {}, TypeError, "input 'x0' is missing"),
        ([], {"ids": IDS}, TypeError, "input 'ids' is unknown; the model's inputs are x0"),
        ([IDS], {"x0": IDS}, TypeError, "given twice"),
        ([IDS, IDS], {}, TypeError, "2 inputs were given"),
        ([IDS * 1.0], {}, TypeError, "has type float64, but must be int64"),
        ([IDS[None]], {}, ValueError, r"has shape \(1, 2\), but must have \(n"),
    ],
)
def test_bad_inputs(arrays, named, error, message):
    with pytest.raises(error, match=message):
        lookup()(*arrays, **named)


def test_a_fresh_process_loads_it(tmp_path):
    lookup().save(tmp_path / "model.so")
    script = f"""
import takeput
model = takeput.load({str(tmp_path / "model.so")!r})
try:
    model(x0=[4])
except IndexError as error:
    print(error, model([1] * 100_000).sum())
"""
    assert run_python(script) == "take: index 4 is out of range for axis 0 of length 4 1200000.0\n"


def test_saving_over_a_loaded_model(tmp_path):
    path = tmp_path / "model.so"
    lookup().save(path)
    old = takeput.load(path)
    lookup(2.0).save(path)
    old.save(tmp_path / "copy")
    assert_same(takeput.load(path)(IDS), 2 * TABLE[IDS])
    assert_same(takeput.load(tmp_path / "copy")(IDS), old(IDS))
    assert_same(old(IDS), TABLE[IDS])


def test_a_failed_save_leaves_the_file_whole(tmp_path, monkeypatch):
    path = tmp_path / "model.so"
    path.write_text("precious")
    monkeypatch.setenv("CXX", "/bin/false")
    with pytest.raises(RuntimeError):
        lookup().save(path)
    assert [(x.name, x.read_text()) for x in tmp_path.iterdir()] == [("model.so", "precious")]


def test_files_that_cannot_run_are_refused(tmp_path):
    path, model = tmp_path / "model.so", lookup()
    model.save(path)
    for damaged in (path.read_bytes()[:5000], path.read_bytes()[100:], b""):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="not a saved takeput model, or is truncated"):
            takeput.load(path)
    model._manifest = replace(model._manifest, format_version=99)
    model.save(path)
    with pytest.raises(ValueError, match="format version 99; upgrade"):
        takeput.load(path)


def test_a_missing_cpu_feature_is_a_message(tmp_path):
    # No CPU made since 2016 has XOP.
    model = lookup(
        target=json.dumps({"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "bdver4"})
    )
    model.save(tmp_path / "model.so")
    for attempt in (lambda: model(IDS), lambda: takeput.load(tmp_path / "model.so")):
        with pytest.raises(RuntimeError, match=r"needs CPU features this one lacks \(.*xop"):
            attempt()


STOCK = {
    "take": (lambda a, i: op.take(a, i, 0), TABLE[IDS]),
    "take, wrap": (lambda a, i: op.take(a, i, 1, mode="wrap"), TABLE[:, [0, 2]]),
    "take, nan": (lambda a, i: op.take(a, i, 0, mode="nan"), A([TABLE[3], [np.nan] * 3])),
    "take, one": (lambda a, i: op.take(a, relax.prim_value(1), 0), TABLE[1]),
    "gather_elements": (lambda a, i: op.gather_elements(a, op.reshape(i, (1, 2))), A([[9.0, 10]])),
    "gather_nd": (lambda a, i: op.gather_nd(a, op.reshape(i, (1, 2))), A([11.0])),
    "index_tensor": (lambda a, i: op.index_tensor(a, [i]), TABLE[IDS]),
    "index_put": (
        lambda a, i: op.index_put(
            a, [i, op.multiply(i, op.zeros_like(i))], op.ones((2,), "float64"), True
        ),
        TABLE + 2 * (TABLE == 9),
    ),
    "scatter_nd": (
        lambda a, i: op.scatter_nd(a, op.reshape(i, (2, 1)), op.ones((2, 3), "float64"), "add"),
        TABLE + 2 * (TABLE > 8),
    ),
    "scatter_elements": (
        lambda a, i: op.scatter_elements(a, op.reshape(i, (2, 1)), op.ones((2, 1), "float64")),
        np.where(TABLE == 9, 1, TABLE),
    ),
}


@pytest.mark.parametrize("name", STOCK)
def test_tvms_own_operators_become_ours(name):
    call, expected = STOCK[name]
    module = graph(lambda _, *operands: call(*operands), [TABLE, IDS])
    assert any("takeput" in kernel for kernel in scheduled_rules(module))
    assert_same(compile_module(module)(TABLE, IDS), expected)
