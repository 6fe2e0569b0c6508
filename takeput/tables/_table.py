"""A quantised table, which `take` and `embedding_bag` read without widening it."""

import os
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from ..arrays import EncodedTable, is_tensor
from . import _file
from ._rows import RowFormat


class QuantizedTable(EncodedTable):
    """Rows of `code * scale + offset`. `quantize_table` and `load_table` make one."""

    form: RowFormat

    def __init__(
        self, rows: np.ndarray, form: RowFormat, file: _file.MappedFile | None = None
    ) -> None:
        self._rows, self.form, self._file = rows, form, file
        self._parts: dict[object, tuple[Any, Any, Any]] = {None: form.parts(rows, np.float32)}

    @property
    def shape(self) -> tuple[int, int]:
        """The number of rows and of columns."""
        return len(self._rows), self.form.width

    @property
    def nbytes(self) -> int:
        """The size of the stored rows in bytes, including scales and offsets."""
        return self._rows.nbytes

    @property
    def bits(self) -> int:
        """The number of bits in each code: 8 or 4."""
        return self.form.bits

    @property
    def block(self) -> int:
        """How many columns share a scale and an offset."""
        return self.form.block

    def dequantize(self) -> np.ndarray:
        """The whole table as float32, with exactly the values that `take` gives."""
        rows: np.ndarray = self.take(np.arange(len(self._rows)), 0, "strict", 0, None, None)
        return rows

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file. An existing file is replaced atomically."""
        self._check_file()
        _file.write(Path(path), self.form, len(self._rows), [self._rows])

    def parts_beside(self, indices: Any) -> tuple[Any, Any, Any]:
        """Returns the codes, scales and offsets, with the array class and device of `indices`.

        A GPU gets its own copy at first use. CPU tensors share the NumPy arrays' memory.
        """
        device = indices.device if is_tensor(indices) else None
        if device is None or not sys.modules["torch"].compiler.is_dynamo_compiling():
            self._check_file()
        if device not in self._parts:
            import torch

            from ..pytorch.private import outside_tracers

            # The tensors outlive any trace. PyTorch would warn that a mapped file is read-only.
            with outside_tracers(), torch.inference_mode(False), warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)
                rows = torch.from_numpy(self._rows.reshape(-1)).view(self._rows.shape).to(device)
                self._parts[device] = self.form.parts(rows, torch.float32)
        return self._parts[device]

    def __len__(self) -> int:
        return len(self._rows)

    def __reduce__(self) -> tuple[Any, ...]:
        self._check_file()
        return QuantizedTable, (self._rows, self.form)

    def __repr__(self) -> str:
        return f"QuantizedTable(shape={self.shape}, bits={self.bits}, block={self.block})"

    def _check_file(self) -> None:
        if self._file is not None:
            self._file.refuse_if_overwritten()


def load_table(path: str | os.PathLike[str], *, verify_checksum: bool = True) -> QuantizedTable:
    """Map a saved table into memory. Its rows are read from the file as they are used.

    Testing the checksum reads the whole file once, and raises ValueError if it is damaged.
    """
    file = _file.MappedFile(Path(path), verify_checksum)
    return QuantizedTable(file.rows, file.form, file)
