"""The two promises to users of the releases 603a4a9 and b1948d3.

1. Their documented names and signatures keep working, except for the breaks that CHANGELOG.md
   lists with an upgrade step.
2. The files that they saved keep opening, whole.

Everything in `tests/saved` was written by a release. Add to it, and change nothing.
"""

import gzip
import io
import json
import pickle
import platform
import re
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import tvm

import takeput

from .support.levels import assert_same, compile_module
from .support.processes import ROOT
from .support.released import INPUTS, NARROW_INPUTS, every_operator, narrow_totals, signatures

SAVED = Path(__file__).parent / "saved"
RELEASES = {
    "603a4a9": json.loads((SAVED / "signatures.json").read_text()),
    "b1948d3": json.loads((SAVED / "signatures-b1948d3.json").read_text()),
}
needs_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the file holds x86-64 code")


def unpacked(name):
    return gzip.decompress((SAVED / f"{name}.gz").read_bytes())


def assert_released_outputs(outputs):
    for actual, expected in zip(outputs, np.load(SAVED / "outputs.npz").values(), strict=True):
        assert_same(actual, expected)


def broken_parameters(old, new):
    """Positions, keywords and defaults must stay, and whatever is new must be optional."""
    ordered = (sorted(xs, key=lambda x: not x[1].startswith("POSITIONAL")) for xs in (old, new))
    before, after = ({x[0]: (at, *x[1:]) for at, x in enumerate(xs)} for xs in ordered)

    def is_kept(name):
        if name not in before:
            return after[name][2] is not None or after[name][1].startswith("VAR")
        if name not in after:
            return False
        (at, kind, default), (new_at, new_kind, new_default) = before[name], after[name]
        stays = at == new_at or not kind.startswith("POSITIONAL")
        return stays and kind == new_kind and default in (None, new_default)

    return [name for name in before | after if not is_kept(name)]


def unlisted_breaks(released, today, changelog):
    """A break is listed by a row under "Upgrade steps" that names it in code and gives a step."""
    sections = re.findall(r"^### Upgrade steps$(.*?)(?=^#|\Z)", changelog, re.M | re.S)
    rows = re.findall(r"^\| (.+?) \| *[^ |].*\|$", "".join(sections), re.M)
    quoted = [" ".join(re.findall("`(.+?)`", row)) for row in rows]

    def is_listed(words):
        patterns = [rf"(?<![\w.-]){re.escape(word)}(?![\w.-])" for word in words]
        return any(all(re.search(x, row) for x in patterns) for row in quoted)

    breaks = [(name,) for name in released if name not in today]
    for name in released.keys() & today.keys():
        breaks += [(name, x.split()[-1]) for x in broken_parameters(released[name], today[name])]
    return sorted(x for x in breaks if not is_listed(x))


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.quick
def test_documented_calls_still_work_or_have_an_upgrade_step(release):
    changelog = (ROOT / "CHANGELOG.md").read_text()
    assert unlisted_breaks(RELEASES[release], signatures(), changelog) == []


@pytest.mark.quick
def test_the_comparison_notices_a_break():
    old = RELEASES["603a4a9"]["takeput.take"]
    assert not broken_parameters(old, [*old, ["new", "KEYWORD_ONLY", "0"]])
    for new, broken in (
        (old[:-1], ["out"]),
        ([old[1], old[0], *old[2:]], ["a", "indices"]),
        ([*old, ["new", "KEYWORD_ONLY", None]], ["new"]),
        ([*old[:3], ["mode", old[3][1], "'clip'"], *old[4:]], ["mode"]),
    ):
        assert broken_parameters(old, new) == broken


@pytest.mark.quick
def test_only_an_upgrade_step_excuses_a_break():
    released, today = {"m.f": [["x", "KEYWORD_ONLY", "0"]], "m.g": []}, {"m.f": []}
    listed = "### Upgrade steps\n| `m.f(x=1)` | Leave it out. |\n| `m.g` | Call `m.f`. |\n"
    assert unlisted_breaks(released, today, listed) == []
    for changelog, breaks in (
        (listed.replace("x=", "xy="), [("m.f", "x")]),
        (listed.replace("Call `m.f`.", ""), [("m.g",)]),
        (listed.replace("Upgrade steps", "Fixed"), [("m.f", "x"), ("m.g",)]),
    ):
        assert unlisted_breaks(released, today, changelog) == breaks


def test_arrays_give_the_released_results():
    assert_released_outputs(every_operator(takeput, *INPUTS))


@needs_x86
def test_a_compiled_model_of_format_1(tmp_path):
    (tmp_path / "old.so").write_bytes(unpacked("model-format-1.so"))
    model = takeput.load(tmp_path / "old.so")
    assert model.input_names == ("x0", "x1", "x2", "x3", "x4")
    assert_released_outputs(model(*INPUTS))
    with pytest.raises(IndexError, match="index 5 is out of range"):
        model(INPUTS[0], INPUTS[1] + 2, *INPUTS[2:])
    model.save(tmp_path / "again.so")
    assert_released_outputs(takeput.load(tmp_path / "again.so")(*INPUTS))


def loaded_and_saved_again(name, folder):
    (folder / "old.so").write_bytes(unpacked(name))
    takeput.load(folder / "old.so").save(folder / "again.so")
    return [takeput.load(folder / file) for file in ("old.so", "again.so")]


@needs_x86
def test_a_compiled_model_of_format_2_with_state(tmp_path):
    """From PyTorch: it adds 1 to `counts[ids]`, and looks `ids` up in an embedding."""
    for model in loaded_and_saved_again("model-format-2-state.so", tmp_path):
        assert model.inputs == (("ids", "int64", ("ids_0",)),)
        assert model.outputs == (("rows", "float32", ("ids_0", 2)), ("counts", "int64", (4,)))
        assert model.manifest.state == (("counts", "int64", (4,)),)
        assert ("take1", 1, "gather rows") in model.manifest.indexing_kernels
        assert [x.tolist() for x in model([3, 3])] == [[[6, 7], [6, 7]], [0, 10, 20, 32]]
        with pytest.raises(IndexError, match="index 4 is out of range"):
            model([0, 4])
        assert model([1])[1].tolist() == [0, 11, 20, 32]
        model.reset()
        assert model([0])[1].tolist() == [1, 10, 20, 30]


@needs_x86
def test_a_compiled_model_of_format_2_with_an_optional_input(tmp_path):
    for model in loaded_and_saved_again("model-format-2-defaults.so", tmp_path):
        assert model.optional_inputs == (("table", "float32", (3,)),)
        assert model([2, -3]).tolist() == [7, 5]
        assert model([1], table=np.float32([1, 2, 3])).tolist() == [2]


def test_a_quantised_table_of_format_1():
    table = takeput.load_table(SAVED / "table-format-1.safetensors")
    assert (table.shape, table.bits, table.block) == ((2, 5), 4, 3)
    assert_same(table.dequantize(), np.float32([[0, 15, 1, -2, 28], [0.5, 8, 3, 7, 7]]))


@pytest.mark.parametrize("name", ["state-dict.pt", "module.pt", "module.pickle"])
def test_embedding_tables_resume_training(name):
    """They were saved after one step, with the second table frozen."""
    settings = (3, 2), 2, "mean", "rowwise_adagrad", 0.5, 0.25
    file = io.BytesIO(unpacked(f"tables-{name}"))
    if name == "state-dict.pt":
        tables = takeput.nn.EmbeddingTables(*settings)
        tables.load_state_dict(torch.load(file))
        tables.weight_1.requires_grad_(False)
    else:
        tables = torch.load(file, weights_only=False) if name == "module.pt" else pickle.load(file)
    names = "rows", "dim", "mode", "optimizer", "lr", "eps"
    assert tuple(getattr(tables, x) for x in names) == settings
    expected = {
        "weight_0": [[0, 1], [2, 3], [3.625, 4.625]],
        "weight_1": [[0.4375, -1.4375], [-2, -3]],
        "accumulator_0": [0, 0, 0.5625],
        "accumulator_1": [3.0625, 0],
    }
    assert {key: x.tolist() for key, x in tables.state_dict().items()} == expected
    tables([2, 0], [0, 1, 2]).sum().backward()
    expected["weight_0"][2] = [3.625 - 1 / 3, 4.625 - 1 / 3]
    expected["accumulator_0"][2] = 1.5625
    torch.testing.assert_close(
        tables.state_dict(), {k: torch.tensor(expected[k]) for k in expected}
    )


@pytest.mark.thinned("sample")
@pytest.mark.parametrize("stage", ["graph", "legalised"])
def test_a_module_of_format_1(stage):
    module = tvm.ir.load_json(unpacked(f"module-format-1-{stage}.json").decode())
    assert_released_outputs(compile_module(module)(*INPUTS))


def exported_narrow_totals():
    import takeput.pytorch  # noqa: F401  (it registers the operators)

    return torch.export.load(io.BytesIO(unpacked("exported-narrow-totals.pt2")))


def run_saved_module(_):
    module = tvm.ir.load_json(unpacked("module-narrow-totals.json").decode())
    return compile_module(module)(*NARROW_INPUTS)


def run_saved_model(folder):
    return loaded_and_saved_again("model-narrow-totals.so", folder)[1](*NARROW_INPUTS)


def run_saved_program(_):
    return exported_narrow_totals().module()(*map(torch.tensor, NARROW_INPUTS))


def run_imported_program(_):
    return takeput.compile(exported_narrow_totals())(*NARROW_INPUTS)


def run_upgraded_calls(_):
    names = "segment_reduce", "gather_reduce", "embedding_bag"
    ops = SimpleNamespace(**{x: partial(getattr(takeput, x), keep_dtype=True) for x in names})
    return narrow_totals(ops, *NARROW_INPUTS)


@pytest.mark.parametrize(
    "run",
    [
        run_saved_module,
        pytest.param(run_saved_model, marks=needs_x86),
        run_saved_program,
        pytest.param(run_imported_program, marks=pytest.mark.sample),
        run_upgraded_calls,
    ],
)
def test_saved_totals_keep_their_types(run, tmp_path):
    expected = np.uint8([[[88, 4]], [[88, 3]], [[88, 3]], *[[[200, 1]]] * 3])
    for total, released in zip(run(tmp_path), expected, strict=True):
        assert_same(np.asarray(total), released)


def test_a_differentiated_module_of_format_1():
    """The file holds a call of every attribute class, and a kernel with each marker."""
    module = tvm.ir.load_json((SAVED / "module-format-1.json").read_text())
    run = compile_module(module, name="main_adjoint")
    loss, (gradient,) = run(np.arange(12.0).reshape(4, 3), np.array([3, 0, 0]))
    assert (loss, gradient.tolist()) == (69, [[3, 3, 3], [0, 0, 0], [0, 0, 0], [2, 2, 2]])
