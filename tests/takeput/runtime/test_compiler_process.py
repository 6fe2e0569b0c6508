"""Compiling a kernel leaves the caller's process as it was, whatever goes wrong."""

import ctypes
import io
import threading
import time
from pathlib import Path

import pytest

from takeput.runtime import _notice, native
from tests.support.processes import ROOT, run_python

sample = pytest.mark.sample
TAKE = """
import contextlib, os, signal, sys, numpy as np, pytest, takeput
def take(dtype="i8"): return takeput.take(np.arange(3, dtype=dtype), [2, 0]).tolist()
def imported(): return sorted({"torch", "tvm", "tvm_ffi"} & set(sys.modules))
def compilers():
    "The processes that run in this one's folder, and are not this one."
    pids = set(map(int, filter(str.isdigit, os.listdir("/proc")))) - {os.getpid()}
    def is_ours(pid):
        with contextlib.suppress(OSError):
            return os.readlink(f"/proc/{pid}/cwd") == os.getcwd()
    return list(filter(is_ours, pids))
"""
FROZEN = "sys.frozen = True\n"
NO_TORCH = 'sys.modules["torch"] = None  # only to be quick\n'
PR_SET_MDWE, PR_GET_MDWE = 65, 66
MDWE = f"import ctypes; assert not ctypes.CDLL(None).prctl({PR_SET_MDWE}, 1, 0, 0, 0)\n"
has_mdwe = pytest.mark.skipif(
    ctypes.CDLL(None).prctl(PR_GET_MDWE, 0, 0, 0, 0) < 0, reason="this needs Linux 6.3"
)


@pytest.fixture
def cold(tmp_path):
    """Runs a script in a folder of its own, with no kernel in its cache. It may leave no litter."""
    runtime = Path(native()._name)
    (kernels := tmp_path / "cache" / runtime.parent.name).mkdir(0o700, parents=True)
    (kernels / runtime.name).write_bytes(runtime.read_bytes())
    (temporary := tmp_path / "tmp").mkdir()

    def run(script):
        folders = {"TAKEPUT_CACHE_DIR": kernels.parent, "TMPDIR": temporary, "PYTHONPATH": ROOT}
        printed = run_python(TAKE + script, cwd=tmp_path, **folders)
        assert not list(temporary.glob("takeput*"))
        return printed

    return run


def test_one_process_compiles_them_all_and_ends_with_the_caller(cold):
    script = """
assert take() == [2, 0]
(compiler,) = compilers()
assert take("i2") == [2, 0] and compilers() == [compiler] and not imported()
assert "torch" not in open(f"/proc/{compiler}/maps").read()
with pytest.raises(ChildProcessError):
    os.wait()
print(compiler, flush=True)
os._exit(0)
"""
    command, deadline = Path(f"/proc/{int(cold(script))}/cmdline"), time.monotonic() + 20
    with pytest.raises(OSError):
        while time.monotonic() < deadline:
            if not command.read_bytes():
                raise ProcessLookupError("it has ended, and init has yet to reap it")
            time.sleep(0.05)


@sample
def test_torch_and_tvm_can_follow(cold):
    script = """
take()
import torch, tvm
shared = tvm.runtime.from_dlpack(torch.ones(1))
print(takeput.take(torch.arange(3).short(), [1]).item(), shared.numpy()[0])
"""
    assert cold(script) == "1 1.0\n"


def test_a_ctrl_c_at_any_moment(cold):
    """A reply that came late must not be taken for the next kernel's."""
    script = """
signal.signal(signal.SIGALRM, signal.default_int_handler)
takeput.take
for dtype, delay in ("i8", 0.3), ("i2", 0.02):  # as the compiler starts, and as it compiles
    with pytest.raises(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, delay)
        take(dtype)
        signal.pause()
    print(takeput.put(np.zeros(2, dtype), [1], 7).tolist(), take(dtype))
print(imported())
"""
    assert cold(script) == "[0, 7] [2, 0]\n" * 2 + "[]\n"


INTERRUPT_AT = """
class Interrupting:
    def find_spec(self, name, *_):
        if name == "{}":
            sys.meta_path.remove(self)
            os.kill(os.getpid(), signal.SIGINT)
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Interrupting())
"""


@sample
def test_a_ctrl_c_while_a_frozen_program_imports_the_compiler(cold):
    script = """
with pytest.raises(KeyboardInterrupt):
    take()
print(take(), compilers())
"""
    assert cold(FROZEN + INTERRUPT_AT.format("torch.nn") + script) == "[2, 0] []\n"


@sample
def test_a_ctrl_c_while_our_operators_are_registered_with_pytorch():
    script = """
import torch
signal.signal(signal.SIGINT, signal.default_int_handler)
register = torch.library.register_vmap
def interrupted(*args, **kwargs):
    torch.library.register_vmap = register
    os.kill(os.getpid(), signal.SIGINT)
    return register(*args, **kwargs)
torch.library.register_vmap = interrupted
with pytest.raises(KeyboardInterrupt) as kept:  # as a notebook keeps the traceback
    takeput.take(torch.arange(3), [1])
print(takeput.take(torch.arange(3), [1]).item())
"""
    assert run_python(TAKE + script) == "1\n"


@pytest.mark.parametrize("start", ["", pytest.param(FROZEN + NO_TORCH, marks=sample, id="frozen")])
def test_a_full_disk(cold, start):
    script = """
import resource
for room, dtype in (0, "i8"), (2000, "i4"), (1 << 20, "i2"):
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
    try:
        assert take(dtype) == [2, 0]
    except OSError:
        assert room < 1 << 20
resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
print(take(), take("i4"))
"""
    assert cold(start + script) == "[2, 0] [2, 0]\n"


@sample
def test_the_compiler_is_replaced_when_it_has_ended_and_after_a_fork(cold):
    script = """
take()
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
os.kill(*compilers(), signal.SIGKILL)
assert take("i4") == [2, 0]
child = os.fork()
right = take("i2" if child else "i1") == [2, 0]
if not child:
    os._exit(not right)
print(right, os.wait()[1], imported())
"""
    assert cold(script) == "True 0 []\n"


@sample
def test_a_compiler_that_crashes_or_raises(cold, tmp_path):
    (crashing := tmp_path / "cc").write_text("#!/bin/sh\nkill -9 $PPID\n")
    crashing.chmod(0o700)
    script = f"""
takeput.take
os.environ["CC"] = "{crashing}"
with pytest.raises(OSError, match="the compiler's process has ended"):
    take()
del os.environ["CC"]
key = takeput.runtime.Key("take", (0, "raise", 0), (None,) * 3, None, False, 1, "cpu", False, None)
with pytest.raises(TypeError, match="take: a must be a tensor"):
    takeput.runtime.kernels.get(key)
print(take(), imported())
"""
    assert cold(script) == "[2, 0] []\n"


@sample
@pytest.mark.parametrize("executable", ["", "/bin/false", "/no/such/python"])
def test_an_embedded_interpreter_compiles_for_itself(cold, executable):
    assert cold(f"{NO_TORCH}sys.executable = {executable!r}\nprint(take())") == "[2, 0]\n"


@has_mdwe
def test_where_memory_may_not_be_both_written_and_executed(cold):
    script = """
assert take() == [2, 0]
os.environ["TAKEPUT_CACHE_DIR"] = "/dev/null/unwritable"
assert take("i4") == take("i2") == [2, 0]
os.environ["CC"] = "no-such-compiler"
with pytest.raises(PermissionError, match="needs a C compiler"):
    take("i1")
"""
    cold(MDWE + script)


MODEL = """
from tvm import relax
import relay_ops
from tests.support.levels import module_of
table = relax.const(np.arange(3 << 20, dtype="f4"))
model = takeput.compile(module_of(lambda _, i: relay_ops.take(table, i), ([2], "int64")))
"""


@sample
def test_a_model_that_is_saved_to_a_full_disk(cold):
    script = """
import resource
for room in 2000, 6 << 20:
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
    with pytest.raises(OSError):
        model.save("model.so")
print(sorted(os.listdir()))
"""
    assert cold(MODEL + script) == "['cache', 'tmp']\n"


@has_mdwe
@sample
def test_a_new_model_where_memory_may_not_be_both_written_and_executed(cold):
    assert cold(MDWE + MODEL + "print(model(np.array([7, 0])))") == "[7. 0.]\n"


@pytest.mark.quick
def test_a_terminal_is_told_of_a_long_compilation_until_it_ends(monkeypatch):
    class Stream(io.StringIO):
        def write(self, text):
            has_text.set()
            return super().write(text)

    monkeypatch.setattr(_notice, "_PATIENCE_SECONDS", 0)
    line = "takeput: compiling a kernel for take..."
    for is_terminal, expected in (False, ""), (True, line + "\b \b" * len(line)):
        has_text, stream = threading.Event(), Stream()
        stream.isatty = is_terminal.__bool__
        monkeypatch.setattr("sys.stderr", stream)
        with _notice.compiling("take"):
            has_text.wait(20 if is_terminal else 0.1)
        assert stream.getvalue() == expected
