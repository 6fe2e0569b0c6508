import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from schedules.machine import thread_count
from tests.support.processes import ROOT

LOOPBACK = {"env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, "cwd": ROOT}


def run(*arguments):
    command = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=900, **LOOPBACK)


@pytest.mark.sample
def test_one_two_and_three_ranks_agree_with_one_process(tmp_path):
    with ThreadPoolExecutor(3) as pool:
        ranks = list(pool.map(lambda rank: run("tests.support.ranks", rank, tmp_path), range(3)))
    assert [x.returncode for x in ranks] == [0] * 3, "\n".join(x.stderr[-3000:] for x in ranks)


@pytest.mark.quick
def test_ranks_on_one_machine_share_its_cores(monkeypatch):
    for name in "TVM_NUM_THREADS", "OMP_NUM_THREADS":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("schedules.machine._threads.cgroup_quotas", list)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(16))
    assert [thread_count(ranks) for ranks in (1, 3, 40)] == [16, 5, 1]
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    assert thread_count(3) == 7


@pytest.mark.sample
def test_the_example_learns_and_serves(tmp_path):
    torchrun = "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
    options = "--local-addr=127.0.0.1", "--nproc-per-node=2", "-m", "examples.train_dlrm"
    done = run(*torchrun, *options, tmp_path, "--steps=60")
    assert done.returncode == 0, done.stderr[-3000:]
    accuracies = re.findall(r"accuracy (\S+)", done.stdout)
    assert len(accuracies) == 2 and min(map(float, accuracies)) > 0.65, done.stdout
