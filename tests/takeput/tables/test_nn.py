"""`takeput.nn`'s stand-ins, padding and sparse gradients, against PyTorch."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import takeput
from tests.support import backends
from tests.support.levels import assert_same, compile_graph

T = torch.tensor
IDS, OFFSETS = T([1, 2, 2, 5, 0, 2, 1, 6, 6]), T([0, 1, 3, 3, 9])
sample = lambda *values: pytest.param(*values, marks=pytest.mark.sample)  # noqa: E731


def pair(name, **options):
    torch.manual_seed(0)
    theirs, ours = (getattr(nn, name)(7, 5, **options) for nn in (torch.nn, takeput.nn))
    torch.nn.init.normal_(theirs.weight)  # the padding row too
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def train(module, *inputs):
    inputs = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
    sparse = module.sparse
    optimizer = (torch.optim.SparseAdam if sparse else torch.optim.Adam)(module.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        result = module(*inputs)
        result += 1
        result.square().sum().backward()
        optimizer.step()
    gradient = module.weight.grad
    assert gradient.is_sparse == sparse
    gradient = gradient.coalesce() if sparse else gradient
    return result, gradient, module.state_dict(), [x.grad for x in inputs]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"padding_idx": -5},
        {"padding_idx": 2, "sparse": True},
        sample({"max_norm": 1.5, "norm_type": 1.0, "scale_grad_by_freq": True}),
    ],
    ids=str,
)
def test_embedding_trains_as_pytorchs(options):
    assert_close(*(train(x, IDS.view(3, 3)) for x in pair("Embedding", **options)))


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "mean", "padding_idx": 2, "include_last_offset": True, "sparse": True},
        sample({"mode": "sum", "padding_idx": 2, "sparse": True}),
        sample({"mode": "max", "padding_idx": 2}),
        sample({"mode": "mean", "padding_idx": 2, "include_last_offset": True}),
        sample({"mode": "sum", "padding_idx": 2}),
        sample({"mode": "mean", "max_norm": 1.0}),
    ],
    ids=str,
)
def test_embedding_bag_trains_as_pytorchs(options):
    inputs = IDS, OFFSETS, *[torch.linspace(-1, 2, 9)] * (options["mode"] == "sum")
    assert_close(*(train(x, *inputs) for x in pair("EmbeddingBag", **options)))


def test_rows_of_ids_and_nested_ids_are_bags():
    modules = pair("EmbeddingBag", include_last_offset=True)
    assert_close(*(x(IDS.view(3, 3)) for x in modules))
    assert_close(*(x(torch.nested.nested_tensor_from_jagged(IDS, OFFSETS)) for x in modules))


@pytest.mark.parametrize(
    ("name", "options", "inputs"),
    [
        ("Embedding", {}, [T([[7]])]),
        ("Embedding", {}, [T([[-1]])]),
        ("Embedding", {}, [T([1.0])]),
        ("Embedding", {}, [[1]]),
        ("EmbeddingBag", {}, [T([[-1]])]),
        ("EmbeddingBag", {}, [T([[1.0]])]),
        ("EmbeddingBag", {}, [IDS]),
        ("EmbeddingBag", {}, [IDS[None], OFFSETS]),
        ("EmbeddingBag", {}, [IDS, T([1, 2])]),
        ("EmbeddingBag", {}, [IDS, T([0, 10])]),
        ("EmbeddingBag", {}, [IDS, OFFSETS, torch.ones(9)]),
        ("EmbeddingBag", {"mode": "sum"}, [IDS, OFFSETS, torch.ones(8)]),
        ("EmbeddingBag", {"mode": "sum"}, [IDS, OFFSETS, torch.ones(9).double()]),
        ("EmbeddingBag", {"mode": "max", "sparse": True}, [IDS, OFFSETS]),
        ("EmbeddingBag", {"mode": "amax"}, [IDS, OFFSETS]),
    ],
)
def test_errors_are_of_pytorchs_kinds(name, options, inputs):
    ours, theirs = pair(name, **options)
    with pytest.raises((IndexError, RuntimeError, TypeError, ValueError)) as expected:
        theirs(*inputs)
    with pytest.raises(expected.type):
        ours(*inputs)


def test_a_sparse_gradient_lists_the_rows_that_the_mode_reads():
    table = torch.zeros(4, 2, requires_grad=True)
    takeput.take(table, [-1, 9, 1, 3], 0, "fill", sparse=True).sum().backward()
    assert table.grad._indices().tolist() == [[3, 1, 3]]
    assert table.grad.to_dense()[:, 0].tolist() == [0, 1, 0, 2]
    with pytest.raises(ValueError, match="pass axis=0"):
        takeput.take(table, [0], 1, sparse=True)
    with pytest.raises(ValueError, match="max does not support sparse"):
        takeput.embedding_bag(table, [[0]], reduce="max", sparse=True)


@pytest.mark.parametrize("name", ["llvm", sample("cuda-scrambled")])
def test_padding_is_left_out_whatever_its_row_and_weight_hold(name, monkeypatch):
    backends.use(name, monkeypatch)
    table, weights = np.float32([[1], [np.nan], [4]]), np.float32([2, np.inf, 1, np.nan, 5])
    arguments = [0, 1, 2, -2, 0], [0, 3, 4], "sum", weights
    options = {"padding_idx": -2, "include_last_offset": True}
    assert_same(takeput.embedding_bag(table, *arguments, **options), np.float32([[6], [0]]))
    with pytest.raises(ValueError, match="padding_idx -2 is out of range"):
        takeput.embedding_bag(table[:1], *arguments, **options)
    with pytest.raises(ValueError, match="needs at least one offset"):
        takeput.embedding_bag(table, [], [], **options)


@pytest.mark.sample
def test_padding_in_a_graph_and_in_a_byte_swapped_table():
    arrays = np.arange(20, dtype=np.float32)[:, None], np.array([2, 5, 10, 5]), np.array([0, 3, 4])
    options = {"reduce": "mean", "padding_idx": 5, "include_last_offset": True}
    run = compile_graph(lambda o, *x: o.embedding_bag(*x, **options), arrays, "llvm", True)
    assert run(*arrays).tolist() == [[6], [0]]
    found = takeput.embedding_bag(arrays[0].astype(">f4"), *arrays[1:], **options)
    assert found.tolist() == [[6], [0]]


@pytest.mark.sample
@pytest.mark.parametrize("option", [{"max_norm": 0.5}, {"scale_grad_by_freq": True}])
def test_a_compiled_module_keeps_its_gradient(option):
    ours, theirs = pair("Embedding", **option)
    for module in torch.compile(ours, backend="aot_eager"), theirs:
        module(IDS).square().sum().backward()
    assert_close((ours.weight, ours.weight.grad), (theirs.weight, theirs.weight.grad))


@pytest.mark.sample
def test_the_modules_compile_whole_and_batch():
    ours, theirs = pair("EmbeddingBag", mode="mean", padding_idx=2, include_last_offset=True)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_close(train(compiled, IDS, OFFSETS)[:2], train(theirs, IDS, OFFSETS)[:2])
    batched = torch.vmap(lambda ids: ours(ids, OFFSETS))(torch.stack([IDS, IDS.flip(0)]))
    assert_close(batched[1], theirs(IDS.flip(0), OFFSETS))
    ours, theirs = pair("Embedding", padding_idx=2)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_close(train(compiled, IDS)[:2], train(theirs, IDS)[:2])
