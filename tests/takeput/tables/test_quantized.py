import os
import pickle
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy
import torch

import takeput
from tests.support import backends
from tests.support.processes import ROOT

A = np.array
SAVED = ROOT / "tests/saved" / "table-format-1.safetensors"
sample = lambda *values: pytest.param(*values, marks=pytest.mark.sample)  # noqa: E731
sweep = lambda *values: pytest.param(*values, marks=pytest.mark.sweep)  # noqa: E731


def on_grid(rng, rows, width, bits, block):
    """Numbers that quantising keeps exactly: a block spans all levels, a power of two apart."""
    top, blocks = (1 << bits) - 1, np.arange(width) // (block or width)
    levels = rng.integers(0, top + 1, (rows, width))
    starts = np.flatnonzero(np.diff(blocks, prepend=-1))
    levels[:, np.append(starts[1:], width) - 1], levels[:, starts] = top, 0
    scales, offsets = 2.0 ** rng.integers(-2, 2, (rows, width)), rng.integers(-9, 9, (rows, width))
    return (levels * scales[:, blocks] + offsets[:, blocks]).astype(np.float32)


@pytest.mark.parametrize(
    ("name", "bits", "width", "block"),
    [
        ("llvm-large", 8, 31, None),
        ("llvm-large", 4, 63, 32),
        sample("cuda-scrambled", 4, 21, 6),
        sweep("cuda-forward", 8, 32, 16),
        sample("llvm", 4, 531, None),
        sweep("llvm", 8, 300, 24),
        sweep("llvm", 4, 23, 5),
        sweep("llvm", 4, 12, 2),
        sweep("llvm", 4, 1, None),
    ],
)
def test_rows_and_bags_are_exact_on_the_grid(name, bits, width, block, rng, monkeypatch):
    backends.use(name, monkeypatch)
    array = on_grid(rng, 50, width, bits, block)
    table, ids = takeput.quantize_table(array, bits, block), rng.integers(-50, 50, 90)
    np.testing.assert_array_equal(takeput.take(table, ids, 0), array[ids], strict=True)
    offsets, weights = A([0, 0, 3, 70]), rng.integers(-3, 3, 90).astype(np.float32)
    parts = np.split(array[ids] * weights[:, None], offsets[1:])
    np.testing.assert_array_equal(
        takeput.embedding_bag(table, ids, offsets, weights=weights),
        A([part.sum(0) for part in parts]),
        strict=True,
    )
    ids[40] = 50
    with pytest.raises(IndexError, match="index 50 is out of range for axis 0 of length 50"):
        takeput.take(table, ids, 0)
    with pytest.raises(IndexError, match="index 50 is out of range for axis 0 of length 50"):
        takeput.embedding_bag(table, ids, offsets, weights=weights)


@pytest.mark.parametrize(
    ("reduce", "mode"), [sample("mean", "skip"), sample("max", "fill"), sweep("sum", "wrap")]
)
def test_modes_and_padding_mean_what_they_do_on_floats(reduce, mode, rng):
    array, ids = on_grid(rng, 5, 18, 4, None), rng.integers(-7, 7, 40)
    table, offsets = takeput.quantize_table(array, 4), [0, 0, 1, 9, 38]
    options = {"reduce": reduce, "mode": mode, "padding_idx": 2, "include_last_offset": True}
    np.testing.assert_array_equal(
        *(takeput.embedding_bag(x, ids, offsets, **options) for x in (table, array))
    )
    np.testing.assert_array_equal(
        *(takeput.take(x, ids.reshape(4, 10), 0, mode, fill_value=7) for x in (table, array))
    )


def test_tensors_give_tensors_and_agree_with_pytorchs_8_bit_bag(rng):
    weight, ids = torch.from_numpy(rng.normal(size=(40, 31))).float(), torch.arange(40).flip(0)
    offsets, weights = torch.tensor([0, 7, 7, 30]), torch.linspace(-1, 1, 40)
    packed = torch.ops.quantized.embedding_bag_byte_prepack(weight)
    torch.testing.assert_close(
        takeput.embedding_bag(takeput.quantize_table(weight), ids, offsets, weights=weights),
        torch.ops.quantized.embedding_bag_byte_rowwise_offsets(
            packed, ids, offsets, per_sample_weights=weights
        ),
    )


@pytest.mark.parametrize(("bits", "block", "row_bytes"), [(8, None, 40), (4, 16, 32)])
def test_the_error_is_half_a_step(bits, block, row_bytes, rng):
    array = rng.normal(size=(30, 31)) * 10.0 ** rng.integers(-30, 30, (30, 1))
    array[3] = 2.5
    table = takeput.quantize_table(array, bits, block)
    assert (table.shape, table.nbytes) == ((30, 31), 30 * row_bytes)
    for part in np.split(np.stack([array, table.dequantize()]), [block] if block else [], 2):
        step = np.ptp(part[0], 1) / (2**bits - 1)
        assert (abs(part[0] - part[1]).max(1) <= 0.501 * step).all()


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([0, np.nan], "holds a NaN in column 1"),
        ([-np.inf, 0], "holds an infinity in column 0"),
        ([-3e38, 3e38], "spans .* too much for float32"),
        ([1e39, 1e39], "spans .* too much for float32"),
    ],
)
def test_a_row_that_cannot_be_quantised_is_named(row, message, tmp_path):
    array, path = np.zeros((200_000, 2)), tmp_path / "table"
    array[150_001] = row
    path.write_text("before")
    with pytest.raises(ValueError, match=f"row 150001 {message}"):
        takeput.quantize_table(array, path=path)
    assert [x.read_text() for x in tmp_path.iterdir()] == ["before"]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((np.ones(3),), ValueError, "rank 2"),
        ((np.ones((3, 0)),), ValueError, "a row must have one or more columns"),
        ((np.ones((3, 2), complex),), TypeError, "real numbers"),
        ((np.ones((3, 2)), 2), ValueError, "bits must be 8 or 4"),
        ((np.ones((3, 2)), 8, 0), ValueError, "block must have one or more columns"),
    ],
)
def test_refusals(arguments, error, message):
    with pytest.raises(error, match=message):
        takeput.quantize_table(*arguments)


def test_only_rows_can_be_taken():
    with pytest.raises(ValueError, match="pass axis=0"):
        takeput.take(takeput.load_table(SAVED), [0])


def test_a_mapped_table_is_quantised_and_loaded_in_bounded_memory(tmp_path):
    source = np.memmap(tmp_path / "floats", np.float32, "w+", shape=(300_000, 63))
    source[-1] = np.arange(63) % 16
    tracemalloc.start()
    table = takeput.quantize_table(source, 4, 32, path=tmp_path / "table")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 5e6 < table.nbytes / 2
    np.testing.assert_array_equal(takeput.take(table, [0, -1], 0), source[[0, -1]])


def test_the_saved_format_keeps_loading_and_is_safetensors(tmp_path):
    table, path = takeput.load_table(SAVED), tmp_path / "again"
    expected = A([[0, 15, 1, -2, 28], [0.5, 8, 3, 7, 7]], np.float32)
    assert (table.shape, table.bits, table.block) == ((2, 5), 4, 3)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(table)).dequantize(), expected)
    takeput.quantize_table(expected, 4, 3).save(path)
    np.testing.assert_array_equal(*(safetensors.numpy.load_file(x)["rows"] for x in (path, SAVED)))
    takeput.quantize_table(expected[:0], 4, 3).save(path)
    assert takeput.load_table(path).dequantize().shape == (0, 5)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "not a quantised table"),
        (lambda data: safetensors.numpy.save({"rows": np.ones(2)}), "not a quantised table"),
        (lambda data: data[:-1], "it has 2.. bytes, not 2.."),
        (lambda data: data.replace(b'"version": "1"', b'"version": "2"'), "it has version 2"),
        (lambda data: data.replace(b'"bits": "4"', b'"bits": "8"'), "header is damaged"),
        (lambda data: data.replace(b'"block": "3"', b'"block": "0"'), "header is damaged"),
    ],
)
def test_a_damaged_file_is_refused(damage, message, tmp_path):
    (path := tmp_path / "table").write_bytes(damage(SAVED.read_bytes()))
    with pytest.raises(ValueError, match=f"cannot load .*table: .*{message}"):
        takeput.load_table(path)


@pytest.fixture
def table_file(tmp_path, rng):
    takeput.quantize_table(rng.random((100_000, 5)), 4, 3, path=tmp_path / "table")
    return tmp_path / "table"


def test_a_table_is_held_to_its_checksum(table_file):
    contents = table_file.read_bytes()
    zeroed = (contents[:at] + bytes(4096) + contents[at:][4096:] for at in (4096, 1 << 20, -4096))
    for damaged in contents.replace(b'"width": "5"', b'"width": "6"'), *zeroed:
        table_file.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"cannot load .*table: it is damaged"):
            takeput.load_table(table_file)
    assert not takeput.take(takeput.load_table(table_file, verify_checksum=False), [-1], 0).any()


@pytest.mark.parametrize("length", [0, None])
def test_a_table_whose_file_was_overwritten_in_place_is_refused(length, table_file):
    table = takeput.load_table(table_file)
    row = takeput.take(table, [-1], 0)
    os.utime(table_file, (1, 1))
    np.testing.assert_array_equal(takeput.take(table, [-1], 0), row)
    table_file.write_bytes((table_file.read_bytes()[:-8] + bytes(8))[:length])
    for use in table.dequantize, lambda: pickle.dumps(table), lambda: table.save(table_file):
        with pytest.raises(RuntimeError, match="has changed since it was loaded"):
            use()


def test_a_table_outlives_a_save_over_its_file(table_file):
    table = takeput.load_table(table_file)
    row = takeput.take(table, [-1], 0)
    takeput.quantize_table(np.ones((1, 5)), path=table_file)
    np.testing.assert_array_equal(takeput.take(table, [-1], 0), row)


@pytest.mark.sample
def test_ids_on_a_gpu_get_rows_there(gpus):
    table = takeput.load_table(SAVED)
    rows = takeput.take(table, torch.tensor([1, 0]).to("cuda:1"), 0)
    assert str(rows.device) == "cuda:1"
    assert rows.to("cpu").tolist() == [[0.5, 8, 3, 7, 7], [0, 15, 1, -2, 28]]


@pytest.mark.parametrize(
    "operator", [lambda t, i: takeput.take(t, i, 0), sample(takeput.embedding_bag)]
)
def test_vmap_batches_the_ids(rng, operator):
    table, ids = (
        takeput.quantize_table(rng.random((10, 16), np.float32)),
        torch.randint(10, (4, 3, 2)),
    )
    found = torch.vmap(lambda i: operator(table, i), in_dims=1)(ids)
    torch.testing.assert_close(found, torch.stack([operator(table, x) for x in ids.unbind(1)]))
