"""PyTorch's OpInfo samples through torch.export and `takeput.compile`: right, or refused by name.

    python -m tests.sweeps.torch_opinfo [NAME...] [--samples N] [--variants float32,dynamic]

It takes every sample that calls only operators with a converter or a decomposition, and that
neither draws random numbers nor writes to its inputs.
"""

import argparse
import logging
import random
import re
import sys
import warnings
from collections import Counter
from dataclasses import dataclass
from functools import cache

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import takeput
from relay_ops.frontend._torch import accepted_operators

# `dynamic` is float32 with every length symbolic that PyTorch lets be.
VARIANTS = ("float32", "dynamic", "int64", "bool", "uint8", "bfloat16", "float16", "float64")
OUTCOMES = ("right", "rounded otherwise", "refused", "not exported", "wrong")
_TOLERANCES = {torch.bfloat16: 4e-2, torch.float16: 5e-3, torch.float32: 1e-4, torch.float64: 1e-7}
_BATCH = 16  # samples in one program, which share the fixed costs of exporting and compiling


@dataclass
class Case:
    label: str
    function: object
    leaves: list
    structure: object
    expected: list = None

    @property
    def tensors(self):
        return [x for x in self.leaves if isinstance(x, torch.Tensor)]

    def __call__(self, tensors):
        rest = iter(tensors)
        leaves = [next(rest) if isinstance(x, torch.Tensor) else x for x in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        return [x for x in pytree.tree_leaves(self.function(*args, **kwargs)) if x is not None]


class _Together(torch.nn.Module):
    def __init__(self, cases):
        super().__init__()
        self.cases = cases

    def forward(self, groups):
        return [x for case, group in zip(self.cases, groups, strict=True) for x in case(group)]


class _Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.operators.add(operator)
        return operator(*args, **(kwargs or {}))


@cache
def entries():
    from torch.testing._internal.common_methods_invocations import op_db

    # What these return is memory that nothing has written, or is not a function of their values.
    return {x.full_name: x for x in op_db if not x.has_nondeterministic_output}


def _topk(a, *args, **kwargs):
    """PyTorch leaves the order of ties open, so the positions are judged by what they select."""
    values, positions = torch.topk(a, *args, **kwargs)
    return values, a.gather(args[1] if len(args) > 1 else -1, positions)


def _kthvalue(a, k, dim=-1, keepdim=False):
    """Likewise."""
    values, positions = torch.kthvalue(a, k, dim, keepdim)
    return values, a.gather(dim, positions if keepdim or not a.ndim else positions.unsqueeze(dim))


def _sort(a, dim=-1, descending=False, stable=False):
    """Likewise, unless it is asked to be stable."""
    values, positions = torch.sort(a, dim=dim, descending=descending, stable=stable)
    return values, positions if stable else a.gather(dim, positions)


def _plain(leaf):
    """A tensor with storage of its own, as a compiled model's inputs have."""
    if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided:
        return leaf.detach().clone(memory_format=torch.contiguous_format)
    return leaf


def cases(name, variant, count, seed=0):
    """A seeded choice of `count` samples of an entry, among those that we claim to accept."""
    entry, dtype = entries()[name], getattr(torch, variant, torch.float32)
    if dtype not in entry.supported_dtypes("cpu"):
        return []
    torch.manual_seed(seed)
    samples = list(enumerate(entry.sample_inputs("cpu", dtype)))
    random.Random(f"{seed} {name} {variant}").shuffle(samples)
    found = []
    for number, sample in samples:
        leaves, structure = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
        function = {"topk": _topk, "kthvalue": _kthvalue, "argsort": _sort, "sort": _sort}.get(
            name, entry.op
        )
        case = Case(f"{name} {variant} #{number}", function, list(map(_plain, leaves)), structure)
        copies = list(map(_plain, case.tensors))
        try:
            with _Calls() as calls:
                case.expected = case(copies)
        except Exception:  # the sample needs what this build of PyTorch lacks
            continue
        is_random = any(torch.Tag.nondeterministic_seeded in x.tags for x in calls.operators)
        called = {x.overloadpacket.__name__.removesuffix("_") for x in calls.operators}
        writes = any(_difference(*pair) for pair in zip(copies, case.tensors, strict=True))
        if case.expected and not (is_random or writes) and called <= accepted_operators():
            found.append(case)
        if len(found) == count:
            break
    return found


def judge(batch, dynamic):
    """Yields each case with its outcome and the reason. A batch that fails is halved."""
    groups = [case.tensors for case in batch]
    lengths = [[dict.fromkeys(range(x.ndim), torch.export.Dim.AUTO) for x in g] for g in groups]
    outcome = "not exported"
    try:
        shapes = (lengths,) if dynamic else None
        program = torch.export.export(_Together(batch), (groups,), dynamic_shapes=shapes)
        outcome = "wrong"
        results = takeput.compile(program)(*pytree.tree_leaves(groups))
    except Exception as error:
        if len(batch) > 1:
            yield from judge(batch[: len(batch) // 2], dynamic)
            yield from judge(batch[len(batch) // 2 :], dynamic)
            return
        if outcome == "wrong" and _fails_in_pytorch(program, groups):
            outcome = "not exported"
        is_named = isinstance(error, NotImplementedError) and str(error).startswith("from_torch:")
        yield batch[0], "refused" if is_named else outcome, f"{type(error).__name__}: {error}"
        return
    rest = iter(results if isinstance(results, tuple) else [results])
    for case in batch:
        own = [next(rest) for _ in case.expected]
        differences = " ".join(map(_difference, own, case.expected)).strip()
        outcome = "rounded otherwise" if differences and _is_rounding(case, own) else "wrong"
        yield case, outcome if differences else "right", differences


def _is_rounding(case, results):
    """Some of PyTorch's kernels round each step to 16 bits, or resample bytes in fixed point."""
    if re.search(r"(bilinear|bicubic) uint8", case.label):
        return (results[0].int() - case.expected[0].int()).abs().max() <= 1
    halves = torch.float16, torch.bfloat16
    if not any(x.dtype in halves for x in case.tensors):
        return False
    exact = case([x.float() if x.dtype in halves else x for x in case.tensors])
    pairs = zip(results, exact, case.expected, strict=True)
    return not any(_difference(x, y.to(like.dtype)) for x, y, like in pairs)


def _fails_in_pytorch(program, groups):
    try:
        program.module()(groups)
    except Exception:
        return True
    return False


def _difference(result, expected):
    if not isinstance(expected, torch.Tensor):
        return "" if result.item() == expected else f"{result} is not {expected}"
    tolerance = _TOLERANCES.get(expected.dtype, 0)
    try:
        torch.testing.assert_close(
            torch.as_tensor(result), expected, rtol=tolerance, atol=tolerance, equal_nan=True
        )
    except AssertionError as error:
        return str(error)
    return ""


def sweep(names, variant, count, seed=0):
    batch = []
    for name in names:
        batch += cases(name, variant, count, seed)
        while len(batch) >= _BATCH:
            yield from judge(batch[:_BATCH], variant == "dynamic")
            del batch[:_BATCH]
    if batch:
        yield from judge(batch, variant == "dynamic")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="OpInfo entries; all of them by default")
    parser.add_argument("--samples", type=int, help="at most this many of each entry and variant")
    parser.add_argument("--variants", default=",".join(VARIANTS))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable()
    wrong = 0
    for variant in options.variants.split(","):
        counts, covered = Counter(), set()
        names = options.names or entries()
        for case, outcome, reason in sweep(names, variant, options.samples, options.seed):
            counts[outcome] += 1
            covered.add(case.label.split()[0])
            if outcome != "right":
                print(f"{outcome}: {case.label}: {' '.join(reason.split())[:300]}", flush=True)
        totals = ", ".join(f"{counts[outcome]} {outcome}" for outcome in OUTCOMES)
        print(f"{variant}: {len(covered)} entries; {totals}", flush=True)
        wrong += counts["wrong"]
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
