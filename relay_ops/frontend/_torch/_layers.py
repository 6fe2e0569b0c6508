"""Matrix products, convolutions and pooling."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tvm import relax, tirx

from topi.spec import Dim, is_float, product
from topi.tir import i64

from ... import _operators as ours
from ..._nodes import Node, shape_of
from .. import _tensors as tensors
from ._context import TorchGraph
from ._registry import CONVERTERS, converts

Sizes = Sequence[int]


def _wide(context: TorchGraph, a: Any) -> Node:
    return context.operand(a, tensors.wide_type(context.dtype))


def _product(context: TorchGraph, a: Node, b: Node) -> Node:
    """Returns `a @ b` in the wide type. The operands must have the same rank."""
    (*batch, rows, inner), columns = shape_of(a), shape_of(b)[-1]
    wide = tensors.wide_type(context.dtype)
    if tensors.is_empty([inner]):
        return tensors.full(context, [*batch, rows, columns], 0, wide)
    if b in context.sparse:
        return context.sparse[b].after(context, context.agree(a, [rows, shape_of(b)[0]]), wide)
    b = context.agree(b, [*batch, inner, columns])
    if a in context.sparse:
        return context.sparse[a].times(context, b, wide)
    return context.emit(relax.op.matmul(a, b, wide))


@converts("mm bmm")
def _matmul(context: TorchGraph, a: Node, b: Node) -> Node:
    return tensors.cast(context, _product(context, a, b), context.dtype)


@converts("addmm _sparse_addmm")
def _addmm(context: TorchGraph, bias: Node, a: Node, b: Node, *, beta: Any, alpha: Any) -> Node:
    def scaled(term: Node, factor: Any) -> Node:
        is_one = isinstance(factor, int | float) and factor == 1
        return term if is_one else tensors.apply(context, "multiply", term, _wide(context, factor))

    total = scaled(_product(context, a, b), alpha)
    if not isinstance(beta, int | float) or beta != 0:  # beta=0 ignores even a NaN in the bias
        total = tensors.apply(context, "add", total, scaled(_wide(context, bias), beta))
    return tensors.cast(context, total, context.dtype)


def _per_axis(sizes: Sizes | int, rank: int) -> list[int]:
    listed = [sizes] if isinstance(sizes, int) else list(sizes)
    return listed * rank if len(listed) == 1 else listed


@converts("convolution")
def _convolution(
    context: TorchGraph, a: Node, weight: Node, bias: Node | None, *options: Any
) -> Node:
    *sizes, transposed, extra, groups = options
    rank = a.ty.ndim - 2
    strides, padding, dilation = (_per_axis(x, rank) for x in sizes)
    for length in context.shape[2:]:
        context.require(i64(length) > 0, "the input is smaller than the kernel")
    image, kernel = _wide(context, a), _wide(context, weight)
    if transposed:
        pairs = zip(shape_of(kernel)[2:], dilation, padding, _per_axis(extra, rank), strict=True)
        widths = [((k - 1) * d - p, (k - 1) * d - p + more) for k, d, p, more in pairs]
        image = tensors.pad(context, _spread(context, image, strides), [(0, 0)] * 2 + widths, 0)
        kernel, strides, padding = _mirrored(context, kernel, groups), [1] * rank, [0] * rank
    elif not all(isinstance(x, int) for x in padding):  # "same", around a kernel of dynamic size
        image = tensors.pad(context, image, [(0, 0)] * 2 + [(x, x) for x in padding], 0)
        padding = [0] * rank
    convolve = getattr(relax.op.nn, f"conv{rank}d")
    result = context.emit(convolve(image, kernel, strides, padding, dilation, groups))
    if bias is not None:
        column = tensors.reshape(context, _wide(context, bias), [*shape_of(bias), *[1] * rank])
        result = tensors.apply(context, "add", result, column)
    return tensors.cast(context, result, context.dtype)


def _spread(context: TorchGraph, image: Node, strides: Sizes) -> Node:
    """Inserts zeros between the pixels, which makes a transposed convolution a plain one."""
    if all(stride == 1 for stride in strides):
        return image
    pairs = list(zip(shape_of(image), [1, 1, *strides], strict=True))
    zeros = tensors.full(context, [(n - 1) * s + 1 for n, s in pairs], 0, tensors.dtype_of(image))
    return context.emit(ours.index_put(zeros, tuple(slice(None, None, s) for _, s in pairs), image))


def _mirrored(context: TorchGraph, kernel: Node, groups: int) -> Node:
    """Returns the kernel flipped, with its input and output channels swapped in each group."""
    inputs, outputs, *sizes = shape_of(kernel)
    flipped = context.emit(ours.index(kernel, (..., *[slice(None, None, -1)] * len(sizes))))
    grouped = tensors.reshape(context, flipped, [groups, inputs // groups, outputs, *sizes])
    swapped = tensors.permute(context, grouped, [0, 2, 1, *range(3, 3 + len(sizes))])
    return tensors.reshape(context, swapped, [outputs * groups, inputs // groups, *sizes])


class _Pooling:
    """The windows of a pooling over the last `rank` axes. They may reach beyond the padding."""

    def __init__(self, context: TorchGraph, rank: int, a: Node, *sizes: Sizes) -> None:
        kernel, stride, padding, dilation = sizes
        self.context, self.lengths = context, shape_of(a)[-rank:]
        self.padding = _per_axis(padding, rank)
        listed = (_per_axis(x, rank) for x in (kernel, stride or kernel, dilation))
        self.axes = list(zip(*listed, strict=True))
        self.counts = context.shape[-rank:]  # PyTorch's output lengths allow for `ceil_mode`

    def windows(self, a: Node, fill: Any, padding: Sizes) -> Node:
        """Returns the windows of `a` padded with `fill`, with a new last axis per pooled axis."""
        context, lead = self.context, a.ty.ndim - len(self.axes)
        widths: list[tuple[Dim, Dim]] = [(0, 0)] * lead
        for (size, step, gap), count, length, before in zip(
            self.axes, self.counts, shape_of(a)[lead:], padding, strict=True
        ):
            context.require(i64(count) > 0, "the input is smaller than the window")
            reach = (count - 1) * step + (size - 1) * gap + 1
            widths.append((before, context.simplify(reach - length - before)))
        result = tensors.pad(context, a, widths, fill)
        for axis, sizes in enumerate(self.axes, lead):
            result = tensors.windows(context, result, axis, *sizes)
        return result

    def inner(self, windows: Node) -> list[int]:
        return list(range(windows.ty.ndim - len(self.axes), windows.ty.ndim))


def _max_pool(rank: int, context: TorchGraph, a: Node, *options: Any) -> list[Node]:
    pooling = _Pooling(context, rank, a, *options[:-1])
    least = -float("inf") if is_float(context.dtype) else tirx.min_value(context.dtype).value
    windows = pooling.windows(a, least, pooling.padding)
    inner, shape = pooling.inner(windows), shape_of(windows)
    best = tensors.folded(context, "max", windows, inner)

    # The first position in each window, among those inside the input, that holds the maximum.
    count = context.simplify(product(pooling.lengths))
    flat = tensors.reshape(context, tensors.arange(context, [count]), pooling.lengths)
    beyond = tirx.max_value("int64").value
    lined = tensors.reshape(context, best, [*shape[:-rank], *[1] * rank])
    is_equal = tensors.apply(context, "equal", windows, lined)
    wins = tensors.apply(context, "bitwise_or", is_equal, tensors.apply(context, "isnan", windows))
    places = pooling.windows(flat, beyond, pooling.padding)
    hits = tensors.where(context, wins, places, context.operand(beyond, "int64"))
    return [best, tensors.folded(context, "min", hits, inner)]


def _average_pool(rank: int, context: TorchGraph, a: Node, *options: Any) -> Node:
    *sizes, _, counts_padding, divisor = options
    pooling = _Pooling(context, rank, a, *sizes, [1])

    def sums(values: Node, padding: Sizes) -> Node:
        windows = pooling.windows(values, 0, padding)
        return tensors.reduce(context, "sum", windows, pooling.inner(windows))

    total = sums(_wide(context, a), pooling.padding)
    if divisor is None:
        counted = [x * counts_padding for x in pooling.padding]
        area = [n + 2 * x for n, x in zip(pooling.lengths, counted, strict=True)]
        ones = tensors.full(context, area, 1, tensors.dtype_of(total))
        divisor = sums(ones, [x * (not counts_padding) for x in pooling.padding])
    name = "divide" if is_float(context.dtype) else "truncate_divide"
    result = tensors.apply(context, name, total, _wide(context, divisor))
    return tensors.cast(context, result, context.dtype)


for _rank in (2, 3):
    converts(f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    converts(f"avg_pool{_rank}d")(partial(_average_pool, _rank))


@converts("grid_sampler_2d grid_sampler_3d")
def _grid_sample(
    context: TorchGraph, a: Node, grid: Node, mode: int, padding: int, align: bool
) -> Node:
    names = ("linear", "nearest", "cubic")[mode], ("zeros", "border", "reflection")[padding]
    return tensors.grid_sample(context, a, grid, tensors.Sampling(*names, align))


def _roi_align(context: TorchGraph, a: Node, rois: Node, scale: float, *options: Any) -> Node:
    height, width, samples, aligned = options
    images, boxes = (context.emit(ours.index(rois, (..., x))) for x in (slice(1), slice(1, 5)))
    # TVM's kernel checks no image's number, and leaves the shift by half a pixel to its caller.
    every_image = context.emit(relax.op.arange(0, shape_of(a)[0], 1, "int64"))
    checked = ours.take(every_image, tensors.cast(context, images, "int64"), 0, "strict")
    images = tensors.cast(context, context.emit(checked), context.dtype)
    boxes = context.emit(boxes - relax.const(0.5 * aligned / scale, context.dtype))
    rois = context.emit(relax.op.concat([images, boxes], 1))
    return context.emit(
        relax.op.vision.roi_align(a, rois, (height, width), scale, samples, aligned)
    )


CONVERTERS["torchvision.roi_align.default"] = _roi_align
