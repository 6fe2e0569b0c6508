"""What the CPU rules emit, and the kernels of a model that index nothing."""

import re

import numpy as np
import pytest
import tvm
from tvm import relax, te, tirx

import schedules
from schedules.kernels import PIPELINE
from schedules.llvm._scatter import STRATEGY
from schedules.thresholds import Thresholds
from tests.support.levels import compile_module, graph, prim_func, scheduled_rules
from topi.tir import Code, i64, rewrite

TABLE, IDS, ROWS = np.ones((9, 5), np.float32), np.zeros(4, np.int64), np.ones((4, 5), np.float32)
KERNELS = {
    "rows": (lambda o, a, i: o.take(a, i, 0, "raise"), [TABLE, IDS]),
    "elements": (lambda o, a, i: o.take(a, i, None, "raise"), [TABLE, IDS]),
    "scatter": (lambda o, a, i, v: o.index_add(a, 0, i, v, 2), [TABLE, IDS, ROWS]),
    "bags": (lambda o, a, i: o.embedding_bag(a, i), [TABLE, IDS[None]]),
}
X86 = "x86_64-unknown-linux-gnu"


def assembly_for(name, cpu):
    target = schedules.resolve_target({"kind": "llvm", **cpu})
    module = schedules.apply(prim_func(*KERNELS[name], symbolic=True), target)
    return tirx.build(module, target, PIPELINE).inspect_source("asm")


@pytest.mark.thinned("sample")
@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize(
    ("cpu", "vector", "prefetch"),
    [
        ({"mtriple": X86, "mcpu": "x86-64"}, "%xmm", "prefetcht0"),
        ({"mtriple": X86, "mcpu": "x86-64-v3"}, "%ymm", "prefetcht0"),
        ({"mtriple": X86, "mcpu": "znver4"}, "%zmm", "prefetcht0"),
        ({"mtriple": "aarch64-linux-gnu", "mattr": ["+neon"]}, "q0", "prfm"),
    ],
)
def test_compiles_for_other_cpus(name, cpu, vector, prefetch):
    assembly = assembly_for(name, cpu)
    assert prefetch in assembly
    assert "TVMBackendParallelLaunch" in assembly
    assert vector in assembly or name == "elements"


@pytest.mark.parametrize(
    ("cpu", "levels", "streams"),
    [
        ("znver4", {"prefetcht0", "prefetcht2"}, True),
        ("znver5", {"prefetcht0"}, True),
        ("skylake-avx512", {"prefetcht0"}, False),
    ],
)
def test_prefetches_and_stores_suit_the_cpu(cpu, levels, streams):
    assembly = assembly_for("rows", {"mtriple": X86, "mcpu": cpu})
    assert set(re.findall(r"prefetcht\d", assembly)) == levels
    assert ("movnt" in assembly) == streams


@pytest.mark.parametrize(("cpu", "register"), [("znver4", "zmm"), ("skylake-avx512", "ymm")])
def test_indices_are_tested_in_vectors_that_suit_the_cpu(cpu, register):
    assembly = assembly_for("elements", {"mtriple": X86, "mcpu": cpu})
    assert set(re.findall(r"vpmaxud.*%([yz]mm)", assembly)) == {register}


@pytest.mark.parametrize(
    ("cpu", "instruction"),
    [
        ({"mtriple": X86, "mcpu": "x86-64"}, "pmovmskb"),
        ({"mtriple": X86, "mcpu": "x86-64-v3"}, "vmaskmovps"),
        ({"mtriple": X86, "mcpu": "znver4"}, r"%zmm\d+, .*\) \{%k\d\}"),
        ({"mtriple": "aarch64-linux-gnu", "mattr": ["+neon"]}, "rbit"),
    ],
)
def test_a_masked_write_tests_many_elements_at_once(cpu, instruction):
    target = schedules.resolve_target({"kind": "llvm", **cpu})
    func = prim_func(lambda o, a, m: o.index_put(a, m, 1), [TABLE, TABLE > 0], symbolic=True)
    module = tirx.build(schedules.apply(func, target), target, PIPELINE)
    assert re.search(instruction, module.inspect_source("asm"))


@pytest.mark.parametrize("name", KERNELS)
def test_tvms_own_pipeline_takes_a_scheduled_function(name):
    call, arrays = KERNELS[name]
    kernel = tvm.compile(schedules.apply(prim_func(call, arrays, symbolic=True), "llvm"), "llvm")
    expected = compile_module(graph(call, arrays), "plain")(*arrays)
    out = np.zeros_like(expected)
    kernel(*arrays, out)
    np.testing.assert_array_equal(out, expected)
    allocations = kernel.mod.inspect_source("ll").count("load ptr, ptr @__TVMBackendAllocWorkspace")
    # The arrays of a sort and of a hub's parts, and no local ones.
    assert allocations == {"scatter": 3, "bags": 2}.get(name, 0)


def test_hand_written_loops_and_unknown_targets():
    a = te.placeholder((5,), "float32")
    func = te.create_prim_func([a, tvm.topi.cumsum(a)])
    out = np.zeros(5, np.float32)
    tvm.compile(schedules.apply(func, "llvm"), "llvm")(ROWS[0], out)
    assert out.tolist() == [1, 2, 3, 4, 5]
    with pytest.raises(ValueError, match="unknown target 'metal'; use llvm or cuda"):
        schedules.apply(func, "metal")


def test_a_serial_fallback_warns_with_its_reason():
    code, sums = Code(), tirx.decl_buffer([i64(5)], "float32", "sums", layout=None)
    with code.loop("step", 4) as step:
        code.store(sums, step + 1, sums[step + 1] + sums[step])
    func = tirx.PrimFunc([sums], code.result()).with_attr("global_symbol", "main")
    message = "main runs on one thread.*a loop reads sums, which it also writes"
    with pytest.warns(schedules.llvm.SerialFallbackWarning, match=message):
        module = schedules.apply(func, "llvm")
    out = np.ones(5, np.float32)
    tvm.compile(module, "llvm")(out)
    assert out.tolist() == [1, 2, 3, 4, 5]


def announcing(call, arrays):
    """A kernel, at fixed thresholds, that prints the name of each strategy that it runs."""

    def announce(node):
        if node.attr_key != STRATEGY:
            return node
        line = tvm.ir.StringImm(f"{node.value.value}\n")
        write = tirx.call_extern("int64", "write", 1, line, i64(len(line.value)))
        return tirx.SeqStmt([tirx.Evaluate(write), node.body])

    target = schedules.resolve_target("llvm")
    func = schedules.llvm.schedule(prim_func(call, arrays, True), target, thresholds=Thresholds())
    return tirx.build(func.with_body(rewrite(func.body, tirx.AttrStmt, announce)), target, PIPELINE)


STRATEGIES = {
    "add": (
        lambda o, a, i, v: o.index_add(a, 0, i, v),
        [
            ((100, 32), 10, np.asarray, []),
            ((9_000, 32), 9_000, np.sort, ["sorted indices"]),
            ((70_000, 32), 90_000, np.asarray, ["groups"]),
            ((70_000, 32), 90_000, np.sort, ["groups"]),
            ((70_000, 32), 9_000, np.asarray, ["owners"]),
        ],
    ),
    "copy": (
        lambda o, a, i, v: o.index_copy(a, 0, i, v),
        [((9_000, 32), 9_000, np.asarray, ["last updates"])],
    ),
    "add columns": (
        lambda o, a, i, v: o.index_add(a, 1, i, v),
        [((32, 9_000), 9_000, np.asarray, ["slices"])],
    ),
}


@pytest.mark.parametrize("name", STRATEGIES)
def test_the_strategy_that_a_scatter_takes(name, rng, capfd):
    call, cases = STRATEGIES[name]
    kernel, axis = announcing(call, [TABLE, IDS, ROWS]), int(name == "add columns")
    for shape, count, arrange, strategies in cases:
        a, ids = rng.random(shape, np.float32), arrange(rng.integers(0, shape[axis], count))
        updates, expected, out = a.take(ids[::-1], axis), a.copy(), np.empty_like(a)
        if name == "copy":
            expected[ids] = updates
        else:
            np.add.at(expected, (slice(None),) * axis + (ids,), updates)
        kernel(a, ids, updates, out)
        assert capfd.readouterr().out.splitlines() == strategies
        np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize(
    ("groups", "strategies"),
    [(100, ["private tables"]), (9_000, ["spills", "owners"]), (70_000, ["groups"])],
)
def test_the_strategy_that_a_total_takes(groups, strategies, rng, capfd):
    values, ids = rng.integers(0, 9, (90_000, 32)).astype("f4"), rng.integers(0, groups, 90_000)
    kernel = announcing(lambda o, v, i: o.segment_reduce(v, i, groups), [ROWS, IDS])
    out, expected = np.empty((groups, 32), "f4"), np.zeros((groups, 32), "f4")
    kernel(values, ids, out)
    assert capfd.readouterr().out.splitlines() == strategies
    np.add.at(expected, ids, values)
    np.testing.assert_array_equal(out, expected)


op = relax.op
MODELS = {
    "matmul": (
        lambda a, b: op.nn.relu(op.matmul(a, b)),
        lambda a, b: np.maximum(a @ b, 0),
        [(101, 600), (600, 37)],
    ),
    "batched matmul": (op.matmul, np.matmul, [(3, 7, 5), (3, 5, 3)]),
    "one row": (op.matmul, np.matmul, [(1, 70), (70, 90)]),
    "one column": (op.matmul, np.matmul, [(90, 70), (70, 1)]),
    "sum of rows": (lambda a: op.sum(a, 1), lambda a: a.sum(1), [(900, 77)]),
    "max of columns": (lambda a: op.max(a, 0), lambda a: a.max(0), [(900, 77)]),
    "argmax": (lambda a: op.argmax(a, 1), lambda a: a.argmax(1), [(900, 77)]),
    "softmax": (op.nn.softmax, lambda a: np.exp(a) / np.exp(a).sum(1, keepdims=True), [(90, 77)]),
    "layout": (
        lambda a, b: op.concat([op.permute_dims(a), op.exp(b)], 1),
        lambda a, b: np.hstack([a.T, np.exp(b)]),
        [(300, 200), (200, 3)],
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_rest_of_a_model(name, rng):
    ours, theirs, shapes = MODELS[name]
    arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
    module = graph(lambda _, *operands: ours(*operands), arrays)
    assert all(scheduled_rules(module).values())
    np.testing.assert_allclose(compile_module(module)(*arrays), theirs(*arrays), 1e-4, 1e-4)
