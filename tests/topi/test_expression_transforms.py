"""Expressions under PyTorch's transforms, in `topi`, and in graphs."""

import io

import numpy as np
import pytest
import torch
import tvm
from tvm import relax

import relay_ops
import takeput
from takeput import expression
from tests.support import levels

TEXT = "y[dst[e], k] += w[e] * sin(x[src[e], k]) * scale"
SRC, DST = torch.tensor([0, 2, 2, 1, 0]), torch.tensor([1, 1, 0, 3, 1])
F = expression(TEXT)


def ours(x, w, dst=DST, scale=0.5):
    return F(x=x, w=w, src=SRC, dst=dst, scale=scale, y=(4, x.shape[1]))


def theirs(x, w, dst=DST, scale=0.5):
    return x.new_zeros(4, x.shape[1]).index_add(0, dst, w[:, None] * x[SRC].sin() * scale)


@pytest.fixture
def inputs(rng):
    return tuple(torch.tensor(rng.normal(size=x), requires_grad=True) for x in ((3, 2), 5))


def gradients(function, inputs):
    return torch.autograd.grad(function(*inputs).square().sum(), inputs)


def test_forward_mode_and_vmap(inputs):
    def transformed(function):
        tangents = tuple(map(torch.ones_like, inputs))
        weights = torch.stack([inputs[1], -inputs[1]], 1)
        batched = torch.vmap(function, (None, 1))(inputs[0], weights)
        return torch.func.jvp(function, inputs, tangents), batched

    torch.testing.assert_close(transformed(ours), transformed(theirs))


@pytest.mark.sample
def test_a_hessian_batched_ids_and_a_learnt_number(inputs):
    def transformed(function):
        x, w = inputs
        hessian = torch.func.hessian(lambda x: function(x, w).square().sum())(x)
        batched = torch.vmap(lambda dst, scale: function(x, w, dst, scale))(
            torch.stack([DST, SRC]), w[:2]
        )
        return hessian, batched, torch.func.grad(lambda s: function(x, w, DST, s).sum())(w[0])

    torch.testing.assert_close(transformed(ours), transformed(theirs))


@pytest.mark.parametrize(
    "backend",
    ["aot_eager", *(pytest.param(x, marks=pytest.mark.sample) for x in ("inductor", "takeput"))],
)
def test_torch_compile(inputs, backend):
    segments = takeput.Segments(DST, 4)

    def model(x, w):
        return ours(x, w) + ours(x, w, segments) + expression("s[k] += x[n, k]")(x=x)

    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    expected = gradients(lambda x, w: 2 * theirs(x, w) + x.sum(0), inputs)
    torch.testing.assert_close(gradients(compiled, inputs), expected)


@pytest.mark.sample
def test_an_exported_program_is_saved_loaded_and_compiled(inputs, tmp_path):
    class Model(torch.nn.Module):
        def forward(self, x, w):
            return ours(x, w).relu()

    inputs, file = tuple(x.detach() for x in inputs), io.BytesIO()
    torch.export.save(torch.export.export(Model(), inputs), file)
    program, expected = torch.export.load(io.BytesIO(file.getvalue())), theirs(*inputs).relu()
    torch.testing.assert_close(program.module()(*inputs), expected)
    takeput.compile(program).save(tmp_path / "model.so")
    torch.testing.assert_close(takeput.load(tmp_path / "model.so")(*inputs), expected)


@pytest.mark.parametrize(
    ("text", "to_v", "to_y"),
    [
        ("y[i[n]] = max(y[i[n]], v[n])", [1 / 3, 1 / 3, 0, 0], [1 / 3, 1]),
        ("y[i[n]] = v[n]", [0, 0, 1, 1], [0, 0]),
        pytest.param("y[i[n]] *= v[n]", [0, 0, 8, 5], [0, 1], marks=pytest.mark.sample),
    ],
)
def test_ties_share_the_last_write_wins_and_zeros_multiply(text, to_v, to_y):
    v, y = (torch.tensor(x, requires_grad=True) for x in ([2.0, 2, 0, 1], [2.0, 5]))
    found = torch.autograd.grad(expression(text)(v=v, y=y, i=[0, 0, 0, 1]).sum(), [v, y])
    torch.testing.assert_close(found, (torch.tensor(to_v).float(), torch.tensor(to_y).float()))


def test_an_array_beside_tensors_is_written_in_place_or_gives_a_tensor():
    f, y = expression("y[n] += 2 * v[n]"), np.float32([1, 2])
    assert f(v=torch.ones(2), y=y, out=y) is y
    assert y.tolist() == [3, 4]
    assert f(v=torch.ones(2), y=y).equal(torch.tensor([5.0, 6.0]))


@pytest.mark.sample
@pytest.mark.parametrize(
    ("text", "dtype", "given", "slopes"),
    [
        ("m = max(m, x[i] * 0.1)", torch.bfloat16, {}, [0, 0.1]),
        ("y[i] = 0.1 * abs(x[i]) + 0.01 * max(x[i], 0)", torch.float64, {}, [-0.1, 0.1 + 0.01]),
        ("y[i] = x[i] * c * c", torch.float64, {"c": 10**10}, [1e20, 1e20]),
        (
            "n[a, b] += x[a] * x[b]; z[a, b] = n[a, b]",
            torch.float32,
            {"n": torch.ones(2, 2)},
            [4, 4],
        ),
    ],
)
def test_a_slope_has_the_type_of_its_operation(text, dtype, given, slopes):
    x = torch.tensor([-1, 3], dtype=dtype, requires_grad=True)
    expression(text)(x=x, **given).sum().backward()
    assert x.grad.equal(torch.tensor(slopes, dtype=dtype))


def test_a_number_that_is_a_tensor_gives_a_tensor_on_every_call():
    f = expression("y[i] = w * i")
    for _ in range(2):
        assert f(y=(3,), w=torch.tensor(2.0)).equal(torch.tensor([0.0, 2, 4]))


def test_a_branch_that_is_not_taken_gives_its_gradient_no_nan():
    v = torch.tensor([4.0, -1.0], requires_grad=True)
    expression("y += sqrt(v[n]) if v[n] > 0 else floor(v[n])")(v=v).backward()
    assert v.grad.tolist() == [0.25, 0]


@pytest.mark.sample
def test_on_a_gpu(gpus, inputs):
    x, w = (t.detach().cuda().requires_grad_() for t in inputs)
    ids = {"src": SRC.cuda(), "dst": DST.cuda()}
    result = F(x=x, w=w, **ids, scale=0.5, y=(4, 2))
    torch.testing.assert_close(result.detach().cpu(), theirs(*inputs))


def at_level(ops, x, w, src, dst):
    return ops.expression(TEXT)(
        x=x, w=w, src=src, dst=dst, scale=0.5, y=(4, x.shape[1] if ops is not relay_ops else 2)
    )


@pytest.mark.parametrize("target", ["plain", "llvm", "cuda-scrambled"])
@pytest.mark.parametrize("compile", [levels.compile_topi, levels.compile_graph])
def test_in_topi_and_in_a_graph(inputs, compile, target):
    arrays = [x.detach().numpy() for x in (*inputs, SRC.clone(), DST)]
    run = compile(at_level, arrays, target)
    np.testing.assert_allclose(run(*arrays), theirs(*inputs).detach())
    arrays[2][0] = 3
    with pytest.raises(IndexError, match="index 3 is out of range for axis 0 of x"):
        run(*arrays)


def test_a_graph_is_saved_loaded_and_differentiated(inputs):
    def loss(builder, *operands):
        y = builder.emit(at_level(relay_ops, *operands))
        return relax.op.sum(y * y)

    arrays = [x.detach().numpy() for x in (*inputs, SRC, DST)]
    module = levels.module_of(loss, *((x.shape, str(x.dtype)) for x in arrays))
    module = tvm.ir.load_json(tvm.ir.save_json(module))
    module = relax.transform.Gradient("main", module["main"].params[:2])(module)
    _, found = levels.compile_module(module, name="main_adjoint")(*arrays)
    torch.testing.assert_close(tuple(map(torch.tensor, found)), gradients(theirs, inputs))
