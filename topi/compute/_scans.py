"""Running totals along an axis, which models use to make indices."""

from tvm import te, tirx

from ..spec import accumulator, is_float
from ..tir import Buffer, Code, combine, constant, i64, is_constant
from ._rows import Rows
from ._tensors import extern


def running(a: te.Tensor, axis: int, combiner: str, dtype: str, exclusive: int) -> te.Tensor:
    """The running sum (`add`) or product (`mul`). Narrow floats accumulate in float32.

    Each part of a row is totalled alone, and then combined with the totals of the parts before it.
    """
    wide = accumulator(dtype)
    # A part's own product of floats may overflow where that of the whole row does not.
    is_whole = combiner == "mul" and is_float(dtype)
    rows, first = Rows(a, axis, a.shape[axis] if is_whole else 0), constant(combiner == "mul", wide)
    is_whole = is_whole or is_constant(rows.parts, 1)

    def write(code: Code, totals: Buffer, *scratch: Buffer) -> None:
        unrounded = scratch[-1] if len(scratch) > 1 else totals
        with rows.each_part(code) as part:
            total = code.cell("total", first)
            with code.between("k", part.start, part.start + part.size) as k:
                before = code.let("before", total[0])
                code.store(total, 0, combine(combiner, before, a(*part.at(k)).astype(wide)))
                value = before if exclusive else total[0]
                code.store(totals, part.at(k), value.astype(dtype))
                if unrounded is not totals:
                    with code.when(part.number > 0):
                        code.store(unrounded, part.at(k), value)
            if scratch:
                code.store(scratch[0], [part.row, part.number], total[0])
        if scratch:
            with rows.each_part(code, tirx.Select(rows.parts > 1, rows.parts, i64(0))) as part:
                base = code.cell("base", first)
                with code.loop("earlier", part.number) as earlier:
                    code.store(base, 0, combine(combiner, base[0], scratch[0][part.row, earlier]))
                with code.when(part.number > 0), code.loop("k", part.size) as k:
                    at = part.at(part.start + k)
                    code.store(
                        totals, at, combine(combiner, base[0], unrounded[tuple(at)]).astype(dtype)
                    )

    outputs = [(a.shape, dtype)]
    if not is_whole:
        outputs += [((rows.count, rows.parts), wide), *[(a.shape, wide)] * (wide != dtype)]
    return extern("running", outputs, write)[0]
