"""Models that keep tensors between calls."""

import numpy as np
import pytest
import torch
import tvm
from tvm import relax

import relay_ops
import takeput
from relay_ops.frontend import from_torch
from relay_ops.pipeline import STATE, keep_state, lower
from schedules import resolve_target
from tests.support.levels import assert_same, module_of, n
from topi.tir import collect, is_call, product

op, A, sample = relax.op, np.array, pytest.mark.sample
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


class Writes(torch.nn.Module):
    def __init__(self, write):
        super().__init__()
        self.write = write
        self.register_buffer("cache", torch.arange(4 * 6 * 32 * 8.0).reshape(4, 6, 32, 8))

    def forward(self, places, rows, probe):
        """`probe` can make a call fail after its writes."""
        early = self.write(self.cache, places, rows)
        return early + 0, self.cache.view(-1, 8)[probe], self.cache.sum((0, 1))


def paged(c, i, v):
    c.view(-1, 8)[i] = v
    return c.view(-1, 8)[i]


def in_a_layer(c, i, v):
    return c[2, 1].index_copy_(0, i, v).sum(0)


def reshaped_layer(c, i, v):
    c[1, 2:].view(-1, 8).index_add_(0, i, v)
    c[3].flatten(0, 1)[5::2].index_fill_(0, i, 7)
    return c[1, 2] @ c[3, 0].T


def transposed(c, i, v):
    c.permute(3, 0, 2, 1)[:, -1, :, 4][:, i] = v.T
    return v


def dynamic_slices(c, i, v):
    c[0, : i.shape[0], :, 1:][:, 3, 2:] += v[:, :5]
    c[1, 1, i.shape[0] : 2 * i.shape[0]] = v
    return v


def old_part_needed(c, i, v):
    before = c[1, 0].clone()
    c[1, 0, i] = v
    c[2, 0] = c[1, 0]
    return before


def put_back_elsewhere(c, i, v):
    c[0, 0] = c[0, 1].index_copy(0, i, v)
    return v


def put_back_too_late(c, i, v):
    before = c[0, 1].clone()
    c[0, 1, 31] = -1
    c[0, 1] = before.index_copy(0, i, v)
    return v


def only_tried(c, i, v):
    tried = c[0, 0].index_add(0, i, v)
    c[0, 0].index_copy_(0, i, v)
    return tried


OTHER_WRITES = (
    *(in_a_layer, transposed, dynamic_slices, old_part_needed),
    *(put_back_elsewhere, put_back_too_late, only_tried),
)


@pytest.mark.parametrize(
    "write", [paged, reshaped_layer, *(pytest.param(x, marks=sample) for x in OTHER_WRITES)]
)
def test_a_write_through_views_is_made_in_place(write):
    def inputs(*places, probe=0):
        return torch.tensor(places), torch.randn(len(places), 8).round(), torch.tensor([probe])

    module, count = Writes(write), {0: torch.export.Dim("count", max=6)}
    program = torch.export.export(module, inputs(1, 2), dynamic_shapes=(count, count, None))
    main = lower(keep_state(from_torch(program)), resolve_target("llvm"))["main"]
    made = [x.ty for x in collect(main, relax.Call) if is_call(x, "relax.call_tir")]
    sizes = [product(ty.shape.values) for ty in made]
    assert max(int(x) for x in sizes if isinstance(x, tvm.tirx.IntImm)) <= 32 * 32
    model = takeput.compile(program)
    for places in (3, 0), (30, 3, 9), (5, 4):
        given = inputs(*places)
        torch.testing.assert_close(model(*given), module(*given))
        with pytest.raises(IndexError):
            model(*inputs(7, 8, probe=10**6))
    given = inputs(0, 1)
    torch.testing.assert_close(model(*given), module(*given))
