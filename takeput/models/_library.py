"""The file of a saved model: a shared library, then its manifest as JSON, its length and a tag.

The manifest is read and the checksum tested without loading the library, so a damaged file or the
wrong CPU is refused before any of its code can run. Every format version must stay readable.
"""

import json
import mmap
import os
import struct
import tempfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from ..runtime import ffi, load_library
from ._files import draft_of
from ._manifest import FORMAT_VERSION, Manifest

_TAG = b"takeput\0"
_FOOTER = struct.Struct("<QQ8s")  # the library's length, the manifest's length, the tag
_FIRST_WITH_CHECKSUM = 3


class Trailer(NamedTuple):
    """What a file says about the library at its start."""

    manifest: Manifest
    length: int
    checksum: int | None  # of the library and then the manifest
    manifest_text: bytes


def write(path: Path, manifest: Manifest, export: Any) -> None:
    """Saves a model atomically. `export(name)` must write its library."""
    with draft_of(path, ".so") as draft:
        export(str(draft))
        fields = manifest.as_json()
        with draft.open("rb+") as file:
            with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as library:
                checksum = _checksum(library, json.dumps(fields).encode())
            text = json.dumps(fields | {"crc32": checksum}).encode()
            length = file.seek(0, os.SEEK_END)
            file.write(text + _FOOTER.pack(length, len(text), _TAG))


def _checksum(library: mmap.mmap, manifest_text: bytes) -> int:
    return zlib.crc32(manifest_text, zlib.crc32(library))


def read_trailer(path: Path) -> Trailer:
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path}")
    size = path.stat().st_size
    with path.open("rb") as file:
        file.seek(max(size - _FOOTER.size, 0))
        length, text_length, tag = _FOOTER.unpack(file.read().rjust(_FOOTER.size))
        if tag != _TAG or length + text_length + _FOOTER.size != size:
            raise ValueError(f"{path} is not a saved takeput model, or is truncated")
        file.seek(length)
        text = file.read(text_length)
    try:
        fields = json.loads(text)
        if (version := fields["format_version"]) <= FORMAT_VERSION:
            has_checksum = version >= _FIRST_WITH_CHECKSUM or "crc32" in fields
            checksum = int(fields.pop("crc32")) if has_checksum else None
            text = json.dumps(fields).encode()
            return Trailer(Manifest.from_json(fields), length, checksum, text)
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(f"{path} has a damaged manifest: {error!r}") from None
    raise ValueError(f"{path} has format version {version}; upgrade takeput to load it")


def open_library(path: Path, trailer: Trailer) -> tuple[ffi.Object, mmap.mmap]:
    """Returns the module and its bytes, from a private copy since the file may be overwritten."""
    length = trailer.length
    with open(os.memfd_create("takeput-model"), "rb+") as copy, path.open("rb") as file:
        while (left := length - copy.tell()) and os.sendfile(
            copy.fileno(), file.fileno(), None, left
        ):
            pass
        if left:
            raise ValueError(f"{path} was truncated while it was being loaded")
        library = mmap.mmap(copy.fileno(), length)
        if trailer.checksum is not None and trailer.checksum != _checksum(
            library, trailer.manifest_text
        ):
            raise ValueError(f"{path} is damaged: its contents do not match its checksum")
        # Use a fresh path: for a known one, the dynamic loader returns the earlier library.
        with tempfile.TemporaryDirectory() as folder:
            link = Path(folder, "model.so")
            link.symlink_to(f"/proc/self/fd/{copy.fileno()}")
            return load_library(link), library
