"""A fused step is that of the same optimiser on the summed gradients, or it is refused."""

import copy
import gc
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch.amp import GradScaler
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from takeput.nn import EmbeddingTables
from tests.support.tables import DIM, ROWS, Reference, assert_near, bags_for, flattened

ADAGRAD = "rowwise_adagrad"
FIRST, SECOND = (flattened(bags_for(seed, 9)) for seed in (0, 1))
COPIES = {
    "fresh": lambda tables: tables,
    "deepcopy": copy.deepcopy,
    "pickle": lambda tables: pickle.loads(pickle.dumps(tables)),
    "cast": lambda tables: tables.double().float(),
}


def make(optimizer=ADAGRAD, **options):
    torch.manual_seed(0)
    return EmbeddingTables(ROWS, DIM, optimizer=optimizer, lr=0.1, **options)


def reference_for(tables):
    return Reference(tables.weights, "sum", tables.optimizer, tables.lr)


def assert_same_step(tables, reference):
    reference.step()
    assert_near(tables.weights, reference.weights)
    if tables.optimizer == ADAGRAD:
        assert_near(tables.accumulators, reference.accumulators)


def assert_unchanged(tables):
    assert_close(tables.state_dict(), make(tables.optimizer).state_dict(), rtol=0, atol=0)


# One pass is one step


def test_two_lookups_take_one_step_downhill():
    tables = EmbeddingTables([3], DIM, optimizer=ADAGRAD, lr=0.1)
    before = tables.weights[0][1].detach().clone()
    (tables([1], [0, 1]).sum() - 0.9 * tables([1], [0, 1]).sum()).backward()
    assert_near(tables.weights[0][1], before - 0.1)


@pytest.mark.filterwarnings("ignore:None of the inputs")  # of a nested checkpoint
@pytest.mark.parametrize("learns_weights", [False, True])
@pytest.mark.parametrize("kind", ["plain", "checkpoint", "reentrant", "nested"])
def test_lookups_that_depend_on_each_other(kind, learns_weights):
    def loss_of(module, x, weights):
        def block(x, batch, weights=None):
            return (module(*batch, weights) * x).sin()

        def run(function, *inputs):
            if kind == "plain" or module is not tables:
                return function(*inputs)
            return checkpoint(function, *inputs, use_reentrant=kind != "checkpoint")

        def both(x, weights):
            return run(block, run(block, x, FIRST, weights), SECOND)

        hidden = run(both, x, weights) if kind == "nested" else both(x, weights)
        return (hidden * module(*FIRST, weights)).sum()

    tables = make()
    reference = reference_for(tables)
    for _ in range(2):
        found, weights = [], torch.randn(len(FIRST[0]))
        for module in tables, reference:
            x = torch.full((9, len(ROWS) * DIM), 0.3, requires_grad=True)
            own = weights.clone().requires_grad_(learns_weights)
            loss_of(module, x, own).backward()
            found.append((x.grad, own.grad))
        assert_close(*found, check_dtype=False, rtol=1e-3, atol=1e-3)
        assert_same_step(tables, reference)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_pass_that_fails_leaves_nothing_behind(reentrant):
    tables, x = make(), torch.ones((), requires_grad=True)
    reference, early = reference_for(tables), x * 2
    early.register_hook(lambda gradient: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        checkpoint(lambda x: tables(*FIRST).sum() * x, early, use_reentrant=reentrant).backward()
    assert_unchanged(tables)
    for module in tables, reference:
        module(*SECOND).sin().sum().backward()
    assert_same_step(tables, reference)


@pytest.mark.parametrize("training", [False, True])
def test_only_a_pass_that_accumulates_the_tables_gradient_trains_them(training):
    tables, weights = make().train(training), torch.ones(len(FIRST[0]), requires_grad=True)
    found = []
    for module in tables, reference_for(tables):
        (alone,) = torch.autograd.grad(module(*FIRST, weights).sum(), weights)
        (of_table,) = torch.autograd.grad(module(*FIRST).sum(), module.weights[2])
        module(*FIRST, weights).sum().backward(inputs=[weights])
        found.append((alone, of_table.to_dense()))
    assert_near(*found)
    assert_unchanged(tables)
    before = copy.deepcopy(tables.state_dict())
    tables(*FIRST).sum().backward(inputs=[tables.weight_2])
    changed = [name for name, x in tables.state_dict().items() if not x.equal(before[name])]
    assert changed == ["weight_2", "accumulator_2"] * training
    assert all(x.grad is None for x in tables.weights)


def test_a_second_derivative_through_the_weights_is_refused():
    tables, weights = make(), torch.ones(len(FIRST[0]), requires_grad=True)
    energy = tables(*FIRST, weights).sum()
    (force,) = torch.autograd.grad(energy, weights, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        (energy + force.square().sum()).backward()
    assert_unchanged(tables)


@pytest.mark.parametrize(("value", "weight"), [(torch.nan, 1), (1, torch.inf), (3e38, 1)])
def test_a_gradient_that_is_not_finite_changes_no_row(value, weight):
    tables, gradient = make(), torch.ones(1, len(ROWS) * DIM)
    gradient[0, -1] = value
    bags = tables([0, 1, 7, 7], [0, 1, 2, 4], torch.tensor([1.0, 1, 1, weight]))
    with pytest.warns(RuntimeWarning, match="not finite"):
        bags.backward(gradient)
    assert_unchanged(tables)


def test_the_gradient_of_an_empty_bag_does_not_count():
    tables = make()
    reference = reference_for(tables)
    for module in tables, reference:
        bags = module(*FIRST).view(-1, DIM)
        lengths = bags.square().sum(1).sqrt()  # whose derivative at 0 is infinite
        lengths.sum().backward()
    assert (lengths == 0).any()
    assert_same_step(tables, reference)


def test_the_optimiser_in_use_is_the_one_that_is_set():
    tables = make()
    tables.optimizer = "sgd"
    reference = reference_for(tables)
    for module in tables, reference:
        module(*FIRST).sum().backward()
    assert_same_step(tables, reference)
    (tables := make("sgd")).optimizer = ADAGRAD
    with pytest.raises(ValueError, match="at construction"):
        tables(*FIRST)


# Loss scaling


@pytest.fixture
def scaler():
    return GradScaler("cpu")


def scaled_step(tables, scaler, head, optimizer, gain=1.0, weights=None):
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.float16):
        loss = head(tables(*FIRST, weights)).float().mean() * gain
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()


@pytest.mark.parametrize(
    ("size", "gain", "skips"),
    [
        pytest.param(0.1, 100.0, 4, id="every gradient overflows"),
        pytest.param(1e-3, 0.9, 1, id="only the head's overflows"),
    ],
)
def test_a_scaled_step_is_that_of_an_unfused_optimiser(size, gain, skips):
    runs = []
    for optimizer in "sgd", None:
        tables = make(optimizer, grad_scaler=(scaler := GradScaler("cpu")))
        head, weights = torch.nn.Linear(len(ROWS) * DIM, 1), torch.ones(len(FIRST[0]))
        torch.nn.init.constant_(head.weight, size)
        weights = torch.nn.Parameter(weights)
        outer = torch.optim.SGD([*tables.parameters(), *head.parameters(), weights], tables.lr)
        runs.append([])
        while len(runs[-1]) < 12 and not (runs[-1] and runs[-1][-1][2]):
            scaled_step(tables, scaler, head, outer, gain, weights)
            moved = not tables.weight_2.equal(make().weight_2)
            runs[-1].append((scaler.get_scale(), copy.deepcopy([*tables.weights, weights]), moved))
    assert len(runs[0]) > skips and runs[0][-1][2]
    assert_close(*runs, rtol=1e-6, atol=1e-6)


def test_the_tables_alone_lower_the_scale(scaler):
    tables = make(grad_scaler=scaler)
    reference = reference_for(tables)
    scaler.scale(tables(*FIRST).sum() * 1e34).backward()
    scaler.update()
    assert scaler.get_scale() == 2**15
    assert_unchanged(tables)
    scaler.scale(tables(*FIRST).sin().sum()).backward()
    scaler.update()
    reference(*FIRST).sin().sum().backward()
    assert scaler.get_scale() == 2**15
    assert_same_step(tables, reference)


def test_an_old_overflow_that_nobody_clears_does_not_stop_training(scaler):
    tables, unoptimised = make(grad_scaler=scaler), torch.nn.Parameter(torch.ones(()))
    reference, unoptimised.grad = reference_for(tables), torch.tensor(torch.inf)
    for _ in range(2):
        scaler.scale(tables(*FIRST).sum() * unoptimised).backward()
        scaler.update()
    reference(*FIRST).sum().backward()
    assert_same_step(tables, reference)


def test_a_scaler_that_was_not_given_is_refused(scaler):
    tables = make()
    with pytest.raises(RuntimeError, match="grad_scaler="), torch.autocast("cpu", torch.float16):
        tables(*FIRST)
    with pytest.raises(RuntimeError, match="grad_scaler="):
        scaler.scale(tables(*FIRST).sum()).backward()
    assert_unchanged(tables)
    tables.grad_scaler = GradScaler("cpu", enabled=False)
    with torch.autocast("cpu", torch.float16):
        loss = tables(*FIRST).sum()
    reference = reference_for(tables)
    (loss * 2).backward()
    (reference(*FIRST).sum() * 2).backward()
    assert_same_step(tables, reference)


def test_a_copy_that_has_lost_its_scaler_is_refused(scaler):
    tables = copy.deepcopy(make(grad_scaler=scaler))
    with pytest.raises(RuntimeError, match=r"set tables\.grad_scaler"):
        scaler.scale(tables(*FIRST).sum()).backward()
    assert_unchanged(tables)


# Refusals


@pytest.mark.parametrize("finds_unused", [False, True])
def test_replicas_are_refused(finds_unused, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = torch.nn.parallel.DistributedDataParallel(
            make(), find_unused_parameters=finds_unused
        )
        with pytest.raises(RuntimeError, match=r"outside DistributedDataParallel.*process_group"):
            model(*FIRST)
        assert_near(model.eval()(*FIRST), make()(*FIRST))
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("tie", [lambda x: x, lambda x: torch.nn.Parameter(x.data)])
@pytest.mark.quick
def test_tied_tables_are_refused(tie):
    tables = EmbeddingTables([9, 9], DIM, optimizer="sgd")
    tables.weight_1 = tie(tables.weight_0)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"tied.*optimizer=None"):
            tables([2, 7], [0, 1, 2])


def test_tied_tables_learn_without_a_fused_optimiser():
    tables = EmbeddingTables([9, 9], DIM)
    tables.weight_1 = tables.weight_0
    tables([2, 7], [0, 1, 2]).sum().backward()
    assert tables.weight_0.grad.to_dense()[:, 0].tolist() == [0, 0, 1, 0, 0, 0, 0, 1, 0]


def test_a_table_that_two_modules_train_is_refused():
    first, second = make(), make()
    second.weight_1 = first.weight_1
    with pytest.raises(ValueError, match="tied"):
        (first(*FIRST) + second(*FIRST)).sum().backward()
    assert_unchanged(first)


@pytest.mark.parametrize(
    "change",
    [
        lambda tables: tables.weight_1.register_hook(lambda x: None if x is None else x / 2),
        lambda tables: torch.nn.utils.parametrize.register_parametrization(
            tables, "weight_1", torch.nn.Tanh()
        ),
    ],
)
@pytest.mark.quick
def test_what_a_fused_step_would_bypass_is_refused(change):
    change(tables := make())
    with pytest.raises(RuntimeError, match=r"table 1 .* would bypass"):
        tables(*FIRST)


@pytest.mark.parametrize("how", COPIES)
def test_a_table_that_is_also_a_head(how):
    tables, x = COPIES[how](make()), torch.ones(DIM, requires_grad=True)
    with pytest.raises(RuntimeError, match=r"table 2 has a \.grad.*detach"):
        ((tables.weight_2 @ x).sum() + tables(*FIRST).sum()).backward()
    assert_unchanged(tables)
    tables.zero_grad()
    x.grad, expected = None, tables.weight_2.detach().sum(0)
    head, later = ((tables.weight_2.detach() @ x).sum() for _ in range(2))
    (head + tables(*FIRST).sum()).backward()
    assert_near(x.grad, expected)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        later.backward()


# Copies, files and shared memory


@pytest.mark.parametrize("how", COPIES)
def test_shared_memory_stays_shared(how):
    tables = COPIES[how](make()).share_memory()
    assert all(x.is_shared() for x in (*tables.weights, *tables.accumulators))
    received = pickle.loads(ForkingPickler.dumps(tables))  # as another process would get them
    reference = reference_for(tables)
    for trainer in tables, received:
        for module in trainer, reference:
            module(*FIRST).sin().sum().backward()
        assert_same_step(tables, reference)
        assert_close(received.state_dict(), tables.state_dict(), rtol=0, atol=0)
    assert all(x.is_shared() for x in (*tables.weights, *tables.accumulators))


def test_sending_tables_to_a_process_shares_them_as_for_any_module():
    tables = make()
    before = tables.state_dict()
    parameters, received = pickle.loads(ForkingPickler.dumps((tables.weights, tables)))
    received(*FIRST).sum().backward()
    assert not tables.weight_2.equal(make().weight_2) and parameters[2] is received.weight_2
    assert_close(received.state_dict(), tables.state_dict(), rtol=0, atol=0)
    del tables, received, parameters
    gc.collect()
    assert_close(before["accumulator_2"], torch.zeros(ROWS[2]))  # its memory is still there


@pytest.mark.parametrize("how", COPIES)
@pytest.mark.quick
def test_a_pickle_is_as_large_as_the_tables(how):
    tables = COPIES[how](EmbeddingTables([1000] * 26, 16, optimizer=ADAGRAD))
    assert len(pickle.dumps(tables)) < 1.05 * 26 * 1000 * 17 * 4


def test_a_pickled_optimiser_still_trains_its_tables():
    tables = make(None)
    tables, optimizer = COPIES["pickle"]((tables, torch.optim.SGD(tables.parameters(), 0.1)))
    reference = reference_for(tables)
    for module in tables, reference:
        module(*FIRST).sum().backward()
    optimizer.step()
    assert_same_step(tables, reference)


@pytest.mark.parametrize("how", [*COPIES, "shared"])
def test_safetensors_saves_and_loads_them(how, tmp_path):
    prepared = COPIES.get(how, torch.nn.Module.share_memory)
    tables, loaded = prepared(make()), prepared(make())
    state = tables.state_dict()
    tables(*FIRST).sum().backward()
    safetensors.torch.save_model(torch.nn.Sequential(tables), tmp_path / "tables")
    safetensors.torch.load_model(torch.nn.Sequential(loaded), tmp_path / "tables")
    assert_close(loaded.state_dict(), state, rtol=0, atol=0)  # a state_dict follows the tables
    assert_near(loaded(*SECOND), tables(*SECOND))
