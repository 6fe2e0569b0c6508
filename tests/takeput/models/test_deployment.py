"""A compiled model as a guest in a process, and its file."""

import json
import os
import re
import signal
import stat
import struct
import subprocess
import sys
import threading
from functools import partial

import numpy as np
import pytest
import torch
import tvm
from onnx.parser import parse_model
from tvm import relax

import relay_ops
import takeput
from relay_ops.pipeline import STATE
from schedules.machine import ARCHITECTURE, cpu_features
from takeput.models import _library, _model, _verify, draft_of
from tests.support.levels import assert_same, module_of, n
from tests.support.processes import ROOT, python, run_python

A, op = np.array, relax.op
MASKED = """<ir_version: 10, opset_import: ["": 20]>
model (float[n] x, bool[n] mask) => (kept, total) {
    kept = Compress(x, mask) total = ReduceSum<keepdims=0>(x) }"""
INPUTS = np.float32([1, 2, 3]), A([True, False, True])


@pytest.fixture(scope="module")
def model():
    return takeput.compile(parse_model(MASKED), verify=INPUTS)


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    model.save(path := tmp_path_factory.mktemp("models") / "model.so")
    return path


def test_the_signature(model, saved):
    for each in (model, takeput.load(saved)):
        assert each.inputs == (("x", "float32", ("n",)), ("mask", "bool", ("n",)))
        assert each.outputs == (("kept", "float32", (None,)), ("total", "float32", ()))
        assert each.output_names == ("kept", "total") and each.outputs[0].dtype == "float32"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("x", "3 of 3 elements, first at"),
        ("Compress(x, mask)", r"it is float32 \(2,\), not float32 \(3,\)"),
    ],
)
def test_verify_raises_on_a_difference(model, change, message):
    inputs = {"x": INPUTS[0], "mask": INPUTS[1] | (change == "x")}
    other = MASKED.replace("Compress(x, mask)", "Neg(x)")
    with pytest.raises(ValueError, match=f"'kept' differs from that of ONNX Runtime: {message}"):
        _verify.compare_with_source(model, parse_model(other), inputs)


def test_verify_of_a_graph_and_of_inputs_that_its_source_refuses():
    module = module_of(lambda _, i: relay_ops.take(A([5.0, 6]), i, 0, "raise"), ([n], "int64"))
    assert_same(takeput.compile(module, verify=A([1]))([0]), A([5.0]))
    with pytest.raises(ValueError, match=r"cannot run these inputs.*index 2"):
        takeput.compile(module, verify=A([2]))
    with pytest.raises(ValueError, match="must be True or False"):
        takeput.compile(module, check_indices="strict")


def test_memory_is_flat_and_the_file_may_be_overwritten(saved, tmp_path):
    script = f"""
import shutil, sys, numpy as np, takeput
def megabytes(): return int(open("/proc/self/statm").read().split()[1]) * 4096 // 10**6
def is_mapped(): return "takeput-model" in open("/proc/self/maps").read()
model = takeput.load(shutil.copy({str(saved)!r}, {str(tmp_path)!r}))
open({str(tmp_path / "model.so")!r}, "wb").write(bytes(100_000))
x = np.random.default_rng(0).random(10**6, np.float32)
assert np.array_equal(model(x, x < 0.5)[0], x[x < 0.5]) and is_mapped()
before = megabytes()
for density in np.linspace(0, 1, 300):
    model(x, x < density)
del model
print(megabytes() - before < 30, is_mapped(), "tvm" in sys.modules)
"""
    assert run_python(script) == "True False False\n"


def test_a_forked_child_calls_a_model_that_another_thread_was_inside(tmp_path):
    def body(builder, ids, counts):
        counts = builder.emit(relay_ops.put(counts, ids, 1, accumulate=True))
        return relax.Tuple([op.sum(counts), counts])

    module = module_of(body, ([n], "int64"), ([64], "int64"))
    module["main"] = module["main"].with_attr(STATE, [tvm.runtime.tensor(np.zeros(64, int))])
    takeput.compile(module).save(tmp_path / "model.so")
    script = f"""
import os, signal, threading, time, numpy as np, takeput
model, ids = takeput.load({str(tmp_path / "model.so")!r}), np.arange(10**6) % 64
def keep_calling():
    while True: model(ids)
threading.Thread(target=keep_calling, daemon=True).start()
for turn in range(10):
    time.sleep(0.013)
    if not os.fork():
        signal.alarm(60)
        os._exit(int(model(ids) % len(ids) != 0))  # no call is half done
    print(os.wait()[1], end="", flush=True)
os._exit(0)
"""
    assert run_python(script, TVM_NUM_THREADS="2") == "0" * 10


def test_saving_follows_a_link_and_keeps_the_mode(saved, tmp_path):
    private, link = tmp_path / "private.so", tmp_path / "link.so"
    private.touch(0o600)
    link.symlink_to(private)
    takeput.load(saved).save(link)
    assert link.is_symlink() and stat.S_IMODE(private.stat().st_mode) == 0o600
    assert private.read_bytes() == saved.read_bytes()


def test_a_damaged_file_is_refused_before_any_of_its_code_runs(saved, tmp_path, monkeypatch):
    contents, path, loaded = saved.read_bytes(), tmp_path / "model.so", []
    monkeypatch.setattr(_library, "load_library", loaded.append)
    zeroed = (
        (contents[:at] + bytes(4096) + contents[at + 4096 :])[: len(contents)]
        for at in range(0, len(contents), 1024)
    )
    renamed = contents.replace(b'"name": "kept"', b'"name": "kepu"')
    damaged = [x for x in (*zeroed, renamed) if x != contents]
    assert len(damaged) > 21 and damaged[-1] == renamed
    for each in damaged:
        path.write_bytes(each)
        with pytest.raises(ValueError, match=r"damaged|truncated"):
            takeput.load(path)
    assert not loaded
    assert takeput.load(path, verify_checksum=False).output_names == ("kepu", "total")


def test_the_next_save_removes_the_draft_of_one_that_was_killed(saved, tmp_path):
    script = f"""
import os, signal, takeput
model = takeput.load({str(saved)!r})
os.fsync = lambda file: os.kill(os.getpid(), signal.SIGKILL)
model.save({str(tmp_path / "killed.so")!r})
"""
    assert python("-c", script).returncode == -signal.SIGKILL and any(tmp_path.iterdir())
    (tmp_path / ".takeput-settings").mkdir()
    with draft_of(tmp_path / "slow", ".txt") as draft:
        draft.write_text("a save that is still going on")
        takeput.load(saved).save(tmp_path / "model.so")
    assert sorted(x.name for x in tmp_path.iterdir()) == [".takeput-settings", "model.so", "slow"]
    assert (tmp_path / "slow").read_text() == "a save that is still going on"


def test_saving_into_a_pipe(saved, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    received = []
    reader = threading.Thread(target=lambda: received.append(pipe.read_bytes()), daemon=True)
    reader.start()
    takeput.load(saved).save(pipe)
    reader.join(60)
    assert pipe.is_fifo() and received == [saved.read_bytes()]


@pytest.mark.parametrize(
    "damage",
    [
        b"{\xff",
        b"[]",
        {"inputs": 5},
        {"inputs": [{"name": "x"}]},
        {"device": "tpu"},
        {"outputs": []},
        {"format_version": "2"},
        {"colour": 1},
        {"crc32": None},
    ],
    ids=str,
)
def test_a_damaged_manifest_is_named(model, saved, tmp_path, damage):
    (length,) = struct.unpack_from("<Q", contents := saved.read_bytes(), -24)
    text = (
        damage
        if isinstance(damage, bytes)
        else json.dumps(model.manifest.as_json() | {"crc32": 0} | damage).encode()
    )
    footer = struct.pack("<QQ8s", length, len(text), b"takeput")
    (tmp_path / "model.so").write_bytes(contents[:length] + text + footer)
    with pytest.raises(ValueError, match="has a damaged manifest"):
        takeput.load(tmp_path / "model.so")


@pytest.mark.skipif(
    "egpr" in cpu_features() or ARCHITECTURE != "x86_64", reason="it could run here"
)
def test_a_model_that_needs_apx_is_refused(tmp_path):
    target = {"kind": "llvm", "mcpu": "diamondrapids"}
    takeput.compile(module_of(lambda _, x: op.negative(x), ([n], "int64")), target).save(
        tmp_path / "model.so"
    )
    with pytest.raises(RuntimeError, match=r"lacks \(.*egpr"):
        takeput.load(tmp_path / "model.so")


def test_a_repeated_call_takes_and_refuses_what_the_first_does(model, monkeypatch):
    x, mask = INPUTS
    model(torch.from_numpy(x), mask)
    with monkeypatch.context() as patch:
        patch.setattr(_model, "matched", None)  # so that only the short call can serve these
        assert model(x, mask)[0].tolist() == model(mask=mask, x=x)[0].tolist() == [1, 3]
        kept, total = model(torch.from_numpy(x), mask)
        assert kept.tolist() == [1, 3] and total.shape == () and isinstance(kept, torch.Tensor)
        assert model(x, mask & False)[0].shape == (0,)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), "f4", offset=1)
    negated = torch._neg_view(torch.from_numpy(-x))
    for unusual in np.repeat(x, 2)[::2], unaligned, x.tolist(), negated:
        assert model(unusual, mask)[0].tolist() == [1, 3]
    for wrong, message in (x[:2], "has shape"), (x[None], "has shape"), (x.view("i4"), "has type"):
        for given in wrong, torch.from_numpy(wrong):
            with pytest.raises((TypeError, ValueError), match=message):
                model(given, mask)
    with pytest.raises(TypeError, match="'mask' is missing"):
        model(x)


def test_a_loaded_model_holds_its_weights_once_and_can_save_them(tmp_path):
    table = np.arange(4e6).reshape(-1, 4)
    module = module_of(lambda _, i: relay_ops.take(table, i, 0, "raise"), ([n], "int64"))
    takeput.compile(module).save(first := tmp_path / "first.so")
    script = f"""
import os, numpy as np, takeput, takeput.models._model
def held():
    pages = int(open("/proc/self/statm").read().split()[1])
    files = [f"/proc/self/fd/{{x}}" for x in os.listdir("/proc/self/fd")]
    copies = [x for x in files if os.path.exists(x) and "takeput-model" in os.readlink(x)]
    return pages * 4096 + sum(os.stat(x).st_blocks * 512 for x in copies)
before, model = held(), takeput.load({str(first)!r})
print(model(np.array([-1]))[0, -1], held() - before < {1.3 * table.nbytes})
model.save({str(tmp_path / "second.so")!r})
"""
    assert run_python(script) == "3999999.0 True\n"
    assert (tmp_path / "second.so").read_bytes() == first.read_bytes()


def test_the_manuals_program_in_c_runs_a_saved_model(tmp_path):
    table = np.arange(2000 * 256, dtype="f4").reshape(2000, 256)
    body = lambda _, ids: op.sum(relay_ops.take(table, ids, 0, "raise"), 1)  # noqa: E731
    takeput.compile(module_of(body, ([n], "int64"))).save(tmp_path / "model.so")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    script = re.search(
        r"## From C\n.*?```sh\n(.*?)```", (ROOT / "docs/models.md").read_text(), re.S
    )
    path = {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    run = partial(
        subprocess.run, cwd=tmp_path, env=os.environ | path, capture_output=True, text=True
    )
    built = run(["sh", "-ec", script[1]])
    assert (built.returncode, built.stderr, len(built.stdout.split())) == (0, "", 3)
    ids = np.arange(5000) % 200  # enough for threads
    found = run(["./run_model", "./model.so", *map(str, ids)]).stdout.split()
    np.testing.assert_allclose(np.float32(found), table[ids].sum(1), rtol=1e-6)
    refused = run(["./run_model", "./model.so", "2000"])
    assert refused.returncode == 1 and refused.stderr.startswith("IndexError: take: index 2000")
