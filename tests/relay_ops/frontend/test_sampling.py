"""`grid_sample`, from both importers."""

import itertools

import numpy as np
import onnxruntime
import pytest
import torch
from onnx.parser import parse_model
from torch.nn import functional

import takeput
from tests.relay_ops.frontend.test_torch_semantics import agrees

MARKS = {
    ("bilinear", "zeros", False): (),
    ("nearest", "border", True): pytest.mark.sample,
    ("bicubic", "reflection", False): pytest.mark.sample,
}
SETTINGS = [
    pytest.param(*x, marks=MARKS.get(x, pytest.mark.sweep))
    for x in itertools.product(
        ["bilinear", "nearest", "bicubic"], ["zeros", "border", "reflection"], [False, True]
    )
]


def inputs(*sizes, points=40):
    """Pixels of which one is infinite, and points up to several images away."""
    generator = torch.Generator().manual_seed(sum(sizes))
    image = torch.randn(2, 3, *sizes, generator=generator)
    image[0, 0, ..., 0, 0] = torch.inf if min(sizes) > 4 else 0
    grid = torch.randn(2, *[points] * len(sizes), len(sizes), generator=generator)
    return image, grid**3


def assert_close(found, expected):
    """Whether an infinity turns into NaN depends on the order of the products."""
    found, expected = (np.where(np.isfinite(x), x, np.nan) for x in (found, expected))
    np.testing.assert_allclose(found, expected, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize(("mode", "padding", "aligned"), SETTINGS)
def test_as_pytorch_and_onnx_runtime(mode, padding, aligned):
    options = f'mode="{mode}", padding_mode="{padding}", align_corners={int(aligned)}'
    model = parse_model(f"""<ir_version: 10, opset_import: ["": 16]>
        model (float[n, 3, h, w] x, float[n, a, b, 2] grid) => (y) {{
            y = GridSample<{options}>(x, grid) }}""")
    run, session = takeput.compile(model), onnxruntime.InferenceSession(model.SerializeToString())
    assert any("gather" in x.rules for x in run.manifest.indexing_kernels)
    for sizes, points in ((9, 14), 200), ((1, 3), 9), ((2, 1), 9):
        image, grid = inputs(*sizes, points=points)
        found = run(image.numpy(), grid.numpy())
        assert_close(found, functional.grid_sample(image, grid, mode, padding, aligned).numpy())
        if min(sizes) > 1:
            assert_close(found, session.run(None, {"x": image.numpy(), "grid": grid.numpy()})[0])


@pytest.mark.parametrize("sizes", [(4, 5), (3, 2, 5)])
@pytest.mark.sample
def test_from_pytorch(sizes):
    def function(image, grid):
        nearest = functional.grid_sample(image, grid, "nearest", "reflection", True)
        return functional.grid_sample(image, grid, align_corners=False), nearest

    image, grid = inputs(*sizes, points=9)
    ties = (grid * 12).round() / 4  # halfway between pixels, on the axes of 3 and 5
    model = agrees(function, (image, grid), rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(model(image, ties), function(image, ties), rtol=1e-3, atol=1e-3)
    for wild in torch.nan, torch.inf, -1e30:
        assert not model(image, torch.full_like(grid, wild))[0].nan_to_num().any()
