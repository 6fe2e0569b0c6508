"""The attributes with which a definition tells a schedule what its loops mean.

Saved modules hold them, so their names and values must not change.
"""

# Wraps one update of a scatter. Its value is the combiner.
COMBINE = "takeput.combine"
# Wraps a COMBINE that adds to totals in scratch. Its value is `include_self`.
ACCUMULATE = "takeput.accumulate"
# Wraps the loops of a scatter whose updates may combine in any order fixed by the input alone.
TOTAL = "takeput.total"
# Wraps one step of an argmax or argmin. It evaluates the target and the candidate's value.
WINNER = "takeput.winner"
# Wraps the counting step of a counting sort.
GROUP = "takeput.group"
# Wraps the sum of a row's gradients. It evaluates the table's element, the term, the learning
# rate, epsilon, and for row-wise Adagrad the row's accumulator.
ROW_STEP = "takeput.row_step"
# Wraps loops that only an unscheduled function needs: a schedule does their work in its own way.
UNSCHEDULED = "takeput.unscheduled"
# Wraps an if/else on lengths whose branches are whole loop nests. Means saved in format 1 have it.
EITHER = "takeput.either"
