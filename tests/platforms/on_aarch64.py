"""Each kind of kernel on aarch64, against NumPy. `aarch64.sh` runs this under QEMU."""

import platform
import re

import numpy as np
import pytest

import takeput
from takeput import compiler, runtime

ROWS, WIDTH, COUNT = 2000, 64, 20_000  # enough for threads
_rng = np.random.default_rng(0)
TABLE, VALUES = (_rng.standard_normal((n, WIDTH), np.float32) for n in (ROWS, COUNT))
IDS, OTHERS = _rng.integers(ROWS, size=(2, COUNT))
QUANTISED = takeput.quantize_table(TABLE)


def summed(values, start=0):
    total = np.zeros_like(TABLE) + start
    np.add.at(total, IDS, values)
    return total


# Our call, and NumPy's.
CASES = {
    "take": (lambda: takeput.take(TABLE, IDS, 0), lambda: TABLE[IDS]),
    "index_add": (lambda: takeput.index_add(TABLE, 0, IDS, VALUES), lambda: summed(VALUES, TABLE)),
    "segments": (lambda: takeput.segment_reduce(VALUES, IDS, ROWS), lambda: summed(VALUES)),
    "bags": (
        lambda: takeput.embedding_bag(TABLE, IDS.reshape(-1, 10)),
        lambda: TABLE[IDS].reshape(-1, 10, WIDTH).sum(1),
    ),
    "quantised bags": (
        lambda: takeput.embedding_bag(QUANTISED, IDS.reshape(-1, 10)),
        lambda: takeput.take(QUANTISED, IDS, 0).reshape(-1, 10, WIDTH).sum(1),
    ),
    "dots": (
        lambda: takeput.gather_dot(TABLE, IDS, TABLE, OTHERS),
        lambda: (TABLE[IDS] * TABLE[OTHERS]).sum(1),
    ),
    "expression": (
        lambda: takeput.expression("y[e, k] = exp(x[i[e], k]) * sin(v[e, k])")(
            x=TABLE, i=IDS, v=VALUES
        ),
        lambda: np.exp(TABLE[IDS]) * np.sin(VALUES),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_kernel_is_right_and_uses_neon(name):
    assert platform.machine() == "aarch64"
    ours, numpys = CASES[name]
    runtime.kernels.loaded.clear()
    found = ours()
    code = "".join(compiler.build(key).inspect_source("asm") for key in runtime.kernels.loaded)
    assert re.search(r"\b(ldr|ldp)\s+q\d+" if name == "take" else r"\bf\w+\s+v\d+\.4s", code)
    for result in found, ours():
        np.testing.assert_allclose(result, numpys(), rtol=1e-4, atol=1e-4)


def test_masks_and_bad_indices():
    np.testing.assert_array_equal(takeput.index(VALUES, VALUES > 0), VALUES[VALUES > 0])
    with pytest.raises(IndexError, match=f"index {ROWS} is out of range"):
        takeput.take(TABLE, np.append(IDS, ROWS), 0)
