"""What a kernel is compiled for, as plain data. Lengths, strides and numbers are its arguments."""

from typing import NamedTuple

from schedules.thresholds import Thresholds


class Layout(NamedTuple):
    """What a kernel knows of an array. None stands for any length or any stride."""

    dtype: str
    shape: tuple[int | None, ...]
    strides: tuple[int | None, ...] | None = None  # in elements; None for a contiguous array


class Scalar(NamedTuple):
    """A number that arrives as 64 bits. A float narrower than float64 arrives as a float32."""

    dtype: str


class Key(NamedTuple):
    operator: str
    attributes: tuple[object, ...]  # in normal form, so calls that mean the same share a kernel
    operands: tuple[Layout | Scalar | None, ...]
    out: Layout | None  # None for new arrays, and in place
    in_place: bool
    words: int  # words per element; if above 1, the data and values get a last axis of them
    target: str  # "cpu", or a GPU's architecture
    deterministic: bool
    thresholds: Thresholds
