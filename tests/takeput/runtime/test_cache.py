"""The kernel cache, and a start without the compiler."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import takeput
from takeput import runtime
from takeput.cli import main
from takeput.runtime import cache
from tests.support.processes import run_python

TAKE = """
import sys, numpy as np, takeput
result = takeput.take(np.arange(3), [2, 0])
print(result.tolist(), sorted({"torch", "tvm", "tvm_ffi"} & set(sys.modules)))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TAKEPUT_CACHE_DIR", str(tmp_path / "cache"))
    return cache.folder()


@pytest.fixture
def compilations(monkeypatch):
    """A function that makes a call as a new process would, and counts the kernels it compiles."""

    def count(**thresholds):
        kernels, keys = runtime.Kernels(), []
        kernels.thresholds = kernels.thresholds._replace(**thresholds)
        kernels.compile = lambda key, build=kernels.compile: keys.append(key) or build(key)
        monkeypatch.setattr(runtime, "kernels", kernels)
        for axis in (0, -1):
            assert takeput.take(np.arange(3), [2, 0], axis).tolist() == [2, 0]
        return len(keys)

    return count


def test_a_warm_start_imports_no_compiler_and_both_can_follow():
    later = """
import torch, tvm
print(takeput.take(torch.arange(3), [1]).item(), tvm.runtime.tensor(np.ones(1)).numpy()[0])
"""
    takeput.take(np.arange(3), [2, 0])
    takeput.take(np.arange(3), [1])
    assert run_python(TAKE + later, TAKEPUT_FORBID_COMPILE="1") == "[2, 0] []\n1 1.0\n"


def test_equal_calls_share_an_entry_and_other_thresholds_do_not(folder, compilations):
    assert [compilations(), compilations(), compilations(tested_indices=32)] == [1, 0, 1]
    assert {stat.S_IMODE(x.stat().st_mode) for x in (folder, *folder.iterdir())} == {0o700, 0o600}


@pytest.mark.quick
def test_the_name_covers_the_source_tvm_and_the_cpu(monkeypatch):
    def name():
        cache._environment.cache_clear()
        return cache.name_for("take", 1)

    names, read = {name()}, cache.Path.read_bytes
    for changed in ("topi/compute", "schedules/llvm", "takeput/compiler", "tvm/_version.py"):
        monkeypatch.setattr(
            cache.Path, "read_bytes", lambda x: read(x) + b" " * (changed in str(x))
        )
        names.add(name())
    monkeypatch.undo()
    monkeypatch.setattr(cache, "cpu_features", lambda: {"sse3"})
    names.add(name())
    cache._environment.cache_clear()
    assert len(names) == 6


@pytest.mark.parametrize("damage", [lambda x: x[: len(x) // 2], lambda x: x[:900] + b"?" + x[901:]])
def test_a_damaged_entry_is_rebuilt(folder, compilations, damage):
    compilations()
    (entry,) = folder.glob("take-*")
    contents = damage(entry.read_bytes())
    entry.unlink()  # this process has the old file mapped
    entry.write_bytes(contents)
    assert [compilations(), compilations()] == [1, 0]


def test_a_folder_that_others_can_write_is_not_trusted(folder, compilations):
    compilations()
    folder.chmod(0o777)
    assert compilations() == 1


def test_a_folder_that_cannot_be_written(folder, compilations):
    folder.parent.touch()
    assert [compilations(), compilations()] == [1, 1]


def test_without_a_c_compiler(folder):
    large = "print(takeput.take(np.arange(3), np.ones(10**6, int)).sum())"
    assert run_python(TAKE + large, CC="no-such-compiler") == "[2, 0] []\n1000000\n"
    assert not cache.entries()


def test_compiling_can_be_forbidden(folder, compilations, monkeypatch):
    monkeypatch.setenv("TAKEPUT_FORBID_COMPILE", "1")
    with pytest.raises(RuntimeError, match=r"the cache has no .*take"):
        compilations()


def test_the_least_recently_used_go_first(folder, monkeypatch):
    monkeypatch.setenv("TAKEPUT_CACHE_BYTES", "2500")
    for age, name in enumerate(["a.so", "b.so"]):
        os.utime(cache.store(name, lambda path: path.write_bytes(bytes(1000))), (age, age))
    cache.find("a.so")
    cache.store("c.so", lambda path: path.write_bytes(bytes(1000)))
    assert sorted(path.name for path in cache.entries()) == ["a.so", "c.so"]


def test_many_processes_share_a_cache_that_is_too_small(folder):
    script = """
from takeput.runtime import cache
for turn in range(300):
    name = f"{turn % 7}.so"
    path = cache.find(name) or cache.store(name, lambda x: x.write_bytes(name.encode() * 9000))
    try:
        assert not path or path.read_bytes()[:-16] == name.encode() * 9000
    except FileNotFoundError:
        pass
"""
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: run_python(script, TAKEPUT_CACHE_BYTES="200000"), range(4)))
    assert 0 < sum(x.st_size for x in cache.entries().values()) <= 200_000
    assert not list(folder.glob("draft*"))


def test_the_command_shows_and_clears(folder, compilations, capsys):
    compilations()
    assert main(["cache"]) == main(["cache", "--clear"]) == 0
    shown = capsys.readouterr().out
    assert "1 x take" in shown and f"{folder}: 0 entries" in shown
