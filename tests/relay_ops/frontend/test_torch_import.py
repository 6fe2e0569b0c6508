import pytest
import torch
from torch.nn import functional

import takeput
from examples import dlrm, graphsage


def assigned(x, key, value):
    y = x.clone()
    y[key] = value
    return y + x


def bags(x, i, *offsets, **options):
    return functional.embedding_bag(i, x, torch.tensor(offsets), **options)


def spread(i):
    return i[:, None].expand(-1, 4)


# Each takes x (n, 4), i (m,) and v (m, 4), and is one model of several outputs.
FAMILIES = {
    "reads": lambda x, i, v: (
        x.take(i),
        x.T.take(i),
        x[i],
        x[i, -1],
        x[:, torch.tensor([3, -4])],
        x[:, -1],
        x[1::2, 1:-1],
        x[-2:],
        x.index_select(0, i),
        x.gather(0, spread(i)),
        v[:3].take_along_dim(i[:3, None] % 3, 0),
        functional.embedding(spread(i), x),
    ),
    "masks": lambda x, i, v: (
        x[x[:, 0] > 0] * 2,
        x.masked_select(x[:1] > 0),
        assigned(x, x > 0, 7),
    ),
    "assignments": lambda x, i, v: (
        assigned(x, slice(None, None, 2), 5.0),
        assigned(x, (slice(None), -1), x[:, 0]),
        assigned(x, (slice(1, 3), slice(None, 2)), v[0, :2]),
        assigned(x, i, v[0]),
        x.index_put((i,), v, accumulate=True),
        x.put(i, v[:, 0], accumulate=True),
    ),
    "index family": lambda x, i, v: (
        x.index_add(0, i, v, alpha=2),
        x.index_copy(0, i[:1], v[:1]),
        x.index_fill(0, i, -1),
        x.index_fill(0, i, v[0, 0]),
        x.index_reduce(0, i, v, "prod"),
        x.index_reduce(0, i, v, "mean", include_self=False),
    ),
    "scatters": lambda x, i, v: (
        x.scatter(0, spread(i)[:1], v),
        x.scatter(0, spread(i), 3),
        x.scatter(0, spread(i), 2, reduce="multiply"),
        x.scatter_add(0, spread(i), v),
        x.scatter_reduce(0, spread(i), v, "amax", include_self=False),
        x.scatter_reduce(0, spread(i), v, "mean"),
    ),
    "bags": lambda x, i, v: (
        bags(x, i, 0, 2, 2, mode="max"),
        bags(x, i, 0, 1, mode="sum", per_sample_weights=v[:, 0]),
        bags(x, i[:3], 0, 1, 3, include_last_offset=True),
        # PyTorch fixes the length of a table that has padding.
        bags(x[:5], i % 5, 0, 1, mode="mean", padding_idx=1),
        bags(x[:5], i % 5, 0, 1, mode="max", padding_idx=-4),
        functional.embedding_bag(spread(i), x),
    ),
}


class Call(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, i, v):
        return self.function(x, i, v)


def inputs(rows, count):
    torch.manual_seed(rows)
    indices = torch.randint(rows, (count,))
    indices[0] = 1
    return torch.randn(rows, 4), indices, torch.randn(count, 4)


def exported(function):
    dynamic = {0: torch.export.Dim.AUTO}
    return torch.export.export(Call(function), inputs(6, 9), dynamic_shapes=(dynamic,) * 3)


@pytest.mark.thinned("sample")
@pytest.mark.parametrize("family", FAMILIES)
def test_matches_pytorch_at_other_lengths(family):
    model = takeput.compile(exported(FAMILIES[family]))
    for sizes in ((6, 9), (11, 5)):
        torch.testing.assert_close(model(*inputs(*sizes)), FAMILIES[family](*inputs(*sizes)))


def test_indices_are_checked():
    x, i, v = inputs(6, 9)
    with pytest.raises(IndexError, match="index_add: index 7 is out of range"):
        takeput.compile(exported(lambda x, i, v: x.index_add(0, i, v)))(x, i + 6, v)


@pytest.mark.thinned("sample")
@pytest.mark.parametrize(("example", "sizes"), [(graphsage, (500, 4000)), (dlrm, (300, 50))])
def test_example_models(example, sizes):
    compiled, reference, arrays = example.prepare(*sizes)
    torch.testing.assert_close(compiled(*arrays), reference(*arrays), rtol=1e-4, atol=1e-4)


@pytest.mark.quick
def test_a_write_to_an_input_is_refused_by_name():
    with pytest.raises(NotImplementedError, match="writes in place to x"):
        takeput.compile(exported(lambda x, i, v: x.index_add_(0, i, v) * 2))


def test_further_training_leaves_a_compiled_model_alone():
    layer, ids = torch.nn.Embedding(3, 16), torch.tensor([0, 2])
    compiled, expected = takeput.compile(torch.export.export(layer, (ids,))), layer(ids).detach()
    layer.weight.data.zero_()
    torch.testing.assert_close(compiled(ids), expected)


@pytest.mark.parametrize("aligned", [True, False])
def test_torchvisions_roi_align(aligned):
    """On a ramp, a box's mean is the value at its centre. torchvision itself is not needed."""
    library = torch.library.Library("torchvision", "FRAGMENT")
    if not hasattr(torch.ops.torchvision, "roi_align"):
        library.define(
            "roi_align(Tensor input, Tensor rois, float spatial_scale, SymInt pooled_height, "
            "SymInt pooled_width, int sampling_ratio, bool aligned) -> Tensor"
        )
        library.impl("roi_align", lambda a, rois, *_: a.new_empty(len(rois), 1, 1, 1), "Meta")

    class Pool(torch.nn.Module):
        def forward(self, a, rois):
            return torch.ops.torchvision.roi_align(a, rois, 0.5, 1, 1, 2, aligned)

    ramps, rois = torch.arange(128.0).reshape(2, 1, 8, 8), torch.tensor([[1.0, 2, 4, 10, 8]])
    model = takeput.compile(torch.export.export(Pool(), (ramps, rois)))
    assert model(ramps, rois).item() == 64 + 9 * (3 - 0.5 * aligned)
    with pytest.raises(IndexError):
        model(ramps, rois + 1)
