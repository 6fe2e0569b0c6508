"""Models that keep tensors between calls."""

import numpy as np
import pytest
import torch
import tvm
from tvm import relax

import relay_ops
import takeput
from relay_ops.pipeline import STATE

from .support.levels import assert_same, module_of, n

op, A = relax.op, np.array
FIRST = np.arange(16.0).reshape(8, 2)
INPUTS = ([n], "int64"), ([n, 2], "float64"), ([1], "int64")


def stateful(body, *first):
    module = module_of(body, *INPUTS, *((x.shape, str(x.dtype)) for x in first))
    module["main"] = module["main"].with_attr(STATE, list(map(tvm.runtime.tensor, first)))
    return takeput.compile(module)


def kernels_in_place(model):
    return sum(x.calls for x in model.manifest.indexing_kernels if x.name.endswith("in_place"))


@pytest.fixture(scope="module")
def compiled():
    def body(builder, places, rows, probe, cache, calls):
        before = builder.emit(op.sum(cache))
        cache = builder.emit(relay_ops.index_copy(cache, 0, places, rows))
        cache = builder.emit(relay_ops.index_add(cache, 0, op.add(places, probe), rows))
        row = relay_ops.take(cache, op.multiply(probe, relax.const(9, "int64")), 0, "raise")
        return relax.Tuple([cache, before, row, calls, cache, op.add(calls, op.ones_like(calls))])

    return stateful(body, FIRST, A(0))


@pytest.fixture
def model(compiled):
    compiled.reset()
    return compiled


def test_state_is_kept_in_place_until_a_reset(model):
    assert kernels_in_place(model) == 2
    assert [str(x) for x in model.manifest.state] == ["x3: float64[8, 2]", "x4: int64[]"]
    assert model.input_names == ("x0", "x1", "x2") and len(model.outputs) == 4
    for _ in range(2):
        expected, earlier = FIRST.copy(), []
        for step in range(3):
            cache, before, _, calls = model([step], [[step, 1.0]], [0])
            assert (before, calls) == (expected.sum(), step)
            expected[step] = 2 * step, 2
            earlier.append((cache, expected.copy()))
        for pair in earlier:  # no result is the state itself
            assert_same(*pair)
        model.reset()


@pytest.mark.parametrize(("places", "probe"), [([1, 8], 0), ([1, 7], 1), ([1, 1, 2], 1)])
def test_a_call_that_raises_leaves_the_state(model, places, probe):
    """In the first write, in the second, and after both."""
    kept = model([1], [[5.0, 5.0]], [0])[0]
    with pytest.raises(IndexError):
        model(places, np.full((len(places), 2), 7.0), [probe])
    cache, _, _, calls = model(A([], int), np.zeros((0, 2)), [0])
    assert_same(cache, kept)
    assert calls == 1


def test_a_file_holds_the_first_state_and_each_load_has_its_own(model, tmp_path):
    model([0], [[9.0, 9.0]], [0])
    model.save(tmp_path / "model.so")
    one, other = (takeput.load(tmp_path / "model.so") for _ in range(2))
    one([1], [[9.0, 9.0]], [0])
    assert other([1], [[9.0, 9.0]], [0])[1] == FIRST.sum()


def test_state_whose_old_value_is_still_needed_is_copied():
    def body(builder, places, rows, probe, cache, last):
        changed = builder.emit(relay_ops.index_copy(cache, 0, places, rows))
        return relax.Tuple(
            [op.add(op.subtract(changed, cache), op.astype(last, "float64")), changed, probe]
        )

    model, probe = stateful(body, np.zeros((8, 2)), A([0])), A([3])
    assert not kernels_in_place(model)
    assert model([1], [[2.0, 2.0]], probe).sum() == 4
    probe[0] = 100  # the state is no view of the input
    assert model([1], [[2.0, 2.0]], probe).sum() == 16 * 3


class Cache(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(1, 2, 4096, 64))

    def forward(self, position, value):
        self.cache.index_copy_(2, position, value)
        return self.cache[:, :, :4].sum()


def test_a_module_that_writes_to_its_buffer(tmp_path):
    module, inputs = Cache(), (torch.tensor([1]), torch.ones(1, 2, 1, 64))
    model = takeput.compile(torch.export.export(module, inputs), verify=inputs)
    assert not module.cache.any() and kernels_in_place(model) == 1
    assert [model([k], inputs[1]) for k in (0, 2, 2)] == [128, 256, 256]
    with pytest.raises(IndexError, match="index -1"):
        model([-1], inputs[1])
    model.save(tmp_path / "model.so")
    assert (tmp_path / "model.so").stat().st_size < module.cache.nbytes / 4
