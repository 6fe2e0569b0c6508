"""The machine is read, not assumed."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from tvm.target import codegen

import schedules
from schedules import _targets
from schedules.machine import (
    ARCHITECTURE,
    _features,
    _threads,
    cache_bytes,
    cpu_features,
    thread_count,
)
from tests.support.processes import ROOT, run_python

on_x86 = pytest.mark.skipif(ARCHITECTURE != "x86_64", reason="this is not an x86 machine")


def written(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


@on_x86
@pytest.mark.quick
def test_features_agree_with_linux():
    flags = set(re.search(r"flags\s*:(.*)", Path("/proc/cpuinfo").read_text())[1].split())
    common = {"avx", "avx2", "avx512f", "avx512bw", "bmi2", "f16c", "fma", "gfni", "sse4a", "xop"}
    assert cpu_features() & common == flags & common


@on_x86
@pytest.mark.quick
def test_features_have_llvms_names(tmp_path):
    listing = written(tmp_path, {"cpuinfo": "model\t: 1\nflags\t: fpu pni sse4_2 abm"}) / "cpuinfo"
    assert cpu_features(listing) == {"sse3", "sse4.2", "lzcnt"}


@on_x86
@pytest.mark.quick
def test_glibc_knows_of_emulators_and_of_features_that_linux_does_not_list(tmp_path, monkeypatch):
    listing = written(tmp_path, {"cpuinfo": "flags\t: avx avx2 avx512f gfni"}) / "cpuinfo"
    leaves = {0: [0, 0, 1 << 28, 0], 1: [0, 1 << 5, 0, 0], 6: [1 << 23, 0, 0, 1 << 19]}
    monkeypatch.setattr(_features, "_cpuid", lambda leaf: leaves[leaf] + [0] * 4)
    assert cpu_features(listing) == {"avx", "avx2", "avxifma"}


@on_x86
@pytest.mark.quick
def test_a_masked_feature_is_switched_off(monkeypatch):
    monkeypatch.setattr(codegen, "llvm_get_system_cpu", lambda: "znver4")
    monkeypatch.setattr(_targets, "missing_features", lambda: ["avx512f"])
    target = schedules.resolve_target("llvm")
    assert [codegen.target_has_features(x, target) for x in ("avx2", "avx512f")] == [True, False]


@on_x86
@pytest.mark.sweep
@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="qemu-x86_64 is not installed")
def test_a_zen_4_without_avx_512():
    script = """
import sys; sys.modules["torch"] = None  # slow to import under an emulator
import numpy as np, takeput
a = np.ones((2, 64))
print(takeput.index_add(a, 0, [1, 1], a).sum())
"""
    emulator = ["qemu-x86_64", "-cpu", "max,vendor=AuthenticAMD,family=25,model=17"]
    assert (
        subprocess.check_output([*emulator, sys.executable, "-c", script], cwd=ROOT) == b"256.0\n"
    )


@pytest.mark.quick
def test_cache_sizes(tmp_path):
    sizes = {1: "48K", 2: "2048K", 3: "107520K"}
    files = {f"cache/index{k}/level": str(k) for k in sizes}
    files |= {f"cache/index{k}/size": size for k, size in sizes.items()}
    assert cache_bytes(written(tmp_path, files)) == (2 << 20, 105 << 20)


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/job",
            "sys/fs/cgroup/pod/cpu.max": "150000 100000",
            "sys/fs/cgroup/pod/job/cpu.max": "max 100000",
        },
        {
            "proc/self/cgroup": "3:memory:/x\n2:cpu,cpuacct:/hidden",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "200000",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
        },
    ],
)
@pytest.mark.quick
def test_a_cgroups_quota_limits_the_threads(files, tmp_path, monkeypatch):
    quotas = _threads.cgroup_quotas(written(tmp_path, files))
    monkeypatch.setattr(_threads, "cgroup_quotas", lambda: quotas)
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert thread_count() == 2


@pytest.mark.quick
def test_a_bad_thread_count_is_named(monkeypatch):
    monkeypatch.setenv("TVM_NUM_THREADS", "")
    with pytest.raises(ValueError, match="TVM_NUM_THREADS must be a positive integer, not ''"):
        thread_count()


def test_a_child_works_out_its_own_thread_count():
    script = """
import os, subprocess, sys
from schedules.machine import configure_tvm_threads
configure_tvm_threads()
del os.environ["OMP_NUM_THREADS"]
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
print(os.environ["TVM_NUM_THREADS"], flush=True)
subprocess.run([sys.executable, "-c", "from schedules.machine import *; print(thread_count())"])
"""
    assert run_python(script, OMP_NUM_THREADS="7").split() == ["7", "1"]
