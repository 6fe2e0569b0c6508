"""Makes each operator's later calls with absurd lengths and counts, under a cap on memory.

Each must end as a first call would. Run as a program, since a failure may well be a crash.
"""

import random
import resource
import sys

import numpy as np

from takeput import runtime
from takeput.arrays import run
from topi.spec import OPERATORS

TRIALS = 150
SPARE_BYTES = 1 << 30
COUNTS = [-(2**63), -(2**32), -1, 0, 2**31, 2**40, 2**48, 2**60, 2**61, 2**62 + 1, 2**63 - 1]
COUNTS += [2**63, 2**64 + 3]
# Their products wrap to nothing, or to little. Between them and 5, a right call would take hours.
LENGTHS = [2**49, 2**56, 2**59, 2**59 + 1]
QUANTIZED = {"bits": 8, "block": 2, "width": 2}

# An operand is a type and a letter for each axis, or a count, which is a letter alone.
TYPES = {"f": "float32", "h": "float16", "i": "int64", "m": "int64", "u": "uint8", "b": "bool"}
CASES = {
    "take": ("f:nw i:e -", {"axis": 0, "mode": "raise"}),
    "take_along_axis": ("f:nw i:ew -", {"axis": 0}),
    "gather_elements": ("f:nw i:ev -", {}),
    "gather_nd": ("f:nw i:e2 -", {}),
    "index": ("f:nw i:e1 i:1v", {"form": "_,_"}),
    "gather": ("f:nw - i:e", {"recipe": "along 0 0", "mode": "strict"}),
    "positions": ("f:nw i:e", {"recipe": "flat", "mode": "raise"}),
    "product_remainder": ("f:e m:e", {}),
    "put": ("h:nw i:ev h:ve", {"accumulate": True}),
    "index_add": ("h:nw i:e h:ew -", {"axis": 0}),
    "index_copy": ("f:nw i:e f:ew", {"axis": 0}),
    "index_fill": ("f:nw i:e f:", {"axis": 0}),
    "index_reduce": ("f:nw i:e f:ew", {"axis": 0, "reduce": "mean"}),
    "scatter_elements": ("f:nw i:ev f:ev", {"reduction": "mean"}),
    "scatter_nd": ("f:nw i:e1 f:ew", {"reduction": "add"}),
    "index_put": ("h:nw i:e1 i:1v h:", {"form": "_,_", "accumulate": True}),
    "scatter": ("f:nw f:ew i:e", {"recipe": "along 0 0", "mode": "skip", "reduction": "max"}),
    "embedding_bag": ("f:nw i:e i:s f:e", {"padding_idx": 1, "include_last_offset": True}),
    "bag_members": ("f:nw i:e i:s", {"mode": "raise", "padding_idx": 1}),
    "bag_winners": ("f:nw i:se -", {"mode": "skip"}),
    "quantized_take": ("f:n1 u:n2 i:e f:n1 - -", QUANTIZED),
    "quantized_bag": ("f:n1 u:n2 i:se f:n1 - - -", QUANTIZED),
    "mask_starts": ("b:nw", {}),
    "mask_positions": ("b:n i:2 s", {}),
    "mask_read": ("f:nw b:n i:2 s", {}),
    "group": ("i:e s", {}),
    "sorted_offsets": ("i:e s", {}),
    "segment_ids": ("i:e s", {}),
    "segment_reduce": ("f:ew i:e s - - -", {"reduce": "mean"}),
    "segment_argmax": ("f:ew i:e s - -", {}),
    "segment_argmin": ("f:ew i:e s i:e i:t", {}),
    "segment_softmax": ("f:ew i:e s - -", {}),
    "softmax_change": ("f:ew f:ew i:e s - -", {}),
    "gather_reduce": ("f:nw i:e i:e s f:e - - - -", {}),
    "gather_dot": ("f:nw i:e f:sw i:e - - - -", {}),
    "winner_sums": ("f:nw i:e i:e - f:sw - - - - i:t", {}),
    "expression": (
        "f:nw i:e f:e i:ev f:sw",
        {"text": "y[i[e], k] += w[e] * x[j[e, m], k]", "names": "y i w j x"},
    ),
    "table_rows": ("i:e i:t i:n3", {}),
    "update_rows": ("f:n2 i:e f:s2 i:e f: - - -", {"width": 2}),
}
GOOD = {"n": 3, "w": 4, "e": 5, "v": 2, "s": 3, "t": 4}


def operands_of(text, length_of, count_of, is_broadcast):
    def operand(word):
        kind, is_array, axes = word.partition(":")
        if not is_array:
            return None if word == "-" else count_of(word)
        shape = [int(x) if x.isdigit() else length_of(x) for x in axes]
        element = np.array({"f": 1, "h": 1, "m": -1}.get(kind, 0), TYPES[kind])
        return np.broadcast_to(element, shape) if is_broadcast else np.full(shape, element)

    return tuple(map(operand, text.split()))


def outcome(operator, operands, attributes, in_place):
    if in_place:
        operands = operands[0].copy(), *operands[1:]
    try:
        results = run(operator, operands, attributes, operands[0] if in_place else None)
    except (ValueError, IndexError, MemoryError) as error:
        return type(error)
    if operator.name in ("mask_positions", "mask_read"):  # it fills only as many as the mask has
        return [results.shape]
    return [(x.shape, x.tobytes()) for x in (results if isinstance(results, tuple) else [results])]


def try_out(name, is_broadcast, in_place):
    """How many of the later calls were refused."""
    operator, (text, given), choose = OPERATORS[name], CASES[name], random.Random(0)
    defaults = {key: x.default for key, x in operator.signature.parameters.items()}
    attributes = tuple((defaults | given)[key] for key in operator.attributes)
    lengths = [2, 3, 5, *LENGTHS] if is_broadcast else [0, 2, 3, 5]
    good, refused = operands_of(text, GOOD.get, GOOD.get, is_broadcast), 0

    def varied(shared, pool):
        return lambda letter: choose.choice(pool) if choose.random() < 0.15 else shared[letter]

    for _ in range(TRIALS):
        shared = {x: choose.choice(lengths) if choose.random() < 0.3 else GOOD[x] for x in GOOD}
        count_of = varied(shared if choose.random() < 0.5 else {"s": choose.choice(COUNTS)}, COUNTS)
        try:
            operands = operands_of(text, varied(shared, lengths), count_of, is_broadcast)
        except ValueError:  # too large even for NumPy to describe
            continue
        shapes = [getattr(x, "shape", x) for x in operands]
        print(name, shapes, file=sys.stderr)
        runtime.kernels.recipes.clear()
        assert isinstance(first := outcome(operator, good, attributes, in_place), list), first
        later = outcome(operator, operands, attributes, in_place)
        runtime.kernels.recipes.clear()
        assert later == outcome(operator, operands, attributes, in_place), (name, shapes, later)
        refused += isinstance(later, type)
    return refused


if __name__ == "__main__":
    is_broadcast, names = sys.argv[1] == "broadcast", sys.argv[2:] or list(OPERATORS)
    with open("/proc/self/statm") as pages:
        size = int(pages.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (size + SPARE_BYTES, resource.RLIM_INFINITY))
    # In place, the short path asks for no result's shape. It cannot write to a broadcast array.
    writes = set() if is_broadcast else {"index_add", "update_rows"}
    print(sum(try_out(name, is_broadcast, name in writes) for name in names))
