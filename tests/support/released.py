"""What the files in `tests/saved` were made from."""

import argparse
import inspect
from importlib import import_module

import numpy as np

PUBLIC = [
    "takeput",
    "takeput.nn",
    "takeput.torch_scatter",
    "topi",
    "schedules",
    "schedules.llvm",
    "schedules.cuda",
    "relay_ops",
    "relay_ops.frontend",
    "relay_ops.transform",
]
_MADE_BY_US = ("CompiledModel", "QuantizedTable")
INPUTS = [
    np.arange(20.0).reshape(5, 4),
    np.array([3, 0, -2]),
    np.arange(12.0).reshape(3, 4) / 4,
    np.array([[1, 0, 1, 2], [1, 3, 0, 2]]),
    np.array([True, False, True, True, False]),
]


def every_operator(ops, a, index, rows, spread, mask):
    points = np.array([[4, 1], [0, -1], [4, 1]])
    return [
        ops.take(a, index, 0, "raise"),
        ops.take(np.arange(6.0), index, None, "clip"),
        ops.take(a, np.array([9, 1]), -1, "fill", fill_value=2.5),
        ops.take_along_axis(a, spread, 0, "wrap"),
        ops.gather_elements(a, spread, 1),
        ops.gather_nd(a, points),
        ops.index(a, (index, None, slice(None, 0, -2))),
        ops.index(a, (mask, ...)),
        ops.embedding_bag(a, spread, reduce="max"),
        ops.embedding_bag(a, index, np.array([0, 2]), weights=np.array([1.0, 2, 3])),
        ops.put(a, index, 7, True),
        ops.index_add(a, 0, index, rows, 2),
        ops.index_copy(a, 0, index, rows),
        ops.index_fill(a, 1, index, -1),
        ops.index_reduce(a, 0, index, rows, "mean", False),
        ops.scatter_elements(a, spread, rows, 0, "mul"),
        ops.scatter_nd(a, points, np.array([1.0, 50, 60]), "max"),
        ops.index_put(a, mask, 0.5),
    ]


NARROW_INPUTS = [np.uint8([[200, 1], [200, 1], [200, 2]]), np.array([0, 0, 0])]


def narrow_totals(ops, table, ids):
    """The releases gave each of these the type of `table`."""
    return [
        total
        for reduce in ("sum", "mean")
        for total in (
            ops.segment_reduce(table, ids, 1, reduce),
            ops.gather_reduce(table, ids, ids, 1, reduce),
            ops.embedding_bag(table, ids, [0], reduce),
        )
    ]


def signatures():
    """Each public callable's parameters, and each command's, as [name, kind, default]."""
    found = {}
    for package in PUBLIC:
        module = import_module(package)
        for name in module.__all__:
            found |= _callables(f"{package}.{name}", getattr(module, name))
    return found | _commands()


def _callables(path, value):
    if inspect.ismodule(value) or isinstance(value, property):
        return {path: []}
    found = {}
    if inspect.isclass(value):
        for name, member in vars(value).items():
            if name == "__call__" or (not name.startswith("_") and _is_method(member)):
                found |= _callables(f"{path}.{name}", member)
        if value.__name__ in _MADE_BY_US or issubclass(value, Warning):
            return found | {path: []}
    parameters = inspect.signature(value).parameters.values()
    return found | {path: [[x.name, x.kind.name, _default(x)] for x in parameters]}


def _is_method(member):
    return inspect.isfunction(member) or isinstance(member, property)


def _default(parameter):
    return None if parameter.default is parameter.empty else repr(parameter.default)


def _commands():
    parser = import_module("takeput.cli._arguments")._parser()
    (commands,) = (x for x in parser._actions if isinstance(x, argparse._SubParsersAction))
    return {
        f"takeput {name}": [
            [
                " ".join(x.option_strings) or x.dest,
                "KEYWORD_ONLY" if x.option_strings else "POSITIONAL_ONLY",
                None if x.required else repr(x.default),
            ]
            for x in command._actions
        ]
        for name, command in commands.choices.items()
    }
