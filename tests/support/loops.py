"""Random texts of expressions, and the plain Python loops that they stand for.

Python itself runs each line here, so nothing of takeput's parser is shared.
"""

import itertools
import math
import random
import re
from typing import NamedTuple

import numpy as np
import torch

# The axes of each array, by the index that runs along them. The integers point into `n`.
FLOATS = {"a": "e", "v": "n", "u": "k", "x": "nk", "t": "ek", "w": "ej"}
INTEGERS = {"i": "e", "q": "n", "p": "ej"}
NUMBERS = {"alpha": 0.75, "shift": 2}
MODES = ["raise", "raise", "strict", "clip", "wrap", "fill", "skip", "skip"]
STARTS = {"=": 0.0, "+=": 0.0, "*=": 1.0, "max": -math.inf, "min": math.inf}


class Statement(NamedTuple):
    name: str
    axes: str
    subscripts: list
    sign: str
    value: str

    def __str__(self):
        target = f"{self.name}[{', '.join(self.subscripts) or '()'}]"
        if self.sign in ("max", "min"):
            return f"{target} = {self.sign}({target}, {self.value})"
        return f"{target} {self.sign} {self.value}"

    @property
    def indices(self):
        return list(dict.fromkeys(re.findall(r"\b[ejkn]\b", str(self))))


class Case(NamedTuple):
    statements: list
    mode: str
    has_first_values: bool

    @property
    def text(self):
        return "\n".join(map(str, self.statements))

    def operands(self, rng, lengths, strays=False):
        """With `strays`, some indices are negative or out of range."""
        names, given = set(re.findall(r"[a-z]+", self.text)), {}
        for name, axes in (FLOATS | INTEGERS).items():
            shape, n = [lengths[x] for x in axes], lengths["n"]
            if name in names and name in FLOATS:
                given[name] = rng.uniform(0.5, 1.5, shape) * rng.choice([-1, 1], shape)
            elif name in names:
                given[name] = rng.integers(0, max(n, 1), shape)
                if strays:
                    given[name] += rng.choice([-2 * n - 1, -n, 0, 0, 0, 0, 0, n + 1], shape)
        given |= {name: x for name, x in NUMBERS.items() if name in names}
        for line in self.statements:
            given[line.name] = tuple(lengths[x] for x in line.axes)
        if self.has_first_values:
            given["y"] = rng.uniform(0.5, 1.5, given["y"])
        return given

    def run(self, given, lengths):
        """The result, as a tensor that autograd has followed turn by turn."""
        scope = dict(_FUNCTIONS)
        for name, x in given.items():
            is_array = isinstance(x, np.ndarray | torch.Tensor)
            scope[name] = _Array.of(x, self.mode) if is_array else x
        for line in self.statements:
            if type(shape := scope[line.name]) is tuple:
                start = torch.full(shape, STARTS[line.sign], dtype=torch.float64)
                scope[line.name] = _Array.of(start, self.mode)
            target, places = scope[line.name], f"({''.join(x + ',' for x in line.subscripts)})"
            places, value = (compile(x, "text", "eval") for x in (places, line.value))
            for turn in itertools.product(*(range(lengths[x]) for x in line.indices)):
                here = scope | dict(zip(line.indices, turn, strict=True))
                try:
                    new = _real(eval(value, here))
                    at = target.resolved(eval(places, here))
                except _LeftOut:
                    continue
                target.cells[at] = _COMBINE[line.sign](target.cells[at], new)
        return scope["y"].tensor()


def draw(seed):
    """A case whose last line reads every earlier target."""
    choose = random.Random(seed)
    while True:
        arrays, statements = dict(FLOATS), []
        for name in ["m", "s"][: choose.choice([0, 0, 1, 1, 2])]:
            statements.append(_Writer(choose, arrays).statement(name))
            arrays[name] = statements[-1].axes
        last = _Writer(choose, arrays, [x.name for x in statements]).statement("y")
        statements.append(last)
        if choose.random() < 0.2:
            statements.append(_Writer(choose, arrays).statement("y", last.axes))
        if all(map(_is_valid, statements)):
            return Case(statements, choose.choice(MODES), choose.random() < 0.4)


def _is_valid(line):
    text = str(line)
    stands_alone = all(
        re.search(rf"(\[|\w, ){x}(\]|, \w+\]|, \w+\[)", re.sub(r"(min|max)\(.*?\)", "", text))
        or x in line.subscripts
        for x in line.indices
    )
    in_target = all(re.search(rf"\b{x}\b", " ".join(line.subscripts)) for x in line.indices)
    is_float = re.search(r"\b[avuxtwms]\[", line.value)
    is_finite = (
        line.name == "y" or line.sign not in ("max", "min") or line.subscripts == list(line.axes)
    )
    return stands_alone and is_float and is_finite and (line.sign != "=" or in_target)


class _Writer:
    def __init__(self, choose, arrays, must_read=()):
        self.choose, self.arrays, self.must_read = choose, arrays, must_read

    def statement(self, name, axes=None):
        choice = self.choose.choice
        self.indices = choice(["e", "ek", "ek", "ej", "ejk", "nk", "n", "en"])
        shapes = ["e", "ek", "n", "nk", "nk", "kn", "ej", "k", ""]
        fitting = [x for x in shapes if set(x) <= {*self.indices, "n"}]
        axes = choice(fitting) if axes is None else axes
        self.indices += "".join(x for x in axes if x != "n")
        value = self.real(choice([1, 2, 2, 3]))
        for other in self.must_read:
            value = f"{value} {choice('+*')} {self.element(other, self.arrays[other])}"
        sign = choice(["=", "=", "+=", "+=", "+=", "+=", "*=", "max", "min"])
        return Statement(name, axes, [self.subscript(x) for x in axes], sign, value)

    def element(self, name, axes):
        return f"{name}[{', '.join(map(self.subscript, axes)) or '()'}]"

    def subscript(self, axis):
        if axis in self.indices and (axis != "n" or self.choose.random() < 0.5):
            return axis if self.choose.random() < 0.95 else f"{axis} // 2"
        return self.integer(self.choose.choice([0, 0, 0, 1, 2])) if axis == "n" else "0"

    def integer(self, depth):
        choice = self.choose.choice
        if not depth:
            name = choice([k for k, axes in INTEGERS.items() if set(axes) <= set(self.indices)])
            return f"{name}[{', '.join(INTEGERS[name])}]"
        first, index = self.integer(depth - 1), choice(self.indices)
        return choice(
            [
                f"q[{first}]",
                f"q[{first}]",
                f"({first} + {index}) % 3",
                f"{first} // shift",
                f"({first} - 1)",
                f"min({first}, 2)",
                f"({index} // ({first} + 1))",
                f"({first} if {self.condition(0)} else 1)",
                f"int(abs({self.real(0)}) * 2)",
            ]
        )

    def condition(self, depth):
        choice, number = self.choose.choice, self.integer(0)
        plain = choice([f"{self.real(0)} > 0", f"0 <= {number} < 3", f"{number} % 2 == 0"])
        if not depth:
            return plain
        return choice(
            [plain, f"not {plain}", f"{plain} {choice(['and', 'or'])} {self.condition(0)}"]
        )

    def real(self, depth):
        choice = self.choose.choice
        if not depth:
            usable = [k for k, x in self.arrays.items() if set(x) <= {*self.indices, "n"}]
            return self.element(name := choice(usable), self.arrays[name])
        first, second = self.real(depth - 1), self.real(self.choose.randrange(depth))
        return choice(
            [
                *(f"({first} {sign} {second})" for sign in "+-***"),
                f"{first} / (2 + {second} ** 2)",
                f"({first} * alpha - {choice(self.indices)})",
                f"{choice(['tanh', 'sigmoid', 'sin', 'cos', 'erf', 'abs', '-'])}({first})",
                f"{choice(['log', 'sqrt'])}(1 + abs({first}))",
                f"exp(-({first}) ** 2)",
                f"(1 + abs({first})) ** tanh({second})",
                f"{choice(['min', 'max'])}({first}, {second} + 0.1)",
                f"({first} % 0.7 + floor({second} + 0.1))",
                *[f"({first} if {self.condition(1)} else {second})"] * 2,
            ]
        )


class _LeftOut(Exception):
    pass


class _Array(NamedTuple):
    cells: dict
    shape: tuple
    mode: str
    is_float: bool

    @staticmethod
    def of(array, mode):
        array = torch.as_tensor(array)
        is_float = array.is_floating_point()
        values = array.reshape(-1).unbind() if is_float else array.reshape(-1).tolist()
        cells = dict(zip(np.ndindex(*array.shape), values, strict=True))
        return _Array(cells, tuple(array.shape), mode, is_float)

    def resolved(self, key):
        return tuple(map(self._position, key if isinstance(key, tuple) else (key,), self.shape))

    def _position(self, index, length):
        if self.mode in ("clip", "wrap") and length:
            return min(max(index, 0), length - 1) if self.mode == "clip" else index % length
        index += length if index < 0 and self.mode in ("raise", "fill") else 0
        if 0 <= index < length:
            return index
        raise _LeftOut if self.mode in ("fill", "skip") else IndexError

    def __getitem__(self, key):
        try:
            return self.cells[self.resolved(key)]
        except _LeftOut:
            if self.mode == "skip":
                raise
            return _real(0) if self.is_float else 0

    def tensor(self):
        values = list(self.cells.values())
        return (
            torch.stack(values).reshape(self.shape) if values else torch.zeros(self.shape).double()
        )


def _real(value):
    return (
        value
        if isinstance(value, torch.Tensor)
        else torch.tensor(float(value), dtype=torch.float64)
    )


def _extreme(on_tensors, on_integers):
    return lambda a, b: on_integers(a, b) if isinstance(a, int) else on_tensors(a, _real(b))


_COMBINE = {"=": lambda _, new: new, "+=": torch.add, "*=": torch.mul}
_COMBINE |= {"max": torch.maximum, "min": torch.minimum}
_NAMES = ["exp", "log", "sqrt", "tanh", "sigmoid", "sin", "cos", "erf", "floor"]
_FUNCTIONS = {name: getattr(torch, name) for name in _NAMES}
_FUNCTIONS |= {"max": _extreme(torch.maximum, max), "min": _extreme(torch.minimum, min)}
_FUNCTIONS["int"] = lambda x: int(x.detach())
