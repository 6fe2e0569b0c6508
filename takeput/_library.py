"""The file of a saved model: a shared library, then its manifest as JSON, its length and a tag.

The manifest is read without loading the library, so a truncated file or the wrong CPU is refused
before any of its code can run. Every format version must stay readable.
"""

import json
import struct
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import tvm_ffi

from ._files import draft_of

FORMAT_VERSION = 1
_TAG = b"takeput\0"
_FOOTER = struct.Struct("<QQ8s")  # the library's length, the manifest's length, the tag


@dataclass(frozen=True)
class Manifest:
    inputs: list[dict[str, Any]]  # name, dtype, and shape: numbers and names, or None
    fresh_outputs: list[bool]  # False for an output that may be an input or a weight
    device: str
    architecture: str
    cpu_features: list[str]
    tvm_version: str
    format_version: int = FORMAT_VERSION


def write(path: Path, manifest: Manifest, export: Any) -> None:
    """`export(name)` writes the library. Whatever fails, an existing file stays whole."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot save {path}: there is no folder {path.parent}")
    with draft_of(path, ".so") as draft:
        export(str(draft))
        text, length = json.dumps(asdict(manifest)).encode(), draft.stat().st_size
        with draft.open("ab") as file:
            file.write(text + _FOOTER.pack(length, len(text), _TAG))


def read_manifest(path: Path) -> tuple[Manifest, int]:
    """The manifest, and the length of the library before it."""
    size = path.stat().st_size
    with path.open("rb") as file:
        file.seek(max(size - _FOOTER.size, 0))
        length, text_length, tag = _FOOTER.unpack(file.read().rjust(_FOOTER.size))
        if tag != _TAG or length + text_length + _FOOTER.size != size:
            raise ValueError(f"{path} is not a saved takeput model, or is truncated")
        file.seek(length)
        fields = json.loads(file.read(text_length))
    if (version := fields["format_version"]) > FORMAT_VERSION:
        raise ValueError(f"{path} has format version {version}; upgrade takeput to load it")
    return Manifest(**fields), length


def open_library(path: Path) -> tvm_ffi.Module:
    # The loader would hand back an earlier library of the same name, even if the file has changed.
    with tempfile.TemporaryDirectory() as folder:
        link = Path(folder, "model.so")
        link.symlink_to(path.resolve())
        return tvm_ffi.load_module(link)
