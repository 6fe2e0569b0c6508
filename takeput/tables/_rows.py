"""The bytes of a quantised row: its codes, then each block's scale, then each block's offset."""

from typing import Any, NamedTuple

_FLOAT_BYTES = 4


class RowFormat(NamedTuple):
    """The layout of a quantised row. Saved files use it, so a change needs a new file version."""

    bits: int
    block: int
    width: int

    def checked(self) -> "RowFormat":
        if type(self.bits) is not int or self.bits not in (4, 8):
            raise ValueError(f"bits must be 8 or 4, not {self.bits!r}")
        for name, length in ("a row", self.width), ("block", self.block):
            if type(length) is not int or length < 1:
                raise ValueError(f"{name} must have one or more columns, not {length!r}")
        return self

    @property
    def blocks(self) -> int:
        return -(-self.width // self.block)

    @property
    def code_bytes(self) -> int:
        return -(-self.width * self.bits // 8)

    @property
    def row_bytes(self) -> int:
        return (self._code_words + 2 * self.blocks) * _FLOAT_BYTES

    def parts(self, rows: Any, float32: Any) -> tuple[Any, Any, Any]:
        """Views of the codes, the scales and the offsets in an array or a tensor of bytes."""
        numbers = rows.view(float32)[:, self._code_words :]
        return rows[:, : self.code_bytes], numbers[:, : self.blocks], numbers[:, self.blocks :]

    @property
    def _code_words(self) -> int:
        return -(-self.code_bytes // _FLOAT_BYTES)
