"""Times takeput beside its peers. Run it on an otherwise idle machine."""

import argparse
import sys
import warnings

from . import rows
from .peers import PEERS, THREADS
from .timing import ROUNDS
from .workloads import ROWS, VARIATIONS

_EVERY = ROWS | VARIATIONS


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suite", nargs="?", default="rows", choices=["rows", "variations", "costs", "models"]
    )
    parser.add_argument("--only", nargs="+", metavar="NAME", help="these rows or models")
    parser.add_argument("--peers", nargs="+", choices=list(PEERS), default=list(PEERS))
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--scale", type=float, default=1, help="shrink or grow the rows")
    parser.add_argument("--chart", metavar="FILE", help="draw the ratios")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "index_reduce.* is in beta")
    print(f"{THREADS} threads\n")
    if args.suite == "costs":
        from . import costs

        print(costs.report(args.rounds))
    elif args.suite == "models":
        from . import models

        print(models.report(args.only, args.rounds))
    else:
        names = args.only or (ROWS if args.suite == "rows" else VARIATIONS)
        if unknown := set(names) - set(_EVERY):
            parser.error(f"unknown rows {sorted(unknown)}; there are {', '.join(_EVERY)}")
        results = []
        for name in names:
            results.append(
                rows.measure(_EVERY[name].scaled(args.scale, args.scale), args.peers, args.rounds)
            )
            print(f"{name}: {results[-1].ratio:.2f}", file=sys.stderr)
        print(rows.report(results, args.peers))
        if args.chart:
            rows.draw(results, args.chart)


main()
