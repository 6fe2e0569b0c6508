"""Tables of 8-bit or 4-bit codes, and their files."""

from ._quantize import quantize_table
from ._table import QuantizedTable, load_table
