"""Trains an embedding table through `relax.transform.Gradient`, beside PyTorch."""

import numpy as np
import torch
import tvm
from tvm import relax

import relay_ops

ROWS, WIDTH, BATCH, STEPS, RATE = 50, 8, 256, 30, 0.02


def loss_module() -> tvm.IRModule:
    table = relax.Var("table", relax.TensorType([ROWS, WIDTH], "float32"))
    ids = relax.Var("ids", relax.TensorType([BATCH], "int64"))
    wanted = relax.Var("wanted", relax.TensorType([BATCH, WIDTH], "float32"))
    builder = relax.BlockBuilder()
    with builder.function("main", [table, ids, wanted]):
        with builder.dataflow():
            error = builder.emit(relax.op.subtract(relay_ops.take(table, ids, 0, "raise"), wanted))
            loss = builder.emit_output(relax.op.sum(relax.op.multiply(error, error)))
        builder.emit_func_output(loss)
    return relax.transform.Gradient("main", require_grads=[table])(builder.get())


def train() -> list[tuple[float, float]]:
    """Our loss and PyTorch's, at each step."""
    rng = np.random.default_rng(0)
    truth, table = rng.standard_normal((2, ROWS, WIDTH), np.float32)
    twin = torch.tensor(table, requires_grad=True)
    step = relax.VirtualMachine(relay_ops.build(loss_module()), tvm.cpu())["main_adjoint"]
    losses = []
    for _ in range(STEPS):
        ids = rng.integers(0, ROWS, BATCH)
        loss, (gradient,) = step(table, ids, truth[ids])
        table -= RATE * gradient.numpy()

        twin_loss = (twin[ids] - torch.from_numpy(truth[ids])).square().sum()
        twin.data -= RATE * torch.autograd.grad(twin_loss, twin)[0]
        losses.append((float(loss.numpy()), twin_loss.item()))
    return losses


if __name__ == "__main__":
    print("step      takeput      PyTorch")
    for number, (ours, theirs) in list(enumerate(train()))[::5]:
        print(f"{number:4} {ours:12.5f} {theirs:12.5f}")
