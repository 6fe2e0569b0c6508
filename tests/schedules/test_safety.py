import signal

import pytest

from tests.support.processes import python


@pytest.mark.parametrize(
    "backend", ["llvm-large", pytest.param("cuda-scrambled", marks=pytest.mark.sample)]
)
def test_no_index_reaches_outside_its_buffers(backend):
    result = python("-m", "tests.support.guarded", backend, TVM_NUM_THREADS="2")
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) > 1500  # calls that ran to the end


def test_the_guard_pages_do_catch_a_stray_read():
    assert python("-m", "tests.support.guarded", "unchecked").returncode == -signal.SIGSEGV
