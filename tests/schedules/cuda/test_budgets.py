"""What makes the CUDA kernels fast, counted on the stand-in or read from the compiler's output."""

import re
import shutil
import subprocess

import numpy as np
import pytest
import torch

import takeput
from takeput import compiler, runtime
from takeput.arrays import run_unrecorded
from tests import standin
from tests.schedules.cuda.test_compilers import source_of
from topi import spec

sample = pytest.mark.sample
ROWS = 300


def draw(count, width=32, hub=False, rows=ROWS):
    """A table, values and two vectors of ids. Whole numbers, so that any order gives one sum."""
    rng = np.random.default_rng(count)
    table, values = (rng.integers(-4, 5, (n, width)).astype("f4") for n in (rows, count))
    ids, others = rng.integers(0, rows, (2, count))
    ids[:: 2 if hub else count] = 7
    return [torch.from_numpy(x) for x in (table, values, ids, others)]


def step(table, values, ids, others, adagrad):
    table, sums = table.clone(), table.new_ones(len(table)) if adagrad else None
    operands = table, ids, values, others, 0.5, 1e-8, None, sums
    return run_unrecorded(spec.update_rows, operands, (table.shape[1],), table)


DOTS = takeput.expression("y[e] += t[i[e], k] * v[e, k] * t[j[e], k]")
MESSAGES = takeput.expression("y[i[e], k] += t[j[e], k] * v[e, k]")
# Each is a function of what `draw` gives.
JOBS = {
    "take": lambda t, v, i, j: takeput.take(t, i, 0),
    "index_add": lambda t, v, i, j: takeput.index_add(t, 0, i, v),
    "sum": lambda t, v, i, j: takeput.segment_reduce(v, i, len(t)),
    "grouped sum": lambda t, v, i, j: takeput.segment_reduce(v, takeput.Segments(i, len(t))),
    "max": lambda t, v, i, j: takeput.segment_reduce(v, i, len(t), "max"),
    "integer mean": lambda t, v, i, j: takeput.index_reduce(t.int(), 0, i, v.int(), "mean"),
    "messages": lambda t, v, i, j: takeput.gather_reduce(t, j, i, len(t), weights=v[:, 0].clone()),
    "softmax": lambda t, v, i, j: takeput.segment_softmax(v, i, len(t)),
    "dots": lambda t, v, i, j: takeput.gather_dot(t, i, t, j),
    "looped dots": lambda t, v, i, j: DOTS(t=t, v=v, i=i, j=j),
    "looped messages": lambda t, v, i, j: MESSAGES(t=t, v=v, i=i, j=j, y=tuple(t.shape)),
    "sgd": lambda *x: step(*x, adagrad=False),
    "adagrad": lambda *x: step(*x, adagrad=True),
}
QUICK = "take", "index_add", "sum", "dots"


def jobs(*names):
    return [pytest.param(JOBS[x], id=x, marks=() if x in QUICK else sample) for x in names]


def launches(job, operands, **options):
    """Of a call on the stand-in, which must give the CPU's result."""
    placed = [x.to("cuda:0") for x in operands]
    with standin.recording(**options) as log:
        result = job(*placed).cpu()
    torch.testing.assert_close(result, job(*operands))
    return log.launches


@pytest.mark.parametrize("count", [100, 20_000])
@pytest.mark.parametrize("rows", [3, 70_000])
def test_a_segment_sum_takes_few_launches(gpus, count, rows):
    operands = draw(count, 4, rows=max(rows, 8))
    assert len(launches(JOBS["sum"], operands)) <= 10
    _, values, ids, _ = (x.to("cuda:0") for x in operands)
    segments = takeput.Segments(ids)
    with standin.recording() as log:
        takeput.segment_reduce(values, segments)
    assert 0 < len(log.launches) <= 2


@sample
def test_a_softmax_sorts_once(gpus):
    operands = draw(3000, 4)
    assert len(launches(JOBS["softmax"], operands)) <= len(launches(JOBS["sum"], operands)) + 5


@pytest.mark.parametrize("count", [1, 2047, 2048, 2049, 10_000])
@pytest.mark.parametrize("limit", [1, 255, 256, 70_000])
def test_the_sort_is_stable(gpus, rng, count, limit):
    ids = rng.integers(-1, limit, count)
    for given in (ids, np.sort(ids % limit)) if count == 2049 else (ids,):
        order, offsets = run_unrecorded(
            spec.group, (torch.from_numpy(given).to("cuda:0"), limit), ("skip",)
        )
        keys = np.where((given < 0) | (given >= limit), limit, given)
        np.testing.assert_array_equal(order.cpu(), keys.argsort(kind="stable"))
        edges = np.searchsorted(np.sort(keys), np.arange(limit + 1))
        np.testing.assert_array_equal(offsets.cpu(), edges)


@pytest.mark.parametrize(
    "job",
    jobs(
        "sum", "grouped sum", "max", "integer mean", "messages", "looped messages", "sgd", "adagrad"
    ),
)
def test_a_hub_is_shared_among_threads(gpus, job):
    busiest = max(x.longest_thread for x in launches(job, draw(12_000, 4, hub=True)))
    assert busiest <= 2000


def test_a_long_total_is_accurate_and_the_same_on_every_run(gpus, rng):
    values = torch.from_numpy(rng.normal(1000, 1, (150_000, 1)).astype("f4"))
    placed, ids = values.to("cuda:0"), torch.zeros(len(values), dtype=torch.int64).to("cuda:0")
    first, second = (takeput.segment_reduce(placed, ids, 1).cpu() for _ in range(2))
    assert torch.equal(first, second)
    assert abs(first.item() / values.double().sum().item() - 1) < 1e-6


@pytest.mark.parametrize(
    "job", jobs("take", "index_add", "sum", "dots", "looped dots", "sgd", "adagrad")
)
def test_warps_touch_few_sectors(gpus, job):
    busiest = max(launches(job, draw(600, 64), counts_sectors=True), key=lambda x: x.sectors)
    assert busiest.sectors <= 1.25 * busiest.fewest_sectors


def test_a_histogram_is_added_up_in_each_block(gpus, rng):
    ids, weights = rng.integers(0, 50, 40_000), rng.integers(-9, 9, 40_000)
    for dtype in torch.float32, torch.int64:
        operands = torch.ones(50, dtype=dtype), torch.tensor(ids), torch.tensor(weights).to(dtype)
        *_, adding = launches(lambda a, i, v: takeput.index_add(a, 0, i, v), operands)
        assert adding.grid[0] * adding.block[0] <= len(ids) / 8


def test_atomic_sums_keep_subnormals(gpus):
    tiny = torch.full((2, 4), 1e-42)
    values = torch.tensor([[1e-42, 0, -0.0, 1e-39], [0, 0, 0, 0], [1e-42, 0, 0, 1e-39]])
    operands = tiny, torch.tensor([0, 1, 0]), values
    result = takeput.index_add(operands[0].to("cuda:0"), 0, *(x.to("cuda:0") for x in operands[1:]))
    assert torch.equal(result.cpu(), tiny.index_add(0, *operands[1:]))


class _Keys(runtime.Kernels):
    """Notes the kernels that calls on the CPU ask for."""

    def get(self, key):
        self.last = key
        return self.usual.get(key)


def compiled(job, operands, tmp_path, monkeypatch):
    """ptxas's report on a job's last kernel for sm_90, and its PTX."""
    keys = _Keys()
    keys.usual = runtime.kernels
    monkeypatch.setattr(runtime, "kernels", keys)
    job(*operands)
    key = keys.last._replace(target="sm_90", deterministic=job is not JOBS["index_add"])
    (tmp_path / "kernels.cu").write_text(source_of(compiler.build(key)))
    command = "nvcc", "-cubin", "-arch=sm_90", "--fmad=false", "-Xptxas=-v", "-keep", "kernels.cu"
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    return done.stderr, (tmp_path / "kernels.ptx").read_text()


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not on the PATH")
@pytest.mark.parametrize(
    ("name", "width"),
    [
        *(pytest.param(x, 128, marks=sample) for x in ("take", "messages")),
        pytest.param("adagrad", 1024, marks=sample),
        *(pytest.param(x, 128, marks=pytest.mark.sweep) for x in JOBS),
    ],
)
def test_registers_stack_and_loads_in_flight(name, width, tmp_path, monkeypatch):
    report, ptx = compiled(JOBS[name], draw(300, width), tmp_path, monkeypatch)
    assert max(map(int, re.findall(r"Used (\d+) registers", report))) <= 64
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", report)) == {"0"}
    if name == "take":
        wide = re.findall(r"(ld|st)\.global\S*\.v[24]\.", ptx)
        assert wide == (["ld"] * 4 + ["st"] * 4) * 2  # with each width of offset
