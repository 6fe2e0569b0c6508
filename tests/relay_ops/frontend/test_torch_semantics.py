"""An exported program gives PyTorch's answer, or is refused by name."""

import io
import random

import numpy as np
import pytest
import torch
from torch.export import Dim
from torch.nn import functional
from tvm import relax

import takeput
from relay_ops import _signature
from relay_ops.frontend import from_torch
from tests.support import families
from tests.sweeps import torch_opinfo
from tests.takeput.pytorch import test_pytorch

NAN, INF = float("nan"), float("inf")


class Call(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def exported(function, *inputs, shapes=None):
    """With a dynamic first axis, unless `shapes` says otherwise."""
    first = [{0: Dim.AUTO} if getattr(x, "ndim", 0) else None for x in inputs]
    return torch.export.export(Call(function), inputs, dynamic_shapes=(tuple(shapes or first),))


def compiled(function, *inputs, shapes=None):
    return takeput.compile(exported(function, *inputs, shapes=shapes))


def agrees(function, example, *others, shapes=None, **tolerances):
    model = compiled(function, *example, shapes=shapes)
    for inputs in (example, *others):
        torch.testing.assert_close(model(*inputs), function(*inputs), equal_nan=True, **tolerances)
    return model


def rows(count, width=3):
    return torch.randn(count, width, generator=torch.Generator().manual_seed(count))


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    return torch.export.load(file)


# Types and values


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.sample)]
)
def test_a_number_meets_16_bit_floats_as_in_eager_mode(dtype):
    def function(t, i, number, large):
        x = t[i]
        return (
            *(
                (x + 0.3) * 2,
                x - 0.3,
                0.3 - x,
                x + number,
                x.add(x, alpha=0.3),
                x % 0.3,
                x * 0.3 + x,
            ),
            *(x * 0.3, x / 0.3, x * number, number * x, number / x, x / large, x * 2**-12 * large),
        )

    table = rows(64, 32).to(dtype).index_fill(0, torch.tensor([0]), -0.3)
    inputs = table, torch.arange(64), torch.tensor(0.3), torch.tensor(65536.0)
    assert not agrees(function, inputs, rtol=0, atol=0)(*inputs)[0][0].any()


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_buffer(layout):
    class Layer(torch.nn.Module):
        def __init__(self, nodes, ends):
            super().__init__()
            entries = torch.sparse_coo_tensor(ends, torch.tensor([1.0, 2, 3, 4]), (nodes, nodes))
            self.register_buffer("edges", entries.to_sparse(layout=layout))

        def forward(self, x):
            return self.edges @ x, torch.sparse.addmm(x, self.edges, x, alpha=2), x.T @ self.edges

    ends = [[3, 0, 3, 3], [1, 2, 0, 1]]
    for nodes in 4, 300_000:  # the larger would take 360 GB as a dense matrix
        layer, x = Layer(nodes, ends), rows(nodes)
        model = takeput.compile(torch.export.export(layer, (x,)))
        torch.testing.assert_close(model(x), layer(x))
    x[3] = INF  # which no entry reads
    assert model(x)[0].isfinite().all()
    x[3], x[1] = 0, INF  # nor this, from the other side
    assert model(x)[2].isfinite().all()


def test_bfloat16_products_orders_and_nans():
    def model(x, w, odd):
        return x @ w, x.sort(0).values, (x > 0).cumsum(0), odd.bfloat16(), odd.bfloat16().amin()

    odd = torch.tensor([-1, 0x7F800001, 0], dtype=torch.int32).view(torch.float32)
    agrees(model, (rows(5).bfloat16(), rows(3).bfloat16(), odd))


def test_type_promotion():
    def model(pixels, x, i, mask):
        half = x.half()
        return (
            *(pixels / 255.0, pixels + 100, pixels - 1 > 200, (pixels * 3).long(), pixels + i),
            *(x + i * 0.5, i / 4, i < 0.5, i // 4, i % -3, i.exp(), i.log(), i**3, 2 ** i.abs()),
            *(mask * 0.5, mask + mask, mask.sum(), ~mask, torch.where(mask, i, 0.5)),
            *(torch.add(x, x, alpha=3), x / x.shape[0], half * x.double()[0], half * 1e5 == INF),
        )

    pixels, mask = torch.tensor([0, 100, 200], dtype=torch.uint8), torch.tensor([True, False, True])
    agrees(model, (pixels, torch.tensor([0.5, -1.5, 2]), torch.tensor([0, -7, 9]), mask))


def test_constants_are_not_simplified_away():
    x = torch.tensor([49.0, NAN, INF, -1])
    agrees(lambda x: (x * 0, x / 0, (x / 49).floor()), (x,), rtol=0, atol=0)


@pytest.mark.sample
def test_nan_and_infinity():
    def model(x):
        y = x.flip(1)
        return (
            *(x != x, ~(x < y), x != 1, x.bool(), x.relu(), x.clamp(-1, 1), x.maximum(y)),
            *(x.amax(1), *x.min(1), x.argmax(1), x.sort(stable=True).indices, x % y, x // y),
        )

    agrees(model, (torch.tensor([[1, NAN, -2], [-INF, -INF, -INF], [INF, 0, -0.0], [3, 3, 2]]),))


@pytest.mark.sample
def test_integer_division_by_zero_raises():
    least = torch.tensor([-(2**63), 7])
    model = agrees(lambda a, b: (a // b, a % b), (least, torch.tensor([3, -2])))
    assert model(least, torch.tensor([-1, -1]))[1].tolist() == [0, 0]
    with pytest.raises(ValueError, match="division by zero"):
        model(least, torch.tensor([1, 0]))


def test_long_sums_keep_their_digits():
    def model(ones, a, i):
        return ones.cumsum(0)[-1], a[i].mean(0)

    ones, a = torch.ones(600, dtype=torch.bfloat16), torch.full((2, 2), 0.1)
    many = torch.zeros(10**7, dtype=torch.int32)
    total, mean = compiled(model, ones, a, many[:5].clone())(ones, a, many)
    assert total == 600
    torch.testing.assert_close(mean, a[0])


def test_nearest_interpolation_picks_pytorchs_pixels():
    images = torch.arange(2 * 49.0).reshape(2, 1, 7, 7)
    agrees(lambda x: functional.interpolate(x, (13, 13)), (images,), rtol=0, atol=0)


def test_padding_is_left_out_of_a_bag_even_with_a_nan_weight():
    def model(table, i, weights):
        options = {"mode": "sum", "per_sample_weights": weights, "padding_idx": 1}
        return functional.embedding_bag(i, table, torch.tensor([0, 2]), **options)

    table, weights = rows(4), torch.tensor([2, NAN, 3])
    bags = agrees(model, (table, torch.tensor([0, 1, 2]), weights))
    with pytest.raises(IndexError, match="index 4 is out of range"):
        bags(table, torch.tensor([0, 1, 4]), weights)


def test_shapes_and_numbers():
    def model(x, i):
        count = x.shape[0]
        return (
            x[:, None].expand(-1, 3, -1)[(..., *torch.tril_indices(3, 3, -1))],
            torch.cat([x, torch.empty(0)]),
            x[:, 0].gather(0, i[0]),
            x.scatter(0, i[:, None], count),
            torch.arange(1, count, 0.5),
            functional.pad(x, (1, -1, 0, count)),
        )

    agrees(model, (rows(4), torch.tensor([1, 3])), (rows(7), torch.tensor([6, 0, 2])))


# Lengths that depend on data


def test_masks():
    def model(x, source):
        best, where = x.max(-1)
        keep, small = best > 0.5, torch.nonzero(x[:, 0] < 0.5).view(-1)
        added, assigned = x.clone(), x.clone()
        added[keep] += 1
        assigned[keep] = x[keep].flip(1)
        return (
            *(best[keep], where[keep], added, assigned, *torch.where(where[:, None] == 1)),
            x[:, 1].scatter_add(0, small, x[:, 2][small]),
            x.masked_scatter(x > 0, source),
            x.repeat_interleave(where, 0),
        )

    source = torch.arange(40.0)
    masks = agrees(model, (rows(5), source), (rows(9), source), (-rows(3).abs(), source))
    with pytest.raises(ValueError, match="mask selects 6 elements, but the source has 2"):
        masks(torch.ones(2, 3), source[:2])


def test_self_loops():
    def model(x, e):
        loops = torch.arange(x.shape[0]).repeat(2, 1)
        return x[torch.cat([e[:, e[0] != e[1]], loops], 1)[0]]

    edges = torch.tensor([[0, 1, 2, 2], [1, 1, 0, 2]])
    shapes = [{0: Dim.AUTO}, {1: Dim.AUTO}]
    agrees(model, (rows(3), edges), (rows(5), edges[:, 1:2]), shapes=shapes)


def test_item():
    def model(x, n, scale):
        return x[: n.item()], x * scale.item(), x + n.item() // 2

    def inputs(n, scale):
        return rows(4), torch.tensor(n), torch.tensor(scale)

    agrees(model, inputs(2, 1.5), inputs(-1, -0.0), inputs(9, NAN), inputs(0, -3.0))


def test_the_programs_assertions_hold():
    def model(x, n):
        torch._check(n.item() <= 3)
        return x * n

    checked = agrees(model, (rows(2), torch.tensor(3)))
    with pytest.raises(ValueError, match="<= 3"):
        checked(rows(2), torch.tensor(4))


@pytest.mark.sample
def test_only_the_branch_taken_runs():
    def model(x, i):
        return torch.cond(i.max() < 4, lambda: x[i], lambda: x[i % 2] * 2)

    shapes = [None, {0: Dim.AUTO}]
    agrees(
        model, (rows(4), torch.tensor([3, 0])), (rows(4), torch.tensor([9, 0, 1])), shapes=shapes
    )


# Guards


def test_a_dynamic_length_may_be_one_or_zero():
    agrees(lambda x: (x * 2, x.softmax(0), x.sum(0)), (rows(4),), (rows(1),), (rows(0),))


@pytest.mark.parametrize(
    "function",
    [lambda x: x[:2], lambda x: x[-4:].sum(0), lambda x: x.sum(1, keepdim=True).squeeze()],
)
def test_one_row_does_not_stand_in_for_several(function):
    model = agrees(function, (rows(6),), (rows(9),))
    with pytest.raises(ValueError, match=r"relies on 2|exported for|another rank"):
        model(rows(1))


def test_a_length_of_one_does_not_broadcast_against_a_masks_count():
    model = agrees(lambda x, y: x[x > 0] + y[y > 0], (torch.ones(3), torch.ones(3)))
    with pytest.raises(ValueError, match=r"node .* at test_torch_semantics.py"):
        model(torch.ones(3), torch.tensor([1.0, 0, 0]))


@pytest.mark.parametrize("prepare", [lambda program: program, reloaded])
def test_guards_are_enforced(prepare):
    def function(x):
        return x + 1 if x.shape[0] % 3 == 0 else x

    model = takeput.compile(prepare(exported(function, rows(6))))
    torch.testing.assert_close(model(rows(9)), rows(9) + 1)
    with pytest.raises(ValueError, match=r"exported for .* % 3\)* == 0; .*shape\[0\] is 7"):
        model(rows(7))


def test_ranges_and_derived_lengths_are_enforced():
    n = Dim("n", min=3, max=8)
    shapes = [{0: 2 * n + 1}, {0: n + 2}]
    model = agrees(lambda x, y: x[::2] + y[1:], (rows(9), rows(6)), shapes=shapes)
    assert model(rows(17), rows(10)).shape == (9, 3)
    for lengths in (19, 11), (5, 4), (10, 6), (9, 7):
        with pytest.raises(ValueError, match=r"exported for|must be"):
            model(*map(rows, lengths))


def test_python_numbers_as_arguments():
    def function(x, fixed, free):
        return x[:free] * fixed

    shapes = [None, None, Dim.DYNAMIC]
    model = agrees(function, (rows(6), 3, 4), (rows(6), 3, 5), shapes=shapes)
    with pytest.raises(ValueError, match="exported for the value 3 alone"):
        model(rows(6), 2, 4)


@pytest.mark.parametrize("function", [lambda x, i: x.expand(4, 3)[i], lambda x, i: x[:1][i]])
def test_an_index_into_a_broadcast_axis_is_checked(function):
    model = compiled(function, rows(1), torch.tensor([0, 0]))
    with pytest.raises(IndexError, match="index 99 is out of range"):
        model(rows(1), torch.tensor([0, 99]))


NEGATIVE_INDICES = {
    "embedding": lambda x, i: functional.embedding(i, x),
    "bag": lambda x, i: functional.embedding_bag(i[None], x),
    "index_select": lambda x, i: x.index_select(0, i),
    "gather": lambda x, i: x.gather(0, i[:, None]),
    "scatter": lambda x, i: x.scatter(0, i[:, None], 1.0),
    "scatter_reduce": lambda x, i: x.scatter_reduce(0, i[:, None], x, "amax"),
    "index_add": lambda x, i: x.index_add(0, i, x[:2]),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:2]),
    "index_reduce": lambda x, i: x.index_reduce(0, i, x[:2], "prod"),
    "one_hot": lambda x, i: functional.one_hot(i, 3),
    "nll_loss": lambda x, i: functional.nll_loss(x[:2], i, x[0].abs()),
    "ignored by nll_loss": lambda x, i: functional.nll_loss(x[:2], i, x[0].abs(), ignore_index=-1),
    "multi_margin_loss": lambda x, i: functional.multi_margin_loss(x[:2], i),
    "max_unpool": lambda x, i: functional.max_unpool1d(x[None, :1, :2], i[None, None], 2),
    "multilabel": lambda x, i: functional.multilabel_margin_loss(x[0, :2], i),
    "subscript": lambda x, i: x[i],
    "index_put": lambda x, i: x.index_put((i,), x[:2]),
    "index_fill": lambda x, i: x.index_fill(0, i, 1.0),
    "take": lambda x, i: x.take(i),
    "put": lambda x, i: x.put(i, x[0, :2]),
    "take_along_dim": lambda x, i: x.take_along_dim(i[:, None], 0),
    "flat take_along_dim": lambda x, i: x.take_along_dim(i),
}


@pytest.mark.parametrize(
    "name",
    [
        x
        if x in ("embedding", "subscript", "nll_loss")
        else pytest.param(x, marks=pytest.mark.sample)
        for x in NEGATIVE_INDICES
    ],
)
def test_an_index_is_refused_wherever_pytorch_refuses_it(name):
    function = NEGATIVE_INDICES[name]
    model = agrees(function, (rows(3), torch.tensor([1, 0])), shapes=[None, None])
    for index in [-1] if name == "take_along_dim" else [-1, -99, 99]:  # PyTorch wraps any there
        inputs = rows(3), torch.tensor([index, 0])
        try:
            expected = function(*inputs)
        except (IndexError, RuntimeError):
            refusal = (
                (ValueError, "must")
                if name == "one_hot"
                else (IndexError, f"index {index} is out of")
            )
            with pytest.raises(refusal[0], match=refusal[1]):
                model(*inputs)
        else:
            torch.testing.assert_close(model(*inputs), expected)


@pytest.mark.parametrize("is_imported", [False, True])
def test_without_checks_a_negative_index_counts_from_the_end(is_imported):
    program = exported(NEGATIVE_INDICES["embedding"], rows(3), torch.tensor([1, 0]))
    model = takeput.compile(from_torch(program) if is_imported else program, check_indices=False)
    torch.testing.assert_close(model(rows(3), torch.tensor([-1, 0])), rows(3)[[2, 0]])


# Refusals


@pytest.mark.quick
def test_everything_unsupported_is_listed_at_once_with_its_source():
    class Model(torch.nn.Module):
        def forward(self, x):
            y = x.lgamma()
            return y.digamma() + torch.rand_like(x)

    with pytest.raises(NotImplementedError) as error:
        from_torch(torch.export.export(Model(), (rows(2),)))
    message, line = str(error.value), Model.forward.__code__.co_firstlineno + 1
    assert "\n" not in message
    assert f"node lgamma (aten.lgamma.default) at test_torch_semantics.py:{line}:" in message
    assert "aten.digamma" in message and "aten.rand" in message


@pytest.mark.quick
def test_an_argument_that_would_be_ignored_is_refused():
    def function(x):
        return torch.searchsorted(x, x, sorter=x.argsort())

    with pytest.raises(NotImplementedError, match="argument sorter"):
        from_torch(exported(function, rows(2)))


@pytest.mark.parametrize("wrong", [lambda a: relax.op.astype(a, "float64"), relax.op.permute_dims])
@pytest.mark.quick
def test_a_converter_that_disagrees_with_pytorchs_record_is_refused(wrong, monkeypatch):
    from relay_ops.frontend._torch._registry import CONVERTERS

    monkeypatch.setitem(CONVERTERS, "aten.neg.default", lambda context, a: context.emit(wrong(a)))
    with pytest.raises(NotImplementedError, match=r"aten.neg.* PyTorch gives float32 \(2, 3\)"):
        from_torch(exported(torch.neg, rows(2), shapes=[None]))


# Signature


class Cache(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.ones(1, 1, 4, 3))
        self.register_buffer("steps", torch.tensor(0), persistent=False)

    def forward(self, position, value):
        self.rows.index_copy_(2, position, value)
        self.steps += 1
        return {"total": self.rows.sum(2), "steps": self.steps * 1}


def test_written_buffers_are_kept_between_calls():
    cache, value = Cache(), rows(1)[None, None]
    model = takeput.compile(torch.export.export(cache, (torch.tensor([2]), value)))
    assert model.output_names == ("total", "steps")
    for position in torch.tensor([[2], [0]]):
        torch.testing.assert_close(model(position, value), tuple(cache(position, value).values()))


# Our own operators


def test_our_operators_with_dynamic_lengths():
    def model(x, i):
        count = x.shape[0]
        return (
            takeput.index(x, np.s_[i, 1:]),
            takeput.index(x, x[:, 0] > 0),
            takeput.index_add(x, 0, i, takeput.take(x, i, 0), 2, deterministic=True),
            takeput.gather_reduce(x, i, i.flip(0), count, "max"),
        )

    example = rows(5), torch.tensor([0, 3, 3])
    agrees(model, example, (rows(8), torch.tensor([7, 1, 1, 0])))
    assert from_torch(exported(model, *example))["main"].attrs[_signature.DETERMINISTIC]


@pytest.mark.sample
def test_each_of_our_operators():
    calls = [test_pytorch.prepared(case, torch.float32) for case in test_pytorch.CASES]
    groups = [[x.detach() for x in tensors] for _, tensors in calls]

    def model(groups):
        return tuple(call(*group) for (call, _), group in zip(calls, groups, strict=True))

    together = takeput.compile(torch.export.export(Call(model), (groups,)))
    torch.testing.assert_close(together(*(x for group in groups for x in group)), model(groups))


# Breadth


@pytest.mark.sample
def test_layers():
    nn = torch.nn
    torch.manual_seed(0)
    layers = nn.ModuleList(
        [
            nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.MaxPool2d(2)),
            nn.Sequential(nn.ConvTranspose2d(2, 4, 3, 2, groups=2), nn.AvgPool2d(3, 2, 1, True)),
            nn.Sequential(nn.GroupNorm(1, 2), nn.Dropout(), nn.PReLU(), nn.AdaptiveAvgPool2d(1)),
            nn.Sequential(nn.Flatten(2), nn.TransformerEncoderLayer(36, 2, 8, batch_first=True)),
            nn.Sequential(nn.Flatten(2), nn.LSTM(36, 3, batch_first=True)),
        ]
    ).eval()

    def model(x):
        *images, (steps, _) = (layer(x) for layer in layers)
        resized = functional.interpolate(x, (4, 9), mode="bilinear", antialias=True)
        return *images, steps, resized

    module = Call(model)
    module.layers = layers.requires_grad_(False)
    lengths = (({0: Dim.AUTO},),)
    program = torch.export.export(module, (torch.randn(3, 2, 6, 6),), dynamic_shapes=lengths)
    x = torch.randn(3, 2, 6, 6)
    torch.testing.assert_close(takeput.compile(program)(x), model(x), rtol=1e-4, atol=1e-4)


@pytest.mark.sample
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("variant", ["float32", "int64"])
def test_a_sample_of_opinfo(variant):
    names = random.Random(variant).sample(sorted(torch_opinfo.entries()), 20)
    judged = [(case.label, *rest) for case, *rest in torch_opinfo.sweep(names, variant, 1)]
    assert [x for x in judged if x[1] == "wrong"] == []
    assert sum(x[1] == "right" for x in judged) >= 5


@pytest.mark.sample
@pytest.mark.filterwarnings("ignore")
def test_dynamic_lengths_that_once_compiled_for_ever_or_overflowed():
    names = "conv_transpose2d", "interpolate.linear", "interpolate.bicubic", "conv2d"
    judged = torch_opinfo.sweep([f"nn.functional.{x}" for x in names], "dynamic", 1)
    assert [outcome for _, outcome, _ in judged] == ["right"] * 4


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("variant", torch_opinfo.VARIANTS)
def test_opinfo(variant):
    judged = torch_opinfo.sweep(torch_opinfo.entries(), variant, 2)
    assert [(case.label, why) for case, outcome, why in judged if outcome == "wrong"] == []


@pytest.mark.parametrize(
    "name",
    [x if x == "gcn" else pytest.param(x, marks=pytest.mark.sample) for x in families.FAMILIES],
)
def test_family(name):
    family = families.build(name)
    model = takeput.compile(family.exported())
    for inputs in map(family.inputs, (1, 2)):
        results = model(*inputs)
        results = results if isinstance(results, tuple) else (results,)
        torch.testing.assert_close(results, family.expected(inputs), rtol=1e-4, atol=1e-4)
