"""Compiled models beside their own runtimes: the examples, and small models in four forms.

The last two examples download their weights. `--only small` leaves the examples out.
"""

import statistics
import time
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import torch
from tabulate import tabulate

import takeput

from .peers import THREADS, onnx_options
from .small_models import SMALL_MODELS, SmallModel
from .timing import medians, show

RUNTIMES = {
    "graphsage": "PyTorch",
    "dlrm": "PyTorch",
    "minilm_onnx": "ONNX Runtime",
    "distilgpt2": "PyTorch",
}
FORMS = [(route, lengths) for route in ("export", "ONNX") for lengths in ("static", "dynamic")]


def report(only: list[str] | None, rounds: int) -> str:
    torch.set_num_threads(THREADS)
    names = list(SMALL_MODELS) if only == ["small"] else only or [*RUNTIMES, *SMALL_MODELS]
    small = [name for name in names if name in SMALL_MODELS]
    examples = [name for name in names if name not in small]
    parts = (_examples, examples), (_small_models, small)
    return "\n\n".join(table(chosen, rounds) for table, chosen in parts if chosen)


def _examples(names: list[str], rounds: int) -> str:
    headers = [
        "Model",
        "Runtime",
        "Its time",
        "takeput",
        "Its time / takeput's",
        "Export and compile",
    ]
    rows = [_measure(name, rounds) for name in names]
    return tabulate(rows, headers, "github", disable_numparse=True)


def _measure(name: str, rounds: int) -> list[str]:
    options = [onnx_options()] if RUNTIMES[name] == "ONNX Runtime" else []
    example, start = import_module(f"examples.{name}"), time.perf_counter()
    compiled, reference, inputs = example.prepare(*options)
    result, seconds = compiled(*inputs), time.perf_counter() - start
    np.testing.assert_allclose(result, reference(*inputs), rtol=1e-4, atol=1e-4)
    ours, theirs = medians(
        {0: lambda: compiled(*inputs), 1: lambda: reference(*inputs)}, rounds
    ).values()
    return [
        name,
        RUNTIMES[name],
        show(theirs),
        show(ours),
        f"{theirs / ours:.2f}",
        f"{seconds:.0f} s",
    ]


def _small_models(names: list[str], rounds: int) -> str:
    rows, calls, ratios = [], [], []
    for name in names:
        torch.manual_seed(0)
        model = SMALL_MODELS[name]()
        forms = [form for form in FORMS if form[0] == "export" or not model.has_state]
        times = time_small(model, {x: takeput.compile(exported(model, *x)) for x in forms}, rounds)
        gains = {form: times["eager"] / times[form] for form in forms}
        cells = (f"{gains[form]:.2f}" if form in gains else "-" for form in FORMS)
        rows.append([name, show(times["eager"]), *cells])
        ratios += gains.values()
        if model.array_call:
            calls.append([name, *(show(times[x]) for x in ("array", *FORMS))])
    headers = [", ".join(form) for form in FORMS]
    table = partial(tabulate, tablefmt="github", disable_numparse=True)
    mean = statistics.geometric_mean(ratios)
    return "\n\n".join(
        [
            table(rows, ["Eager's time / takeput's", "Eager", *headers]),
            f"Geometric mean {mean:.2f}; least {min(ratios):.2f}",
            table(calls, ["One operator", "Array call", *headers]),
        ]
    )


def exported(model: SmallModel, route: str, lengths: str) -> Any:
    axes = [{} if k is None else {k: torch.export.Dim.DYNAMIC} for k in model.dynamic_axes]
    shapes = (tuple(axes),) if lengths == "dynamic" else None
    program = torch.export.export(model.module.eval(), model.inputs, dynamic_shapes=shapes)
    return program if route == "export" else torch.onnx.export(program, verbose=False).model_proto


def time_small(model: SmallModel, compiled: dict[Any, Any], rounds: int) -> dict[Any, float]:
    """Eager PyTorch gets tensors, under `inference_mode`. We get the same memory as arrays."""
    arrays = [x.numpy() for x in model.inputs]
    calls = {form: partial(run, *arrays) for form, run in compiled.items()}
    if model.array_call:
        calls["array"] = partial(model.array_call, *arrays)
    eager = partial(model.module, *model.inputs)
    with torch.inference_mode():
        for call in calls.values():
            np.testing.assert_allclose(call(), eager(), rtol=1e-4, atol=1e-4)
        return medians({"eager": eager, **calls}, rounds)
