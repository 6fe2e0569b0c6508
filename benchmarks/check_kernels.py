"""Checks takeput on a GPU, and times it beside PyTorch and a plain copy.

Run it in the folder that `benchmarks.export` wrote. It fails if any result is wrong.
"""

import argparse
import sys
import timeit
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

import takeput
from takeput import runtime

from . import calls, gpu_cases
from .gpu_rows import JOBS, Draw, Job
from .kit import ANSWERS, LAUNCH_SHAPES, MODEL, KitKernels, serve_cubins
from .timing import closely, show

MODES = ("strict", "skip")  # the first waits for its check, and the second never waits
TRAINING = {"gradient": gpu_cases.deterministic_gradient, "training": gpu_cases.training_step}
_BATCH_SECONDS = 0.002  # of calls between waits, so that the last wait's cost is spread thin
_DELAY_CYCLES = 50_000_000  # long enough for work on a wrong stream to get ahead
_COLUMNS = "takeput", "of a copy's rate", "PyTorch / takeput", "the same under skip"


def checks(folder: Path, device: str) -> dict[str, Callable[[], None]]:
    """Each raises if a result is not the CPU's."""
    answers, x = torch.load(folder / ANSWERS), gpu_cases.operands(folder, device)

    def call(name: str) -> None:
        run = gpu_cases.CALLS[name]
        for mode in MODES:
            with _on_a_busy_side_stream(x) as late:
                _assert_close(run(late, mode), answers[f"{name}, {mode}"])
            if device != "cpu":
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                    result = run(x, mode)
                graph.replay()
                _assert_close(result, answers[f"{name}, {mode}"])
                if mode == "strict":
                    _check_captured_refusal(graph, result, x)

    def train(name: str) -> None:
        with _on_a_busy_side_stream(x) as late:
            _assert_close(TRAINING[name](late), answers[name], exactly=name == "gradient")

    def model() -> None:
        loaded, results = takeput.load(folder / MODEL), {}
        for sign in 1, -1:
            with _on_a_busy_side_stream(x) as late:
                results[sign] = loaded(late.table * sign, late.ids)
        _wait(device)
        for sign, result in results.items():
            _assert_close(result, gpu_cases.Masked()(x.table.cpu() * sign, x.ids.cpu()))

    small = {name: partial(call, name) for name in gpu_cases.CALLS}
    return small | {name: partial(train, name) for name in TRAINING} | {"model": model}


def _check_captured_refusal(graph: Any, result: torch.Tensor, x: SimpleNamespace) -> None:
    """A replay that meets a bad index writes nothing, and the next call that waits raises."""
    kept, before = (x.ids.clone(), x.spread.clone()), result.fill_(7).clone()
    x.ids[-1] = x.spread[-1, -1] = 99
    graph.replay()
    x.ids.copy_(kept[0]), x.spread.copy_(kept[1])
    with np.testing.assert_raises_regex(IndexError, "index 99 is out of range"):
        gpu_cases.CALLS["take"](x, "strict")
    gpu_cases.CALLS["take"](x, "strict")
    assert torch.equal(result, before), "a replay that failed has written"


@contextmanager
def _on_a_busy_side_stream(x: SimpleNamespace) -> Iterator[SimpleNamespace]:
    """Gives operands whose indices are zeros until that stream gets to them."""
    if not x.ids.is_cuda:
        yield x
        return
    late = {name: torch.zeros_like(getattr(x, name)) for name in ("ids", "spread")}
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(_DELAY_CYCLES)
        for name, tensor in late.items():
            tensor.copy_(getattr(x, name)).record_stream(stream)
        yield SimpleNamespace(**vars(x) | late)


def _assert_close(result: torch.Tensor, answer: torch.Tensor, exactly: bool = False) -> None:
    tolerance = 0 if exactly else 1e-4
    torch.testing.assert_close(result.cpu(), answer, rtol=tolerance, atol=tolerance)


def _wait(device: str) -> None:
    if device != "cpu":
        torch.cuda.synchronize()


def check_job(job: Job) -> None:
    """Raises unless the job refuses a bad index and gives the right answer in both modes."""
    if job.indices is not None:
        last, before = job.indices.view(-1)[-1:], job.written is not None and job.written.clone()
        kept, far = last.clone(), 2**31 - 1
        last.fill_(far)
        with np.testing.assert_raises_regex(IndexError, f"index {far} .*is out of range"):
            job.ours("strict")
        assert job.written is None or torch.equal(job.written, before), "a refusal has written"
        last.copy_(kept)
    for mode in MODES:
        answer, result = job.exact(), job.ours(mode)
        result = torch.cat(result).detach() if isinstance(result, list) else result
        if job.tolerance:
            error = float((result - answer).abs().max() / answer.abs().max())
            assert error <= job.tolerance, f"under {mode}, the error is {error:.2g}"
        else:
            assert torch.equal(result, answer.to(result.dtype)), f"it differs under {mode}"


def time_job(job: Job, device: str, shapes: list[KitKernels], seconds: float) -> list[str]:
    """The cells of `_COLUMNS`, then each further launch shape's time over the default's."""

    def ours(kernels: KitKernels, mode: str) -> None:
        runtime.kernels = kernels
        job.ours(mode)

    source = torch.ones(job.bytes_moved // 8, dtype=torch.int32, device=device)
    contenders = [
        partial(ours, shapes[0], "strict"),
        partial(torch.empty_like(source).copy_, source),
        *(partial(ours, kernels, "skip") for kernels in shapes),
        *job.peers,
    ]
    counts = [_batch_length(call, device) for call in contenders]
    batches = {k: partial(_repeat, x, counts[k], device) for k, x in enumerate(contenders)}
    times = [total / counts[k] for k, total in closely(batches, seconds).items()]
    checked, copy, unwaited, *others = times[: -len(job.peers)]
    peer = min(times[-len(job.peers) :])
    ratios = peer / checked, peer / unwaited, *(other / unwaited for other in others)
    return [show(checked), f"{copy / checked:.0%}", *(f"{ratio:.2f}" for ratio in ratios)]


def _batch_length(call: calls.Call, device: str) -> int:
    seconds = timeit.repeat(partial(_repeat, call, 1, device), number=1, repeat=2)[-1]
    return max(int(_BATCH_SECONDS / seconds), 3)


def _repeat(call: calls.Call, count: int, device: str) -> None:
    for _ in range(count):
        call()
    _wait(device)


def _profile(job: Job) -> str:
    """The microseconds of each kernel that one call launches."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        job.ours("strict")
        torch.cuda.synchronize()
    kernels = (x for x in profile.events() if x.device_type.name == "CUDA")
    return " ".join(f"{x.name[:16].replace(' ', '_')}={x.device_time:.0f}" for x in kernels)


def main() -> int:
    folder = Path(__file__).parents[1]
    device = "cuda:0" if (folder / "tvm/lib/libtvm_runtime_cuda.so").exists() else "cpu"
    parser = argparse.ArgumentParser("python -m benchmarks.check_kernels", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*gpu_cases.CALLS, *TRAINING, "model", *JOBS])
    parser.add_argument("--shapes", nargs="+", choices=LAUNCH_SHAPES, default=[*LAUNCH_SHAPES])
    parser.add_argument("--scale", type=float, default=1, help="1 fills an H100")
    parser.add_argument("--seconds", type=float, default=0.3, help="for each job; 0 only checks")
    parser.add_argument("--profile", action="store_true", help="list each job's kernels")
    parser.add_argument("--table", type=Path, default="table.md", help="the file to write")
    args = parser.parse_args()
    if device != "cpu" and not torch.cuda.is_available():
        parser.error("these kernels are for cuda, but PyTorch finds no GPU")
    warnings.filterwarnings("ignore", ".* is in beta")
    serve_cubins(folder)
    shapes = [KitKernels(folder, shape) for shape in args.shapes]

    def run_job(name: str) -> list[str]:
        job = JOBS[name](Draw(device, args.scale))
        check_job(job)
        profile = [_profile(job)] if args.profile else []
        return (time_job(job, device, shapes, args.seconds) if args.seconds else []) + profile

    every = checks(folder, device) | {name: partial(run_job, name) for name in JOBS}
    machine = torch.cuda.get_device_name() if device != "cpu" else "CPU"
    heading, failures = [machine, "result", *_COLUMNS, *args.shapes[1:]], 0
    with args.table.open("w") as table:

        def report(*cells: str) -> None:
            for file in sys.stdout, table:
                print("|", " | ".join(cells), "|", file=file, flush=True)

        report(*heading)
        report(*["---"] * len(heading))
        for name in args.only or every:
            runtime.kernels = shapes[0]
            try:
                report(name, "right", *every[name]() or ())
            except Exception:  # time on a GPU is scarce, so the others still run
                report(name, "WRONG")
                traceback.print_exc()
                failures += 1
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
