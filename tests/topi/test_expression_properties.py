"""Random texts against the plain Python loops: values, errors, and derivatives of two orders."""

import numpy as np
import pytest
import torch

import takeput
from tests.support import backends, loops

LENGTHS = {"e": 7, "n": 4, "k": 3, "j": 2}
ERRORS = IndexError, ZeroDivisionError


def seeds(usual, sampled, swept):
    marks = [()] * usual + [pytest.mark.sample] * sampled + [pytest.mark.sweep] * swept
    return [pytest.param(seed, marks=mark) for seed, mark in enumerate(marks)]


def as_drawn(function, given, lengths):
    return function(**given)


def as_users_hold_them(function, given, lengths):
    """With grouped ids, in Fortran order, and into a destination or in place."""
    given = {
        k: np.array(x, order="F") if isinstance(x, np.ndarray) else x for k, x in given.items()
    }
    if "i" in given and ((given["i"] >= 0) & (given["i"] < lengths["n"])).all():
        given["i"] = takeput.Segments(given["i"], lengths["n"])
    return function(**given, out=np.empty(y) if type(y := given["y"]) is tuple else y)


def check_values(case, rng, call):
    function = takeput.expression(case.text, case.mode)
    draws = [(LENGTHS, False), (LENGTHS, True), (LENGTHS | {"e": 2}, True)]
    draws += [({"e": 40, "n": 9, "k": 19, "j": 1}, False)]
    draws += [(LENGTHS | {axis: 0}, False) for axis in "enkj"]
    for lengths, strays in draws:
        given = case.operands(rng, lengths, strays)
        try:
            expected = case.run(given, lengths).numpy()
        except ERRORS:
            with pytest.raises(ERRORS):
                call(function, given, lengths)
            continue
        try:
            found = call(function, given, lengths)
        except ZeroDivisionError:
            # Python leaves a turn at its first bad subscript, and we compute them all.
            assert case.mode == "skip"
            with pytest.raises(ZeroDivisionError):
                case._replace(mode="fill").run(given, lengths)
            continue
        np.testing.assert_allclose(found, expected, 1e-9, 1e-12, strict=True)


@pytest.mark.parametrize("seed", seeds(3, 9, 288))
@pytest.mark.parametrize("kernels", ["llvm-large", "cuda-scrambled", "llvm"])
def test_values_and_errors(seed, kernels, rng, monkeypatch):
    backends.use(kernels, monkeypatch)
    case = loops.draw(f"{kernels} {seed}")
    print(case.mode, case.text, sep="\n")
    check_values(case, rng, as_users_hold_them if seed % 4 == 3 else as_drawn)


def derivatives(function, given, rng):
    """The result, its gradients, and the gradients of those along a direction."""
    inputs = {
        k: x.requires_grad_()
        for k, x in given.items()
        if torch.is_floating_point(torch.as_tensor(x)) and torch.is_tensor(x)
    }
    found = outputs = [function(given)]
    for _ in range(2):
        weighted = (
            (x * torch.tensor(rng.normal(size=x.shape))).nan_to_num(0, 0, 0) for x in outputs
        )
        total = sum(x.sum() for x in weighted) + sum(0 * x.sum() for x in inputs.values())
        outputs = torch.autograd.grad(total, list(inputs.values()), create_graph=True)
        found = [*found, *outputs]
    return found


@pytest.mark.thinned("sample")
@pytest.mark.parametrize("seed", seeds(1, 2, 100))
@pytest.mark.parametrize("kernels", ["llvm", "cuda-scrambled"])
def test_derivatives(seed, kernels, rng, monkeypatch):
    backends.use(kernels, monkeypatch)
    for attempt in range(1000):
        case = loops.draw(f"derivatives {kernels} {seed} {attempt}")
        arrays = case.operands(rng, LENGTHS, strays=case.mode not in ("raise", "strict"))
        if len(case.text) > 60 + 5 * seed:  # each derivative is a kernel, so the first are short
            continue
        try:
            if case.run(arrays, LENGTHS).isfinite().any():
                break
        except ERRORS:
            continue
    print(case.mode, case.text, sep="\n")
    function = takeput.expression(case.text, case.mode)

    def tensors():
        return {k: torch.tensor(x) if isinstance(x, np.ndarray) else x for k, x in arrays.items()}

    ours = derivatives(lambda x: function(**x), tensors(), np.random.default_rng(1))
    theirs = derivatives(lambda x: case.run(x, LENGTHS), tensors(), np.random.default_rng(1))
    torch.testing.assert_close(ours, theirs, rtol=1e-8, atol=1e-10)
