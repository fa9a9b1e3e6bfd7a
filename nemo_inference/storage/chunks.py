"""Tensors that lie in pieces across files, and are cut, joined and read without touching the rest."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import product

import torch
from torch import Tensor

from nemo_inference.errors import StartupError
from nemo_inference.storage.files import Span
from nemo_inference.storage.tensor import ALL

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
BAND_BYTES = 4 << 20  # read at a time, where only some columns are kept

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Block:
    """Strided little-endian values, from the start of `span`."""

    span: Span
    dtype: str
    shape: Shape
    strides: Shape

    @classmethod
    def dense(cls, span: Span, dtype: str, shape: Shape) -> "Block":
        return cls(span, dtype, shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

    def extent(self) -> Span:
        """From the first value to the last."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.span.part(0, (last + 1) * DTYPES[self.dtype].itemsize)

    def narrow(self, axis: int, start: int, stop: int) -> "Block":
        skipped = start * self.strides[axis] * DTYPES[self.dtype].itemsize
        span = self.span.part(skipped, self.span.size - skipped)
        return replace(self, span=span, shape=_with(self.shape, axis, stop - start))

    def first(self) -> "Block":
        return replace(self, shape=self.shape[1:], strides=self.strides[1:])

    def copy_to(self, out: Tensor) -> None:
        if out.is_contiguous() and out.stride() == self.strides:
            self.extent().fill(out.view(torch.uint8).numpy())
            return
        rows = max(1, BAND_BYTES // max(1, self.strides[0] * out.itemsize))
        for start in range(0, len(out), rows):
            band = self.narrow(0, start, min(start + rows, len(out)))
            raw = torch.empty(band.extent().size, dtype=torch.uint8)
            band.extent().fill(raw.numpy())
            out[start : start + rows] = raw.view(out.dtype).as_strided(band.shape, band.strides)


@dataclass(frozen=True)
class Chunk:
    corner: Shape
    shape: Shape
    block: Callable[[], Block]  # finding it may take a read

    def narrow(self, axis: int, start: int, stop: int) -> "Chunk | None":
        corner = self.corner[axis]
        low, high = max(start, corner), min(stop, corner + self.shape[axis])
        if low >= high:
            return None
        return Chunk(
            _with(self.corner, axis, low - start),
            _with(self.shape, axis, high - low),
            lambda: self.block().narrow(axis, low - corner, high - corner),
        )

    def first(self) -> "Chunk":
        return Chunk(self.corner[1:], self.shape[1:], lambda: self.block().first())


@dataclass(frozen=True)
class ChunkedTensor:
    """`name` is as in the checkpoint. `dtype` may be one that we cannot read, such as an optimizer's counter's."""

    name: str
    dtype: str
    shape: Shape
    chunks: Sequence[Chunk]

    @classmethod
    def of(cls, name: str, block: Block) -> "ChunkedTensor":
        return cls(name, block.dtype, block.shape, [Chunk((0,) * len(block.shape), block.shape, lambda: block)])

    def narrow(self, axis: int, start: int, stop: int) -> "ChunkedTensor":
        chunks = [part for chunk in self.chunks if (part := chunk.narrow(axis, start, stop))]
        return replace(self, shape=_with(self.shape, axis, stop - start), chunks=chunks)

    def select(self, index: int) -> "ChunkedTensor":
        """One entry along the first axis."""
        chunks = [chunk.first() for chunk in self.narrow(0, index, index + 1).chunks]
        return replace(self, shape=self.shape[1:], chunks=chunks)

    def read(self, rows: slice = ALL, columns: slice = ALL) -> Tensor:
        wanted = self
        for axis, (size, run) in enumerate(zip(self.shape, (rows, columns), strict=False)):
            start, stop, _ = run.indices(size)
            wanted = wanted.narrow(axis, start, max(start, stop))
        out = torch.empty(wanted.shape, dtype=DTYPES[self.dtype])
        for chunk in wanted.chunks:
            place = tuple(slice(start, start + size) for start, size in zip(chunk.corner, chunk.shape, strict=True))
            chunk.block().copy_to(out[place])
        return out

    def is_covered(self) -> bool:
        """Whether each value is in exactly one chunk: then all the chunks' signed corners cancel but the outer ones."""
        inner = _signed_corners((chunk.corner, chunk.shape) for chunk in self.chunks)
        return inner == _signed_corners([((0,) * len(self.shape), self.shape)])


def concatenate(parts: Sequence[ChunkedTensor], axis: int, equal: bool = True) -> ChunkedTensor:
    """Unless they must be `equal`, the parts' sizes may differ along the axis."""
    first, size = parts[0], 0
    chunks: list[Chunk] = []
    for part in parts:
        fits = part.shape == first.shape if equal else _with(part.shape, axis, 0) == _with(first.shape, axis, 0)
        if len(part.shape) <= axis or part.dtype != first.dtype or not fits:
            raise StartupError(f"{describe(first)} cannot be joined with {describe(part)}")
        chunks += (replace(chunk, corner=_with(chunk.corner, axis, chunk.corner[axis] + size)) for chunk in part.chunks)
        size += part.shape[axis]
    return replace(first, shape=_with(first.shape, axis, size), chunks=chunks)


def describe(tensor: ChunkedTensor) -> str:
    return f"{tensor.name} ({tensor.dtype}, shape {list(tensor.shape)})"


def _signed_corners(boxes: Iterable[tuple[Shape, Shape]]) -> Counter[Shape]:
    signs: Counter[Shape] = Counter()
    for corner, shape in boxes:
        for far in product((0, 1), repeat=len(shape)):
            point = tuple(start + size * end for start, size, end in zip(corner, shape, far, strict=True))
            signs[point] += (-1) ** sum(far)
    return signs


def _with(shape: Shape, axis: int, value: int) -> Shape:
    return (*shape[:axis], value, *shape[axis + 1 :])
