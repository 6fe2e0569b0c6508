"""A table's file: a safetensors container with one tensor of bytes, `rows`.

The safetensors package neither maps a file for NumPy nor writes a tensor piece by piece.
"""

import json
import os
import weakref
import zlib
from collections.abc import Iterable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ..models import draft_of
from ._rows import RowFormat

_FORMAT, _VERSION = "takeput.quantized_table", 1
_LENGTH_BYTES = 8
_ALIGNMENT = 64
_MAX_HEADER_BYTES = 1 << 20
_CHUNK_BYTES = 1 << 20


def write(path: Path, form: RowFormat, count: int, chunks: Iterable[np.ndarray]) -> None:
    with draft_of(path, ".safetensors") as draft, draft.open("wb") as file:

        def written(chunk: np.ndarray) -> memoryview:
            file.write(data := chunk.reshape(-1).data)
            return data

        file.seek(len(_header(form, count, _checksum(form, []))))
        checksum = _checksum(form, map(written, chunks))
        file.seek(0)
        file.write(_header(form, count, checksum))


class MappedFile:
    """A table's rows, which are read from its file as they are used."""

    def __init__(self, path: Path, verify_checksum: bool) -> None:
        self._path, self._file = path, path.open("rb", buffering=0)
        weakref.finalize(self, self._file.close)
        self._stamp = self._current_stamp()
        try:
            self.form, count, self._checksum = _read_header(self._file)
            self._start, (size, _) = self._file.tell(), self._stamp
            if size != (wanted := self._start + count * self.form.row_bytes):
                raise ValueError(f"it has {size:,} bytes, not {wanted:,}")
            if verify_checksum and self._checksum is not None and not self._matches_checksum(size):
                raise ValueError("it is damaged: its contents do not match its checksum")
        except ValueError as error:
            raise ValueError(f"cannot load {path}: {error}") from None
        data = np.memmap(self._file, np.uint8, "r")[self._start :]
        self.rows = np.asarray(data).reshape(count, self.form.row_bytes)

    def refuse_if_overwritten(self) -> None:
        """Raises if the file was overwritten in place, which can give wrong rows or a bus error."""
        if (stamp := self._current_stamp()) == self._stamp:
            return
        if stamp[0] != self._stamp[0] or not self._matches_checksum(stamp[0]):
            raise RuntimeError(f"{self._path} has changed since it was loaded: load it again")
        self._stamp = stamp  # only the modification time changed

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def _matches_checksum(self, size: int) -> bool:
        """Tests the checksum with reads, since using the mapping would make all of it resident."""
        read = partial(os.pread, self._file.fileno(), _CHUNK_BYTES)
        chunks = map(read, range(self._start, size, _CHUNK_BYTES))
        return _checksum(self.form, chunks) == self._checksum


def _checksum(form: RowFormat, chunks: Iterable[bytes | memoryview]) -> str:
    """Returns the CRC-32 as eight hex digits, so the header's length is known in advance."""
    total = 0
    for chunk in chain([" ".join(map(str, form)).encode()], chunks):
        total = zlib.crc32(chunk, total)
    return f"{total:08x}"


def _header(form: RowFormat, count: int, checksum: str) -> bytes:
    metadata = {"format": _FORMAT, "version": _VERSION, **form._asdict(), "crc32": checksum}
    entries = {
        "__metadata__": {k: str(v) for k, v in metadata.items()},
        "rows": _entry(form, count),
    }
    text = json.dumps(entries).encode()
    text += b" " * (-(_LENGTH_BYTES + len(text)) % _ALIGNMENT)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def _entry(form: RowFormat, count: int) -> dict[str, Any]:
    shape = [count, form.row_bytes]
    return {"dtype": "U8", "shape": shape, "data_offsets": [0, count * form.row_bytes]}


def _read_header(file: BinaryIO) -> tuple[RowFormat, int, str | None]:
    """Returns the row format, the row count and the checksum, which is None in older files."""
    length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    try:
        header = json.loads(file.read(min(length, _MAX_HEADER_BYTES)))
        is_ours = header["__metadata__"]["format"] == _FORMAT
    except (ValueError, LookupError, TypeError, RecursionError):
        is_ours = False
    if not is_ours:
        raise ValueError("it is not a quantised table, or its header is damaged")
    metadata = header["__metadata__"]
    if (version := metadata.get("version")) != str(_VERSION):
        raise ValueError(f"it has version {version}, and this takeput reads only {_VERSION}")
    try:
        form = RowFormat(*(int(metadata[name]) for name in RowFormat._fields)).checked()
        count = int(header["rows"]["shape"][0])
    except (ValueError, LookupError, TypeError, OverflowError) as error:
        raise ValueError(f"its header is damaged ({type(error).__name__}: {error})") from None
    if count < 0 or header["rows"] != _entry(form, count):
        raise ValueError(f"its header is damaged ({header['rows']} does not hold {form})")
    return form, count, metadata.get("crc32")
