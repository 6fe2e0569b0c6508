"""A model's quantised gathers agree with its own runtime, and never widen the table."""

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
import torch
import torch.ao.quantization.fx._decomposed
import tvm
from onnx import helper
from torch.ao import quantization
from torch.nn import functional

import schedules
import takeput
from relay_ops.frontend import from_onnx, from_torch
from relay_ops.pipeline import link, lower
from schedules.kernels import RULES
from tests.support.models import onnx_model
from topi.tir import collect

ROWS, WIDTH = 50, 48
IDS, OFFSETS = torch.tensor([3, 49, 0, 3, 17]), torch.tensor([0, 2, 2])
node, int4, uint4 = helper.make_node, ml_dtypes.int4, ml_dtypes.uint4
sample = lambda *values: pytest.param(*values, marks=pytest.mark.sample)  # noqa: E731
sweep = lambda *values: pytest.param(*values, marks=pytest.mark.sweep)  # noqa: E731


def check(module, inputs, expected, bits, packed=True):
    """`inputs` are arrays, and begin with the ids."""
    target = schedules.resolve_target("llvm")
    scheduled = lower(module, target)
    constants = [x.value.numpy() for x in collect(scheduled["main"], tvm.ir.GenericConst)]
    assert max(x.nbytes for x in constants) == ROWS * WIDTH * bits // 8
    rules = [rule for f in scheduled.functions.values() for rule in f.attrs.get(RULES, ())]
    assert not packed or any("packed rows" in rule for rule in rules)
    main = tvm.relax.VirtualMachine(link(scheduled, target), tvm.cpu())["main"]
    found = main(*map(tvm.runtime.tensor, inputs)).numpy()
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5, strict=True)
    with pytest.raises(IndexError, match="index 99 is out of range"):
        main(*map(tvm.runtime.tensor, (inputs[0] * 0 + 99, *inputs[1:])))


def check_onnx(nodes, constants, bits, packed=True):
    model, ids = (
        onnx_model(nodes, {"ids": ("int64", ["n", 2])}, constants),
        np.int64([[3, -1], [0, 3]]),
    )
    model.ir_version, model.opset_import[0].version = 10, 21
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"ids": ids})
    check(from_onnx(model), [ids], expected, bits, packed)


def random_codes(rng, dtype, shape):
    limits = ml_dtypes.iinfo(dtype)
    return rng.integers(limits.min, limits.max + 1, shape).astype(dtype)


@pytest.mark.parametrize(
    ("dtype", "shape", "options", "gather_axis"),
    [
        (np.int8, (ROWS,), {"axis": 0}, 0),
        (int4, (ROWS, 3), {"block_size": 16}, 0),
        sweep(np.uint8, (), {}, 0),
        sample(np.uint8, (WIDTH,), {}, 0),
        sweep(np.int8, (5, WIDTH), {"axis": 0, "block_size": 10}, 0),
        sample(np.int8, (ROWS,), {"axis": 0}, 1),
    ],
)
def test_onnx_gather_of_dequantize(dtype, shape, options, gather_axis, rng):
    constants = {
        "codes": random_codes(rng, dtype, (ROWS, WIDTH)),
        "scale": np.asarray(rng.random(shape, np.float32), np.float32),
        "zero": np.asarray(random_codes(rng, dtype, shape)),
    }
    nodes = [
        node("DequantizeLinear", list(constants), ["table"], **options),
        node("Gather", ["table", "ids"], ["y"], axis=gather_axis),
    ]
    packed = not gather_axis and shape != (5, WIDTH)
    check_onnx(nodes, constants, ml_dtypes.iinfo(dtype).bits, packed)


@pytest.mark.parametrize(
    ("dtype", "bits", "has_zero"),
    [
        (np.uint8, 4, True),
        sample(np.uint8, 4, False),
        sweep(np.uint8, 8, False),
        sample(int4, 4, False),
        sweep(uint4, 4, False),
        sweep(uint4, 4, True),
    ],
)
def test_onnx_gather_block_quantized(dtype, bits, has_zero, rng):
    per_element = ml_dtypes.iinfo(dtype).bits // bits
    constants = {
        "codes": random_codes(rng, dtype, (ROWS, WIDTH // per_element)),
        "scale": rng.random((ROWS, 3), np.float32),
        "zero": random_codes(rng, dtype, (ROWS, -(-3 // per_element))),
    }
    inputs = ["codes", "ids", "scale", "zero"][: 3 + has_zero]
    options = {"domain": "com.microsoft", "block_size": 16, "bits": bits}
    check_onnx([node("GatherBlockQuantized", inputs, ["y"], **options)], constants, bits)


class Lookup(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, ids, offsets):
        return self.function(ids, offsets)


def check_torch(function, bits, reference=None):
    dynamic = [{0: torch.export.Dim.AUTO}] * 2
    program = torch.export.export(Lookup(function), (IDS, OFFSETS), dynamic_shapes=dynamic)
    inputs = IDS.repeat(2), OFFSETS[:2] * 3
    expected = (reference or function)(*inputs).numpy()
    check(from_torch(program), [x.numpy() for x in inputs], expected, bits)


@pytest.fixture
def floats(rng):
    return torch.from_numpy(rng.random((ROWS, WIDTH), np.float32) - 0.3)


def test_pytorchs_packed_rows(floats):
    rows = torch.ops.quantized.embedding_bag_byte_prepack(floats)
    check_torch(lambda *x: torch.ops.quantized.embedding_bag_byte_rowwise_offsets(rows, *x), 8)


@pytest.mark.sample
def test_pytorchs_packed_4_bit_rows_given_a_fake_kernel(floats):
    rows, name = (
        torch.ops.quantized.embedding_bag_4bit_prepack(floats),
        "embedding_bag_4bit_rowwise_offsets",
    )
    with torch.library._scoped_library("quantized", "FRAGMENT") as library:
        library.impl(
            name, lambda _, ids, offsets: ids.new_empty(offsets.shape[0], WIDTH).float(), "Meta"
        )
        check_torch(lambda *x: getattr(torch.ops.quantized, name)(rows, *x), 4)


@pytest.mark.parametrize("kind", [sample("channel"), sample("group"), sweep("tensor")])
def test_pytorchs_dequantised_embeddings(kind, floats):
    ops, codes, limits = (
        torch.ops.quantized_decomposed,
        (floats * 99).char(),
        (-128, 127, torch.int8),
    )
    scales, zeros = floats[:, :3].clone(), codes[:, :3].clone()
    scale, zero = scales[:, 0].clone(), zeros[:, 0].long()
    table = {
        "channel": lambda: ops.dequantize_per_channel(codes, scale, zero, 0, *limits),
        "group": lambda: ops.dequantize_per_channel_group(
            codes, scales, zeros, *limits, 16, torch.float32
        ),
        "tensor": lambda: ops.dequantize_per_tensor(codes, 0.3, 5, *limits),
    }[kind]
    if kind == "group":
        check_torch(
            lambda ids, offsets: functional.embedding_bag(ids, table(), offsets, padding_idx=3), 8
        )
    else:
        check_torch(lambda ids, _: functional.embedding(ids, table()), 8)


@pytest.mark.sample
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "bits"), [("EmbeddingBag", 8), ("EmbeddingBag", 4), ("Embedding", 8)]
)
def test_pytorchs_quantised_modules(name, bits, floats):
    plain = getattr(torch.nn, name).from_pretrained(floats)
    plain.qconfig = getattr(
        quantization, "float_qparams_weight_only_qconfig" + "_4bit" * (bits == 4)
    )
    theirs = getattr(torch.ao.nn.quantized, name).from_float(plain)
    (ours,), used = takeput.nn.replace_quantized(torch.nn.ModuleList([theirs])), 1 + ("Bag" in name)
    torch.testing.assert_close(*(x(*(IDS, OFFSETS)[:used]) for x in (ours, theirs)))
    check_torch(lambda *x: ours(*x[:used]), bits, lambda *x: theirs(*x[:used]))


@pytest.mark.sample
def test_our_own_table_in_an_exported_model(floats):
    table = takeput.quantize_table(floats, 4, 16)
    check_torch(lambda *x: takeput.embedding_bag(table, *x, "mean"), 4)
