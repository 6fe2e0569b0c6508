"""Times takeput beside its peers. Run it on an otherwise idle machine."""

import argparse
import inspect
import os
import sys
import warnings
from importlib import import_module

from schedules.machine import thread_count

from .timing import ROUNDS

# glibc then keeps freed pages, so that no contender's time goes on faulting in its results.
_FAIR_RACE = "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=8000000000:glibc.malloc.hugetlb=1"
# Each is a module whose `report` takes some of the options, by name.
_SUITES = [
    "rows",
    "variations",
    "jobs",
    "draw",
    "expressions",
    "spellings",
    "costs",
    "start",
    "small",
    "segments",
    "models",
    "networks",
    "tables",
]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suite", nargs="?", default="rows", choices=_SUITES)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="these rows or models")
    parser.add_argument("--peers", nargs="+", metavar="NAME", help="these peers, for the rows")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--scale", type=float, default=1, help="shrink or grow the work")
    parser.add_argument("--seed", type=int, default=0, help="of the random draw")
    parser.add_argument("--default-malloc", action="store_true", help="leave the fair race")
    args = parser.parse_args()
    # A user's script starts with default settings, and so do those of `start`.
    is_fair = not (args.default_malloc or args.suite == "start")
    if is_fair and os.environ.get("GLIBC_TUNABLES") != _FAIR_RACE:
        os.execve(sys.executable, sys.orig_argv, os.environ | {"GLIBC_TUNABLES": _FAIR_RACE})
    warnings.filterwarnings("ignore", "(index_reduce|Sparse CSR).* is in beta")
    print(f"{thread_count()} threads\n")
    report = import_module(f".{args.suite.replace('variations', 'rows')}", __package__).report
    print(report(**{name: getattr(args, name) for name in inspect.signature(report).parameters}))


main()
