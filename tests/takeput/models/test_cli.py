import logging
import os
import sys
import time

import numpy as np
import onnx
import pytest
import torch

import takeput
from takeput.cli import _progress, main
from tests.support.models import onnx_model
from tests.support.processes import python

TABLE = np.arange(4000, dtype=np.float32).reshape(1000, 4)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gather = onnx.helper.make_node("Gather", ["table", "ids"], ["y"])
    model = onnx_model([gather], {"ids": ("int64", ["n"])}, {"table": TABLE})
    onnx.save(model, "model.onnx", save_as_external_data=True, location="weights.bin")
    np.savez("inputs.npz", ids=[2, -1])
    return tmp_path


def test_compile_then_run(folder, capsys):
    assert main(["compile", "model.onnx", "-o", "model.so"]) == 0
    assert capsys.readouterr() == (
        "model.so: inputs ids\nIndexing kernels:\n  1 x take: gather rows\n",
        "",
    )
    for model in ("model.so", "model.onnx"):
        assert main(["run", model, "inputs.npz", "-o", "out.npz"]) == 0
        np.testing.assert_array_equal(np.load("out.npz")["y"], TABLE[[2, -1]])
        (folder / "out.npz").unlink()


def test_verify_show_and_named_outputs(folder, capsys):
    assert main(["compile", "model.onnx", "-o", "model.so", "--verify", "inputs.npz"]) == 0
    assert "those of the model's own runtime" in capsys.readouterr().out
    assert main(["show", "model.so"]) == 0
    shown = capsys.readouterr().out
    assert all(x in shown for x in ("ids: int64[n]", "y: float32[n, 4]", "1 x take"))
    assert main(["run", "model.so", "inputs.npz", "-o", "out.npz"]) == 0
    assert list(np.load("out.npz")) == ["y"]
    for flag in ("--target=llvm", "--no-check-indices", "--deterministic"):
        assert main(["run", "model.so", "inputs.npz", "-o", "out.npz", flag]) == 1
        assert f"{flag.split('=')[0]} cannot apply" in capsys.readouterr().err
    np.savez("far.npz", ids=[1000])
    assert main(["compile", "model.onnx", "-o", "other.so", "--verify", "far.npz", "-v"]) == 1
    assert "Traceback" in capsys.readouterr().err and not (folder / "other.so").exists()


def test_outputs_of_one_name_are_all_written(folder):
    text = "model (int64[2] ids) => (y, y, y_) { y = Identity(ids) y_ = Neg(ids) }"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> {text}'), "a.onnx")
    assert main(["run", "a.onnx", "inputs.npz", "-o", "out.npz"]) == 0
    written = {name: x.tolist() for name, x in np.load("out.npz").items()}
    assert written == {"y": [2, -1], "y__": [2, -1], "y_": [-2, 1]}


def test_a_late_step_is_shown_and_the_logs_of_libraries_are_not(capfd, monkeypatch):
    monkeypatch.setattr(_progress, "_PATIENCE", 0.5)
    with _progress.reporting(verbose=False):
        os.write(2, b"noise")
        logging.getLogger("takeput.compile").info("an early step")
        time.sleep(0.6)
        logging.getLogger("takeput.compile").info("a late step")
    seen = capfd.readouterr().err
    assert "a late step" in seen and "early" not in seen and "noise" not in seen


def test_a_pt2_file_and_progress_on_a_terminal(folder, capsys, monkeypatch):
    embedding = torch.nn.Embedding.from_pretrained(torch.from_numpy(TABLE))
    torch.export.save(torch.export.export(embedding, (torch.tensor([0, 1]),)), "model.pt2")
    np.savez("inputs.npz", input=[5, 6])
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert main(["run", "model.pt2", "inputs.npz", "-o", "out.npz"]) == 0
    assert "fusing and scheduling" in capsys.readouterr().err
    np.testing.assert_array_equal(np.load("out.npz")["output_0"], TABLE[5:7])


@pytest.mark.parametrize(("target", "text"), [("llvm", "T.parallel"), ("cuda", "__global__")])
def test_show(folder, capsys, target, text):
    assert main(["show", "model.onnx", "--target", target]) == 0
    assert text in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("compile absent.onnx", "there is no file absent.onnx"),
        ("compile cut.onnx", "cannot read cut.onnx"),
        ("compile cut.pt2", "cannot read cut.pt2"),
        ("compile empty.onnx", "no graph"),
        ("compile odd.onnx", "Oddity"),
        ("compile inputs.npz", "neither an .onnx nor a .pt2"),
        ("compile model.onnx --target tpu", "unknown target 'tpu'"),
        ("run absent.so inputs.npz", "there is no file absent.so"),
        ("run weights.bin inputs.npz", "not a saved takeput model"),
        ("run model.onnx absent.npz", "there is no file absent.npz"),
        ("run model.onnx cut.pt2", "not an .npz file, or is truncated"),
        ("run model.onnx name.npz", "input 'tokens' is unknown"),
        ("run model.onnx type.npz", "has type float64, but must be int64"),
        ("run model.onnx shape.npz", "has shape (1, 1)"),
        ("run model.onnx range.npz", "index 1000 is out of range"),
    ],
)
def test_failures_are_one_line(folder, capfd, command, message):
    (folder / "cut.onnx").write_bytes((folder / "model.onnx").read_bytes()[:40])
    (folder / "cut.pt2").write_bytes((folder / "inputs.npz").read_bytes()[:90])
    (folder / "empty.onnx").touch()
    onnx.save(onnx_model([onnx.helper.make_node("Oddity", [], ["y"])], {}), "odd.onnx")
    for name, arrays in {
        "name": {"tokens": [1]},
        "type": {"ids": [1.0]},
        "shape": {"ids": [[1]]},
        "range": {"ids": [1000]},
    }.items():
        np.savez(name, **arrays)
    assert main([*command.split(), "-o", "out"]) == 1
    (line,) = capfd.readouterr().err.splitlines()
    assert message in line
    assert not (folder / "out").exists()


def test_missing_weights_extras_and_folders(folder, capsys, monkeypatch):
    assert main(["compile", "model.onnx", "-o", "absent/model.so"]) == 1
    assert main(["compile", "model.onnx", "-o", "model.onnx"]) == 1
    (folder / "weights.bin").unlink()
    assert main(["show", "model.onnx"]) == 1
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert main(["show", "model.onnx"]) == 1
    causes = ["no folder absent", "one of the inputs", "weights.bin", '".[onnx]"']
    assert [
        cause in line
        for cause, line in zip(causes, capsys.readouterr().err.splitlines(), strict=True)
    ] == [True] * 4


def test_version_help_and_demo(capsys):
    assert python("-m", "takeput", "--version").stdout == f"takeput {takeput.__version__}\n"
    assert "--target" in python("-m", "takeput", "show", "--help").stdout
    assert main(["demo"]) == 0
    assert "equal to NumPy's result" in capsys.readouterr().out


@pytest.mark.sample
def test_the_benchmark_runs():
    peers = ["NumPy", "PyTorch", "ONNX Runtime", "stock TVM"]
    options = "--only", "R3", "R10", "W4", "--scale", "0.01", "--rounds", "1", "--peers", *peers
    result = python("-m", "benchmarks", *options)
    assert "Geometric mean" in result.stdout, result.stderr
