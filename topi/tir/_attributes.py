"""The attributes with which a definition tells a schedule what its loops mean.

Saved modules hold them, so their names and values must not change.
"""

# Around one update of a scatter. Its value is the combiner.
COMBINE = "takeput.combine"
# Around a COMBINE that adds to totals in scratch. Its value is `include_self`.
ACCUMULATE = "takeput.accumulate"
# Around the loops of a scatter whose order may be any that its input fixes.
TOTAL = "takeput.total"
# Around one step of an argmax or argmin. It evaluates the target and the candidate's value.
WINNER = "takeput.winner"
# Around the counting step of a counting sort.
GROUP = "takeput.group"
# Around the sum of a row's gradients. It evaluates the table's element, the term, the learning
# rate, epsilon, and for row-wise Adagrad the row's accumulator.
ROW_STEP = "takeput.row_step"
# Around loops that only an unscheduled function needs: a schedule does their work in its own way.
UNSCHEDULED = "takeput.unscheduled"
# Around an if/else on lengths whose sides are whole loop nests, in a mean of format 1.
EITHER = "takeput.either"
