"""`torch.compile(backend="takeput")` on hand-written functions, against eager PyTorch."""

import logging
from math import inf, nan
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from takeput import runtime
from takeput.pytorch.backend import _ids, forget_groupings
from tests.support.fusion import (
    assert_matches_eager,
    compiled,
    launches,
    random_function,
    saved_shapes,
)

sample, sweep = pytest.mark.sample, pytest.mark.sweep


def neighbour_sum(x, w, source, target):
    return torch.zeros_like(x).index_add(0, target, x[source] * w[:, None])


def strict_sum(x, w, source, target):
    return torch.zeros_like(x).index_add(0, target, x.index_select(0, source) * w[:, None])


def graph(nodes=30, edges=200, width=20, dtype=torch.float32):
    torch.manual_seed(nodes)
    x, w = (torch.randn(s, dtype=dtype, requires_grad=True) for s in [(nodes, width), (edges,)])
    return x, w, *torch.randint(max(nodes - 2, 1), (2, edges))


def test_a_hand_written_sum_keeps_no_row_for_an_edge():
    ours, inputs = compiled(neighbour_sum), graph()
    programs = assert_matches_eager(neighbour_sum, ours, *inputs)
    assert programs[0].grouping and len(programs) == 2
    assert all(x.meta["val"].shape != (200, 20) for job in programs for x in job.results)
    assert (200, 20) in saved_shapes(neighbour_sum, *inputs)
    assert (200, 20) not in saved_shapes(ours, *inputs)


@pytest.mark.parametrize(
    ("finish", "overwritten"),
    [
        (lambda y, x: y.relu() @ x[:20], {"aten::relu_"}),
        (lambda y, x: y + x @ x[:20], {"aten::add_"}),
        (lambda y, x: y.relu() @ y[:20], set()),
        (lambda y, x: y + x.expand(2, 30, 20), set()),
        (lambda y, x: y + x.double(), set()),
    ],
    ids=["relu", "add", "read again", "broadcast", "promoted"],
)
def test_a_product_is_overwritten_only_where_nothing_is_lost(finish, overwritten):
    def layer(x, w, source, target):
        return finish(neighbour_sum(x, w, source, target) @ x[:20], x)

    ours, inputs = compiled(layer, options={"min_rows": 0}), graph()
    assert assert_matches_eager(layer, ours, *inputs)
    with torch.profiler.profile() as profile:
        ours(*inputs)
    assert {x.name for x in profile.events()} & {"aten::relu_", "aten::add_"} == overwritten


def test_a_new_graph_size_compiles_nothing(monkeypatch):
    ours = compiled(neighbour_sum, dynamic=True)
    assert_matches_eager(neighbour_sum, ours, *graph())
    monkeypatch.setattr(runtime.kernels, "_load", None)
    with torch.compiler.set_stance("fail_on_recompile"):
        for nodes, edges in [(2, 3), (700, 31), (41, 9000)]:
            assert assert_matches_eager(neighbour_sum, ours, *graph(nodes, edges))


def test_kernels_come_from_the_disk_cache(monkeypatch):
    assert_matches_eager(neighbour_sum, compiled(neighbour_sum), *graph())
    monkeypatch.setattr(runtime, "kernels", runtime.Kernels())
    monkeypatch.setenv("TAKEPUT_FORBID_COMPILE", "1")
    assert assert_matches_eager(neighbour_sum, compiled(neighbour_sum), *graph())


@pytest.mark.parametrize("function", [neighbour_sum, strict_sum])
def test_indices_are_refused_as_pytorch_refuses_them(function):
    ours = compiled(function)
    for place in (2, 3):
        for bad in (-1, -30, -31, 30, 2**40):
            inputs = graph()
            inputs[place][77] = bad
            if (function, place) == (neighbour_sum, 2) and bad in (-1, -30):
                assert assert_matches_eager(function, ours, *inputs)
                continue
            with pytest.raises((IndexError, RuntimeError)) as expected:
                function(*inputs)
            with pytest.raises(expected.type) as found:
                ours(*inputs)
            assert str(found.value) == str(expected.value)


def test_ids_that_change_behind_pytorchs_back_are_noticed():
    ours, inputs = compiled(neighbour_sum), graph()
    for value in (3, 4):
        inputs[3].numpy()[100:] = value
        assert assert_matches_eager(neighbour_sum, ours, *inputs)


def test_layers_and_the_backward_pass_share_a_grouping():
    def two_layers(x, w, source, target):
        x = neighbour_sum(x, w, source.clone(), target.clone())
        torch._dynamo.graph_break()
        return neighbour_sum(x, w, source.clone(), target.clone())

    forget_groupings()
    with mock.patch.object(_ids, "GroupedOrder", wraps=_ids.GroupedOrder) as grouping:
        assert len(assert_matches_eager(two_layers, compiled(two_layers), *graph())) == 4
    assert grouping.call_count == 2  # by target, and by source


def test_groupings_of_old_graphs_are_dropped():
    ours = compiled(neighbour_sum)
    forget_groupings()
    for _ in range(20):
        ours(*graph()[:2], *torch.randint(30, (2, 200), generator=torch.Generator().manual_seed(_)))
    assert len(_ids._known) <= 4


def test_views_and_mutation():
    def update(memory, out, w, edges):
        messages = memory[edges[0]] * w[:, None]
        out[:, 2:22].index_add_(0, edges[1], messages)
        memory.mul_(0.5)  # the gradient of `w` needs what was there before
        return out[:, 1], messages.sum(1)

    found = []
    for function in (update, compiled(update)):
        x, w, *edges = graph()
        memory, out = x.detach().t().contiguous().t(), torch.ones(30, 24)
        with launches() as programs:
            column, sums = function(memory, out, w, torch.stack(edges, 1).int().t())
        assert column._base is out
        found.append([memory, out, sums, *torch.autograd.grad(out.square().sum() + sums.sum(), w)])
    assert programs
    torch.testing.assert_close(found[1], found[0], rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=sample)])
def test_autocast(dtype):
    weight = torch.randn(20, 20) / 5

    def layer(x, w, source, target):
        with torch.autocast("cpu", dtype):
            h = x @ weight
            messages = h[source] * w[:, None].to(h.dtype) + h[target]
            return h.index_reduce(0, target, messages, "amax"), h.index_add(0, target, messages)

    assert assert_matches_eager(layer, compiled(layer), *graph(), tolerance=0.02)


def test_a_maximum_finds_its_winner_again():
    def pool(x, w, source, target):
        messages = (x[source] * w[:, None] + x[target]).tanh() * w[:, None] + x[source].exp()
        return torch.zeros_like(x).index_reduce(0, target, messages, "amax", include_self=False)

    assert assert_matches_eager(pool, compiled(pool), *graph())


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float64, marks=sample)])
def test_special_values(dtype):
    functions = [torch.exp, torch.tanh, torch.sigmoid, torch.relu, torch.sign, torch.rsqrt, F.silu]
    functions += [lambda x: x * 0, lambda x: x.clamp(-1, 1), lambda x: (x != x) * x.new_ones(())]

    def apply(x, ids):
        rows = x[ids]
        most = torch.zeros_like(x).index_reduce(0, ids // 3, rows, "amax", include_self=False)
        return [f(rows) for f in functions], most, rows.amin(1)

    edge = [0, -0.0, inf, -inf, nan, 1e-40, 1e-20, 88.7, 88.8, -87.4, -103, 3e38, -3e38, 0.3]
    x = torch.cat([torch.tensor(edge), torch.linspace(-12, 12, 986)]).to(dtype).view(-1, 5)
    with launches() as programs:
        found = compiled(apply)(x, ids := torch.arange(200).flip(0))
    assert programs
    torch.testing.assert_close(found, apply(x, ids), rtol=1e-6, atol=1e-38, equal_nan=True)


def test_small_work_stays_with_pytorch():
    ours = compiled(neighbour_sum, dynamic=True, options=None)
    assert not assert_matches_eager(neighbour_sum, ours, *graph(edges=100))
    assert assert_matches_eager(neighbour_sum, ours, *graph(edges=1000))
    x, w, source, target = graph()
    torch.testing.assert_close(ours(x, w[:0], source[:0], target[:0]), torch.zeros(30, 20))


@sample
def test_widths_that_keep_changing_stop_compiling():
    ours = compiled(neighbour_sum, dynamic=True)
    ran = [
        assert_matches_eager(neighbour_sum, ours, *graph(width=n)) for n in (17, 2, 40, 1100, 9, 17)
    ]
    assert list(map(bool, ran)) == [True] * 4 + [False, True]


def test_the_log_says_what_was_fused_and_left(caplog):
    def mixed(x, w, source, target):
        return (
            neighbour_sum(x, w, source, target)
            .index_select(1, source[:5] % 20)
            .cumsum(0)
            .take(target)
        )

    with caplog.at_level(logging.INFO, "takeput.backend"), torch.no_grad():
        compiled(mixed)(*graph())
    assert "inference: fused index, mul, index_add, up to index_select" in caplog.messages
    assert "inference: left take, because it has no fused form" in caplog.messages


@pytest.mark.parametrize("options", [{"rows": 1}, {"min_rows": "many"}])
@pytest.mark.quick
def test_bad_options_are_named(options):
    with pytest.raises(Exception, match=rf"ValueError: .*option '?{next(iter(options))}"):
        compiled(neighbour_sum, options=options)(*graph())


@pytest.mark.parametrize(
    "seed",
    [0, *(pytest.param(k, marks=sample if k < 4 else sweep) for k in range(1, 100))],
)
def test_random_graphs_of_operators(seed):
    function, inputs = random_function(seed)
    ours = compiled(function, dynamic=seed % 3 == 2)
    assert assert_matches_eager(function, ours, *inputs(23, 101), tolerance=1e-9)
