"""The command line: its arguments, and how an error is shown."""

import argparse
import sys
import traceback
from importlib import import_module
from pathlib import Path

from .. import __version__
from ._progress import reporting

_TARGET_HELP = 'llvm (this CPU), cuda, or JSON such as \'{"kind": "llvm", "mcpu": "x86-64-v3"}\''


class _Default(str):
    """Marks an option's default, to distinguish it from the same value given explicitly."""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "takeput", description="Compile and run models with checked, fast indexing."
    )
    parser.add_argument("--version", action="version", version=f"takeput {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, model_help: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary)
        added.add_argument("model", type=Path, metavar="MODEL", help=model_help)
        added.add_argument(
            "-v",
            "--verbose",
            action="store_true",
            help="show every step, the libraries' logs and an error's trace",
        )
        compiler = added.add_argument_group("compiler options")
        compiler.add_argument("--target", default=_Default("llvm"), help=_TARGET_HELP)
        compiler.add_argument(
            "--deterministic", action="store_true", help="on cuda, sum in the sequential order"
        )
        compiler.add_argument(
            "--no-check-indices",
            dest="check_indices",
            action="store_false",
            help="trust that every index is in range",
        )
        return added

    source = "an .onnx or .pt2 file"
    compiling = command("compile", "compile a model into one shared library", source)
    compiling.add_argument("-o", "--output", type=Path, required=True, metavar="FILE")
    compiling.add_argument(
        "--verify",
        type=Path,
        metavar="INPUTS.npz",
        help="save only if the results on these arrays are those of the model's own runtime",
    )
    running = command("run", "run a model on arrays", f"{source}, or a compiled model")
    running.add_argument(
        "inputs", type=Path, metavar="INPUTS.npz", help="one array for each input, by name"
    )
    running.add_argument(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="OUT.npz",
        help="gets one array for each output, by name",
    )
    command(
        "show",
        "print a model's TIR or CUDA source, or a compiled model's signature",
        f"{source}, or a compiled model",
    )
    commands.add_parser("demo", help="compile a small built-in model, check it and time it")
    caching = commands.add_parser("cache", help="show the cache of compiled kernels, or clear it")
    caching.add_argument("--clear", action="store_true", help="remove every entry")
    return parser


def main(arguments: list[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    options.target_given = not isinstance(getattr(options, "target", None), _Default)
    # Import after parsing, so that neither --help nor `takeput cache` waits for TVM to load.
    commands = import_module("._cache" if options.command == "cache" else "._commands", __package__)
    verbose = getattr(options, "verbose", False)
    try:
        with reporting(verbose):
            getattr(commands, options.command)(options)
    except BrokenPipeError:
        return 1
    except Exception as error:
        if verbose:
            traceback.print_exc()
        lines = str(error).strip().splitlines() or [type(error).__name__]
        print(f"takeput: {lines[0]}", file=sys.stderr)
        return 1
    return 0
