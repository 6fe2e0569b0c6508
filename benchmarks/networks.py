"""A training step of unchanged models, under `torch.compile(backend="takeput")`."""

import copy
import ctypes
import re
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from tabulate import tabulate

from takeput.pytorch.backend import forget_groupings
from takeput.runtime import release_spare_memory

from .network_models import CLASSIFIERS, OTHERS, Task
from .timing import medians, show

_PEERS = "eager", "PyG CSR", "Inductor"
_SMALL = 0.015  # of the classifiers' usual graph: 600 nodes
Step = Callable[[], torch.Tensor]


def steps(task: Task, inductor: bool = True) -> dict[str, Step]:
    """Each contender trains its own copy of the model on the same data."""
    torch.compiler.reset()

    def trainer(
        backend: str | None, inputs: Sequence[torch.Tensor], is_new_graph: bool = False
    ) -> Step:
        own = copy.deepcopy(task.model)
        optimizer = torch.optim.SGD(own.parameters(), lr=1e-3)
        forward = torch.compile(own, backend=backend) if backend else own

        def step() -> torch.Tensor:
            if is_new_graph:
                forget_groupings()
            loss = task.loss(forward, *inputs)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return step

    found = {
        "takeput": trainer("takeput", task.inputs, is_new_graph=True),
        "same graph": trainer("takeput", task.inputs),
        "eager": trainer(None, task.inputs),
    }
    if task.csr_inputs:
        found["PyG CSR"] = trainer(None, task.csr_inputs)
    if inductor and not task.has_second_derivative:
        found["Inductor"] = trainer("inductor", task.inputs)
    for _ in range(3):  # a later loss depends on the earlier gradients
        losses = {contender: step() for contender, step in found.items()}
    for contender in ("takeput", "same graph"):
        torch.testing.assert_close(losses[contender], losses["eager"], rtol=1e-4, atol=1e-5)
    return found


def peak_megabytes(step: Step) -> float:
    """How far one step raises the process's resident memory, with nothing kept from the last."""

    def status(field: str) -> int:
        return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    forget_groupings()
    release_spare_memory()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = status("VmRSS")
    step()
    return (status("VmHWM") - before) / 1024


def _table(title: str, tasks: dict[str, Callable[[float], Task]], rounds: int, scale: float) -> str:
    rows, ratios, memories = [], [], []
    for name, make in tasks.items():
        torch.manual_seed(0)
        contenders = steps(make(scale))
        times = medians(contenders, rounds)
        ratios.append(min(times[x] for x in _PEERS if x in times) / times["takeput"])
        ours, eager = (peak_megabytes(contenders[x]) for x in ("takeput", "eager"))
        memories.append(max(ours, 1) / max(eager, 1))
        row = {"Model": name} | {x: show(seconds) for x, seconds in times.items()}
        row |= {"Ratio": f"{ratios[-1]:.2f}", "Peak MB, ours / eager": f"{ours:.0f} / {eager:.0f}"}
        rows.append(row)
    table = tabulate(rows, "keys", "github", disable_numparse=True, missingval="-")
    speed, memory = map(statistics.geometric_mean, (ratios, memories))
    return f"{title}\n\n{table}\n\nGeometric means: {speed:.2f}, at {memory:.2f} of eager's memory"


def report(only: Sequence[str] | None, rounds: int, scale: float) -> str:
    groups = [
        ("Node classifiers", CLASSIFIERS, scale),
        ("The same, on a small graph", CLASSIFIERS, scale * _SMALL),
        ("Other networks", OTHERS, scale),
    ]
    return "\n\n".join(
        _table(title, chosen, rounds, size)
        for title, tasks, size in groups
        if (chosen := {name: x for name, x in tasks.items() if name in (only or tasks)})
    )
