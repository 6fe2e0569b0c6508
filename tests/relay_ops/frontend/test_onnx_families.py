"""Whole models through PyTorch's two ONNX exporters."""

import pytest

from tests.support.families import FAMILIES
from tests.sweeps import families

SAMPLE = {
    ("gat", "traced"),
    ("dlrm", "dynamo"),
    ("detection", "dynamo"),
    ("llama_with_cache", "traced"),
}
# The example's number of graphs becomes a constant, and index_add loses repeated indices.
EXPORTED_WRONGLY = {("global_pools", "traced"), ("schnet", "traced")}


def marked(*pair):
    mark = pytest.mark.sample if pair in SAMPLE else pytest.mark.sweep
    return pair if pair == ("gcn", "traced") else pytest.param(*pair, marks=mark)


@pytest.mark.parametrize(
    ("name", "route"), [marked(x, y) for x in FAMILIES for y in ("dynamo", "traced")]
)
def test_family(name, route):
    expected = families.AS_EXPORTED if (name, route) in EXPORTED_WRONGLY else families.RIGHT
    if (name, route) == ("gat", "dynamo"):
        expected = families.NOT_EXPORTED
    assert families.check(name, route) == expected
