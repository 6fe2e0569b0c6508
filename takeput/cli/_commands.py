"""The commands that work on models. For a compiled model they do not import the compiler."""

import logging
import zipfile
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .. import models

_log = logging.getLogger("takeput.compile")


def compile(options: Namespace) -> None:
    _check_output(options.output, options.model, *filter(None, [options.verify]))
    inputs = options.verify and _arrays(options.verify)
    model = _compiled(options, verify=inputs)
    _log.info("saving %s", options.output)
    model.save(options.output)
    print(f"{options.output}: inputs {', '.join(model.input_names) or 'none'}")
    print(*_kernel_lines(model.manifest), sep="\n")
    if inputs is not None:
        print(f"Its results on {options.verify} are those of the model's own runtime.")


def run(options: Namespace) -> None:
    _check_output(options.output, options.model, options.inputs)
    inputs = _arrays(options.inputs)
    model = models.load(options.model) if _is_compiled(options) else _compiled(options)
    result = model(**inputs)
    outputs = result if isinstance(result, tuple) else (result,)
    names = _distinct(model.output_names or [f"output_{k}" for k in range(len(outputs))])
    # np.savez would take an output called "file" as its own argument.
    with models.draft_of(options.output, ".npz") as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, array in zip(names, outputs, strict=True):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, np.asarray(array))


def show(options: Namespace) -> None:
    if not _is_compiled(options):
        print(models.kernel_source(options.model, **_compiler_options(options)))
        return
    manifest = models.read_trailer(options.model).manifest
    machine = f"{manifest.device} on {manifest.architecture}"
    print(f"{options.model}: format {manifest.format_version}, for {machine}")
    print("CPU features:", ", ".join(manifest.cpu_features) or "none")
    for title in ("inputs", "optional_inputs", "outputs", "state"):
        if specs := getattr(manifest, title):
            print(f"{title.replace('_', ' ').capitalize()}:", *specs, sep="\n  ")
    if manifest.format_version > 1:
        print(*_kernel_lines(manifest), sep="\n")


def demo(options: Namespace) -> None:
    from ._demo import report

    print(report())


def _compiled(options: Namespace, verify: Any = None) -> models.CompiledModel:
    _log.info("reading %s", options.model)
    return models.compile(options.model, **_compiler_options(options), verify=verify)


def _compiler_options(options: Namespace) -> dict[str, Any]:
    return {
        "target": str(options.target),
        "check_indices": options.check_indices,
        "deterministic": options.deterministic,
    }


def _is_compiled(options: Namespace) -> bool:
    if options.model.suffix in models.SOURCE_SUFFIXES or not options.model.exists():
        return False
    models.read_trailer(options.model)
    given = {
        "--target": options.target_given,
        "--no-check-indices": not options.check_indices,
        "--deterministic": options.deterministic,
    }
    if flags := ", ".join(flag for flag, is_given in given.items() if is_given):
        raise ValueError(f"{flags} cannot apply: {options.model} is compiled already")
    return True


def _distinct(names: Sequence[str]) -> list[str]:
    """Returns unique names for an .npz file, by appending underscores to repeated ones."""
    found: dict[str, None] = {}
    given = set(names)
    for name in names:
        unique = name
        while unique in found or (unique != name and unique in given):
            unique += "_"
        found[unique] = None
    return list(found)


def _kernel_lines(manifest: models.Manifest) -> list[str]:
    lines = [f"  {x.calls} x {x.name}: {x.rules}" for x in manifest.indexing_kernels]
    return ["Indexing kernels:", *lines] if lines else ["The model has no indexing operators."]


def _arrays(path: Path) -> dict[str, np.ndarray]:
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path}")
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is not an .npz file, or is truncated")
    return dict(np.load(path))


def _check_output(output: Path, *inputs: Path) -> None:
    if not output.parent.is_dir():
        raise FileNotFoundError(f"cannot write {output}: there is no folder {output.parent}")
    if output.is_dir() or output.resolve() in (path.resolve() for path in inputs):
        raise ValueError(f"cannot write {output}: it is a folder or one of the inputs")
