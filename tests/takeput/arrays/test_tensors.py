"""PyTorch tensors. With a GPU, these run on it too."""

import weakref

import numpy as np
import pytest
import torch

import takeput
from takeput.runtime import release_spare_memory

no_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU on this machine")
pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=no_gpu)])


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.bfloat16, torch.float32, torch.complex128, torch.uint8]
)
def test_tensors_in_tensors_out(device, dtype):
    a = torch.arange(12, device=device).reshape(3, 4).to(dtype)
    torch.testing.assert_close(takeput.take(a.T, np.array([3, 0]), 0), a.T[[3, 0]], rtol=0, atol=0)
    torch.testing.assert_close(
        takeput.index_fill(a, 0, [1], 1), a.index_fill(0, torch.tensor([1], device=device), 1)
    )


def test_bfloat16_sums_round_once(device):
    a = torch.full((1, 16), 256, dtype=torch.bfloat16, device=device)
    assert (takeput.index_add(a, 0, [0] * 9, torch.ones_like(a).expand(9, 16)) == 264).all()


def test_lazy_conjugates_are_resolved(device):
    a = torch.tensor([1 + 2j, 3 + 4j], device=device)
    assert takeput.take(a.imag, [1]).item() == 4
    assert takeput.take(a.conj(), [1]).item() == 3 - 4j
    assert takeput.take(a.conj().imag, [1]).item() == -4


def test_in_place_bumps_the_version(device):
    weight, a = torch.ones(3, device=device, requires_grad=True), torch.ones(3, device=device)
    loss, pointer = (weight * a).sum(), a.data_ptr()
    assert takeput.put_(a, [0], 5) is a
    assert (a.data_ptr(), a.tolist()) == (pointer, [5, 1, 1])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_leaf_is_not_written_in_place(device):
    leaf = torch.ones(4, device=device, requires_grad=True)
    for target in (leaf, leaf[1:]):
        with pytest.raises(RuntimeError, match="a leaf that needs a gradient"):
            takeput.put_(target, [0], 5)
    assert (leaf == 1).all()
    with torch.no_grad():
        assert takeput.put_(leaf, [0], 5)[0] == 5


def test_gradients_flow_through_a_write_in_place(device):
    def write(a, values):
        copy = a * 2
        takeput.index_copy(copy[1:], 0, [1, 1], values, out=copy[1:])
        return copy

    operands = [
        torch.rand(n, dtype=torch.float64, device=device, requires_grad=True) for n in (4, 2)
    ]
    assert torch.autograd.gradcheck(write, operands)


def test_large_results_can_be_written_under_autograd(device):
    table = torch.rand(4, 1024, device=device, requires_grad=True)
    takeput.take(table, torch.zeros(2048, dtype=torch.int64, device=device), 0).mul_(
        2
    ).sum().backward()
    assert table.grad[:2, 0].tolist() == [4096, 0]


def large(device, value=1.0, count=1024):
    """A result of 4 MB or more, whose memory is reused."""
    table = torch.full((1, 1024), value, device=device)
    return takeput.take(table, torch.zeros(count, dtype=torch.int64, device=device), 0)


def test_a_large_result_can_be_resized(device):
    parts = [torch.ones(1500, 1024, device=device)] * 2
    for _ in range(3):
        result = large(device)
        assert torch.equal(torch.cat(parts, out=result.resize_(0)), torch.cat(parts))
        del result
        large(device).cpu().numpy()  # which fixes the size of that storage for good


def test_a_large_result_is_reused_only_once_nothing_reaches_it(device):
    for keep in (torch.detach, lambda x: x[3:], torch.Tensor.untyped_storage):
        kept = keep(large(device))
        others = large(device, 2.0), large(device, 2.0)
        kept = kept if torch.is_tensor(kept) else others[0].new_empty(0).set_(kept)
        assert (kept == 1).all()
    del kept, others
    release_spare_memory()
    address = large(device).data_ptr()
    assert large(device).data_ptr() == address


def test_a_reused_storage_holds_nothing_of_an_earlier_result(device):
    if device != "cpu":
        pytest.skip("PyTorch allocates results on a GPU")
    release_spare_memory()
    storage = weakref.ref(large(device, 7.0, 1100).untyped_storage())
    result = large(device)
    assert result.untyped_storage() is storage()
    assert result.new_empty(0).set_(storage()).max() == 1
    del result
    release_spare_memory()
    assert storage() is None
