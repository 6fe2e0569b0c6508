"""One of three ranks, which train sharded tables in groups of 1, 2 and 3. See test_sharding.py."""

import copy
import sys
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch.distributed.tensor import DTensor, Shard
from torch.testing import assert_close

from takeput.nn import EmbeddingTables

from .tables import DIM, ROWS, assert_near, bags_for, flattened

ADAGRAD = "rowwise_adagrad"


def make(group, optimizer=ADAGRAD, mode="sum", rows=ROWS, seed=0):
    torch.manual_seed(seed + (0 if group is None else dist.get_rank(group)))
    return EmbeddingTables(rows, DIM, mode, optimizer, 0.1, process_group=group)


def whole(tables):
    state = tables.state_dict()
    return {name: x.full_tensor() if isinstance(x, DTensor) else x for name, x in state.items()}


def steps_equal_those_of_one_process(group, optimizer, mode, weighted):
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    sharded, single = make(group, optimizer, mode), make(None, optimizer, mode)
    assert all(x.placements == (Shard(0),) for x in sharded.weights)
    assert [x.shape for x in sharded.weights] == [x.shape for x in single.weights]
    for seed, sizes in enumerate([(7, 4, 9), (5, 0, 1), (0, 0, 0)]):
        batches = [bags_for(10 * seed + k, size) for k, size in enumerate(sizes[:ranks])]
        together = [[bag for own in table for bag in own] for table in zip(*batches, strict=True)]
        callers = [
            k
            for table in range(len(ROWS))
            for k, own in enumerate(batches)
            for bag in own[table]
            for _ in bag
        ]
        callers, torch_seed = torch.tensor(callers), torch.Generator().manual_seed(seed)
        weights = own = None
        if weighted:  # but not on rank 1
            weights = torch.randn(len(callers), generator=torch_seed).masked_fill(callers == 1, 1)
            own = None if rank == 1 else weights[callers == rank].requires_grad_()
            weights.requires_grad_()
        expected = single(*flattened(together), weights)
        found = sharded(*flattened(batches[rank]), own)
        gradient = torch.randn(expected.shape, generator=torch_seed)
        assert_near(found, expected.split(sizes[:ranks])[rank])
        expected.backward(gradient)
        found.backward(gradient.split(sizes[:ranks])[rank])
        if own is not None:
            assert_near(own.grad, weights.grad[callers == rank])
        for tables in sharded, single:
            torch.optim.SGD(tables.parameters(), 0.1).step()
            tables.zero_grad()
        assert_close(whole(sharded), whole(single), rtol=0, atol=0 if optimizer else 1e-5)


def errors_reach_every_rank(group):
    tables, is_last = make(group), dist.get_rank(group) == dist.get_world_size(group) - 1
    before, good = copy.deepcopy(whole(tables)), ([0, 1, 0], [0, 1, 2, 3])
    with pytest.raises(IndexError, match="index 2 .* table 1" + ".*on rank" * (not is_last)):
        tables(*([0, 2, 0], good[1]) if is_last else good)
    with pytest.raises(ValueError, match="offsets, not 2"):
        tables(*([0], [0, 1]) if is_last else good)
    if dist.get_world_size(group) > 1:
        with pytest.raises(RuntimeError, match="does not"), torch.set_grad_enabled(is_last):
            tables(*good)
        with pytest.raises(ValueError, match=r"rank \d has"):
            make(group, rows=[3, 4 + is_last])
    assert_close(whole(tables), before, rtol=0, atol=0)
    tables(*good).sum().backward()
    assert not whole(tables)["weight_0"].equal(before["weight_0"])


def ranks_skip_or_refuse_a_step_together(group):
    tables, is_last = make(group), dist.get_rank(group) == dist.get_world_size(group) - 1
    before, good = copy.deepcopy(whole(tables)), ([0, 1, 299], [0, 1, 2, 3])
    gradient = torch.ones(1, len(ROWS) * DIM)
    gradient[0, 0] = torch.inf if is_last else 1  # of a row that only rank 0 holds
    with pytest.warns(RuntimeWarning, match="not finite"):
        tables(*good).backward(gradient)
    if is_last:
        tables.weight_0.grad = torch.zeros_like(tables.weight_0)
    with pytest.raises(RuntimeError, match=r"has a \.grad" if is_last else "another rank"):
        tables(*good).sum().backward()
    tables.zero_grad()
    if dist.get_world_size(group) > 1:
        with pytest.raises(RuntimeError, match="trains its tables and rank 0 does not"):
            tables.train(is_last)(*good)
    assert_close(whole(tables), before, rtol=0, atol=0)

    plain, weights = make(group), torch.ones(3, requires_grad=True)
    tables.train().grad_scaler = torch.amp.GradScaler("cpu", 2.0 ** (3 + dist.get_rank()))
    for module, scale in (tables, tables.grad_scaler.scale), (plain, lambda loss: loss):
        scale(module(*good, weights).sum() - 0.5 * module(*good).sum()).backward()
    assert_close(whole(tables), whole(plain), rtol=0, atol=0)
    assert not whole(tables)["weight_0"].equal(before["weight_0"])


def checkpoints_load_at_any_size(groups, path):
    batch = flattened(bags_for(0, 9))
    single = make(None)
    single(*batch).sum().backward()
    if groups[2]:
        tables = make(groups[2])
        tables(*flattened(bags_for(0, 0)) if dist.get_rank() else batch).sum().backward()
        checkpoint.save(tables.state_dict(), checkpoint_id=path, process_group=groups[2])
    dist.barrier()
    saved = copy.deepcopy(whole(single))
    for group in None, groups[3]:
        tables = make(group, seed=5)
        state = tables.state_dict()
        checkpoint.load(state, checkpoint_id=path, process_group=group, no_dist=group is None)
        tables.load_state_dict(state)
        assert_close(whole(tables), saved, rtol=0, atol=0)
        assert_near(tables(*batch), single(*batch))


def traffic_and_memory_do_not_grow_with_the_table(group):
    sent = []
    for rows in 30, 300_000:
        tables = make(group, rows=[rows])
        assert tables.weights[0].to_local().untyped_storage().nbytes() == rows // 3 * DIM * 4
        with patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
            tables([0, 1, rows - 1, rows // 2], [0, 3, 4]).sum().backward()
        sent.append([call.args[1].nbytes for call in exchange.call_args_list])
    assert sent[0] == sent[1] and len(sent[0]) == 4
    assert_close(
        whole(tables)["weight_0"][2:100_010], make(None, rows=[rows]).weights[0][2:100_010]
    )


def main(rank, folder):
    wait = timedelta(seconds=300)
    dist.init_process_group("gloo", f"file://{folder}/store", wait, 3, rank)
    groups = {size: dist.new_group(range(size), wait) for size in (1, 2, 3)}
    groups = {size: group if rank < size else None for size, group in groups.items()}
    for group in filter(None, groups.values()):
        for case in (ADAGRAD, "mean", False), ("sgd", "sum", True), (None, "sum", False):
            steps_equal_those_of_one_process(group, *case)
        errors_reach_every_rank(group)
        ranks_skip_or_refuse_a_step_together(group)
    checkpoints_load_at_any_size(groups, folder / "checkpoint")
    traffic_and_memory_do_not_grow_with_the_table(groups[3])
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
