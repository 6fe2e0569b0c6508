"""Checked changes of lengths, for imported models."""

from collections.abc import Sequence

from tvm import te, tirx

from ..spec import Dim
from ..tir import FALSE, Coords, Expr, Requirement, all_of, constant, equal, guarded, i64, simplify
from ._symbolic import MAX_AXIS_LENGTH, SymbolicChecks
from ._tensors import compute


def as_lengths(vector: te.Tensor) -> te.Tensor:
    """Returns the entries of `vector`, each checked to be a valid length, followed by a 0."""
    entries = [i64(vector(i64(k))) for k in range(int(vector.shape[0]))]
    template = "model: a computed length is out of range (%lld is outside %lld to %lld)"
    fit = all_of(Requirement(x, i64(0), i64(MAX_AXIS_LENGTH), template).marker() for x in entries)
    return compute(
        [len(entries) + 1],
        lambda c: guarded(fit, _pick(c[0], [*entries, i64(0)]), i64(0)),
        "lengths",
    )


def conform(a: te.Tensor, shape: Sequence[Dim]) -> te.Tensor:
    """`a` broadcast to the lengths that a model expects of it, which the kernel checks."""
    check, own = SymbolicChecks("model"), [i64(dim) for dim in a.shape]
    wanted = [i64(dim) for dim in shape][len(shape) - len(own) :]
    stretches = [
        FALSE if equal(dim, x) else dim.equal(1) for dim, x in zip(own, wanted, strict=True)
    ]
    for dim, length, is_one in zip(own, wanted, stretches, strict=True):
        check.same(
            simplify(tirx.Select(is_one, length, dim)), length, "two lengths that must agree differ"
        )

    def value(coords: Coords) -> Expr:
        pairs = zip(stretches, coords[len(coords) - len(own) :], strict=True)
        source = [tirx.Select(is_one, i64(0), coord) for is_one, coord in pairs]
        return guarded(check.holds(), a(*source), constant(0, str(a.dtype)))

    return compute(shape, value, "model")


def _pick(choice: Expr, options: Sequence[Expr]) -> Expr:
    picked = options[0]
    for number, option in enumerate(options[1:], 1):
        picked = tirx.Select(choice.equal(number), option, picked)
    return picked
