"""A compiled model's metadata: its signature, and the hardware that it needs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

FORMAT_VERSION = 3


class TensorSpec(NamedTuple):
    """The name, type and shape of a model's input, output or state.

    A length is a number, a name that equal lengths share, or None if it is known only at run time.
    The type and the shape are None where the model does not record them.
    """

    name: str
    dtype: str | None
    shape: tuple[int | str | None, ...] | None

    def __str__(self) -> str:
        lengths = ", ".join("?" if x is None else str(x) for x in self.shape or ())
        return f"{self.name}: {self.dtype or '?'}[{'...' if self.shape is None else lengths}]"


class KernelUse(NamedTuple):
    name: str
    calls: int
    rules: str


@dataclass(frozen=True)
class Manifest:
    inputs: tuple[TensorSpec, ...]
    fresh_outputs: tuple[bool, ...]  # False for an output that may be an input, a weight or state
    device: str
    architecture: str
    cpu_features: tuple[str, ...]
    tvm_version: str
    format_version: int = FORMAT_VERSION
    # Since format 2
    outputs: tuple[TensorSpec, ...] = ()
    optional_inputs: tuple[TensorSpec, ...] = ()
    state: tuple[TensorSpec, ...] = ()
    indexing_kernels: tuple[KernelUse, ...] = ()
    gpu_architecture: str | None = None  # the oldest architecture that runs the model

    def as_json(self) -> dict[str, Any]:
        def plain(value: Any) -> Any:
            if isinstance(value, TensorSpec | KernelUse):
                return value._asdict()
            return list(map(plain, value)) if isinstance(value, tuple) else value

        return {field.name: plain(getattr(self, field.name)) for field in fields(self)}

    @staticmethod
    def from_json(stored: Mapping[str, Any]) -> "Manifest":
        """Parses a stored manifest. Raises TypeError or KeyError if it is damaged."""
        read = {name: _READERS.get(name, _same)(value) for name, value in stored.items()}
        unnamed = (TensorSpec(f"output_{k}", None, None) for k in range(len(read["fresh_outputs"])))
        manifest = Manifest(**{"outputs": tuple(unnamed), **read})
        counts_agree = len(manifest.outputs) == len(manifest.fresh_outputs)
        if manifest.device not in ("cpu", "cuda") or not counts_agree:
            raise TypeError("its fields contradict each other")
        return manifest


def _same(value: Any) -> Any:
    return value


def _typed(kind: Any, value: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"unexpected {value!r}")
    return value


def _spec(stored: Mapping[str, Any]) -> TensorSpec:
    name, dtype, shape = stored["name"], stored["dtype"], stored["shape"]
    lengths = (
        None if shape is None else tuple(_typed(int | str | None, x) for x in _typed(list, shape))
    )
    return TensorSpec(_typed(str, name), _typed(str | None, dtype) or None, lengths)


_READERS = {
    **dict.fromkeys(
        ("inputs", "outputs", "optional_inputs", "state"), lambda xs: tuple(map(_spec, xs))
    ),
    "fresh_outputs": lambda xs: tuple(_typed(bool, x) for x in xs),
    "cpu_features": lambda xs: tuple(_typed(str, x) for x in _typed(list, xs)),
    "gpu_architecture": lambda x: x and _typed(re.Match, re.fullmatch(r"sm_\d+[af]?", x))[0],
    "indexing_kernels": lambda xs: tuple(KernelUse(**x) for x in xs),
}
