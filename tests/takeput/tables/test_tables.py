import copy
import io

import pytest
import torch
from torch.testing import assert_close

from takeput.nn import EmbeddingTables
from tests.support import backends
from tests.support.tables import DIM, ROWS, Reference, assert_near, bags_for, flattened

T = torch.tensor
ADAGRAD = "rowwise_adagrad"
sample = lambda *values: pytest.param(*values, marks=pytest.mark.sample)  # noqa: E731


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def step(tables, seed=0, size=9):
    tables(*flattened(bags_for(seed, size))).sin().sum().backward()
    return tables.state_dict()


def assert_same_state(found, expected):
    assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "optimizer", "mode", "weighted"),
    [
        ("llvm", ADAGRAD, "mean", False),
        ("llvm", "sgd", "sum", True),
        sample("llvm", None, "sum", True),
        sample("cuda-scrambled", ADAGRAD, "sum", False),
    ],
)
def test_steps_agree_with_pytorch(name, optimizer, mode, weighted, monkeypatch):
    backends.use(name, monkeypatch)
    tables = EmbeddingTables(ROWS, DIM, mode, optimizer, lr=0.1)
    reference = Reference(tables.weights, mode, optimizer, 0.1)
    for seed, size in enumerate([9, 1, 40]):
        ids, offsets = flattened(bags_for(seed, size))
        weights, found = torch.randn(len(ids)), []
        for module in tables, reference:
            own = weights.clone().requires_grad_() if weighted else None
            result = module(ids, offsets, own)
            result.sin().sum().backward()
            found.append((result, own.grad if weighted else None))
        assert_near(*found)
        assert all(x.grad is None if optimizer else x.grad.is_sparse for x in tables.weights)
        torch.optim.SGD(tables.parameters(), 0.1).step()
        tables.zero_grad()
        reference.step()
        assert_near(tables.weights, reference.weights)
    assert_near(tables.accumulators, reference.accumulators if optimizer == ADAGRAD else [])


def test_gradients_that_cancel_leave_a_row_as_it_was():
    tables = EmbeddingTables([3], DIM, optimizer=ADAGRAD)
    before = copy.deepcopy(tables.state_dict())
    tables([1, 1], [0, 1, 2]).backward(T([[0.3], [-0.3]]).expand(2, DIM))
    assert_same_state(tables.state_dict(), before)


@pytest.mark.sample
def test_threads_change_no_bit(monkeypatch):
    alone, threaded = (
        (tables := EmbeddingTables(ROWS, DIM, optimizer=ADAGRAD)),
        copy.deepcopy(tables),
    )
    expected = step(alone, size=25)
    backends.use("llvm-large", monkeypatch)
    assert_same_state(step(threaded, size=25), expected)


def test_training_resumes_from_a_state_dict_a_copy_and_a_cast():
    tables, file = EmbeddingTables(ROWS, DIM, optimizer=ADAGRAD), io.BytesIO()
    torch.save(step(tables), file)
    others = [copy.deepcopy(tables), copy.deepcopy(tables).double().float()]
    for device in "cpu", "meta":
        file.seek(0)
        others.append(EmbeddingTables(ROWS, DIM, optimizer=ADAGRAD, device=device))
        others[-1].load_state_dict(torch.load(file), assign=device == "meta")
    expected = step(tables, 1)
    for other in others:
        assert_same_state(step(other, 1), expected)


def test_a_frozen_table_and_an_empty_batch_change_nothing():
    tables = EmbeddingTables(ROWS, DIM, optimizer=ADAGRAD)
    before = copy.deepcopy(tables.state_dict())
    assert_same_state(step(tables, size=0), before)
    tables.weights[1].requires_grad_(False)
    changed = [name for name, x in step(tables).items() if not x.equal(before[name])]
    assert changed == ["weight_0", "weight_2", "accumulator_0", "accumulator_2"]


def test_a_gradient_from_rows_that_have_since_changed_is_refused():
    tables, weights = EmbeddingTables([3], DIM, optimizer="sgd"), torch.ones(1, requires_grad=True)
    first, second = (tables([1], [0, 1], weights).sum() for _ in range(2))
    first.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        second.backward()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([0, 2, 0], [0, 1, 2, 3]), IndexError, "index 2 of sample 0 .* for table 1 of length 2"),
        (([0, 1, -1], [0, 1, 2, 3]), IndexError, "index -1 .* for table 2 of length 300"),
        (([0], [0, 1]), ValueError, r"3 tables need 3 \* B \+ 1 offsets, not 2"),
        (([0, 0], [0, 1, 1, 1]), ValueError, "from 0 to the number of indices, 2, not from 0 to 1"),
        (([0, 0], [0, 2, 1, 2]), ValueError, "offsets decrease after entry 1"),
        (([0.5], [0, 1, 1, 1]), TypeError, "indices must have an integer type"),
        (([[0]], [0, 1, 1, 1]), ValueError, "indices must be a vector"),
        (([0], [0, 1, 1, 1], torch.ones(2)), ValueError, r"weights must have shape \(1,\)"),
        (([0], [0, 1, 1, 1], T([1])), TypeError, "weights must be a torch.float32 tensor"),
    ],
)
def test_bad_batches(arguments, error, message):
    with pytest.raises(error, match=message):
        EmbeddingTables(ROWS, DIM, optimizer="sgd")(*arguments)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"rows": []}, "rows must list"),
        ({"dim": 0}, "dim must be from 1"),
        ({"mode": "max"}, "unknown mode 'max'"),
        ({"optimizer": "adam"}, "unknown optimizer 'adam'"),
        ({"lr": float("nan")}, "lr must be 0 or more"),
    ],
)
@pytest.mark.quick
def test_bad_settings(changed, message):
    with pytest.raises(ValueError, match=message):
        EmbeddingTables(**{"rows": ROWS, "dim": DIM} | changed)
