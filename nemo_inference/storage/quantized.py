"""A quantised matrix, in the one form to which every published format and every quantiser is mapped."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

Kind = Literal["int4", "int6", "int8", "fp4", "fp8"]

BITS: dict[Kind, int] = {"int4": 4, "int6": 6, "int8": 8, "fp4": 4, "fp8": 8}
GROUP_MULTIPLE = 16
FP4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)  # E2M1, by code


@dataclass(frozen=True)
class Quantized:
    """A weight is its code's value, times its group's scale, plus its group's offset. Back ends pack the codes tightly.

    A group is `group_size` neighbouring codes of one row, and a row's last group may be short. The size is a multiple
    of `GROUP_MULTIPLE`, unless a row is one group.
    """

    kind: Kind
    codes: Tensor  # int8, [outputs, inputs]: a signed integer, an index into `FP4_VALUES`, or the bits of an E4M3
    scales: Tensor  # float32, [outputs, groups]
    group_size: int
    offsets: Tensor | None = None  # like `scales`
    order: Tensor | None = None  # int32, [inputs]: the input that each column of codes multiplies, if they are shuffled

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def nbytes(self) -> int:
        """In this form, which has a byte for each code."""
        return sum(part.nbytes for part in (self.codes, self.scales, self.offsets) if part is not None)

    @property
    def bits_per_weight(self) -> float:
        """Once it is packed. Scales and offsets count 16 bits if those hold them exactly."""

        def bits(part: Tensor) -> int:
            is_short = any(torch.equal(part, part.to(it).float()) for it in (torch.float16, torch.bfloat16))
            return (16 if is_short else 32) * part.shape[1]

        extras = sum(bits(part) for part in (self.scales, self.offsets) if part is not None)
        return BITS[self.kind] + extras / self.shape[1]

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice | Tensor) -> "Quantized":
        return self.map_rows(lambda part: part[rows])

    def map_rows(self, function: Callable[[Tensor], Tensor]) -> "Quantized":
        """`function` picks, orders or adds rows. A row of zeros in every tensor is a row of zero weights."""
        offsets = None if self.offsets is None else function(self.offsets)
        return replace(self, codes=function(self.codes), scales=function(self.scales), offsets=offsets)

    def to(self, device: torch.device) -> "Quantized":
        order = None if self.order is None else self.order.to(device)
        return replace(self.map_rows(lambda part: part.to(device)), order=order)

    def can_cut_at(self, column: int) -> bool:
        """A group can be cut into smaller groups with the same scale."""
        if column in (0, self.shape[1]):
            return True
        return self.order is None and (self._is_one_group or column % GROUP_MULTIPLE == 0)

    def columns(self, columns: slice) -> "Quantized":
        start, stop, _ = columns.indices(self.shape[1])
        if stop - start == self.shape[1]:
            return self
        if self.order is not None or not self.can_cut_at(start):
            raise ValueError(f"groups of {self.group_size} cannot be cut at columns {start} and {stop}")
        return self._regrouped(stop - start if self._is_one_group else math.gcd(self.group_size, start), start, stop)

    def dequantize(self) -> Tensor:
        """Float32, [outputs, inputs]."""
        if self.kind == "fp4":
            values = self.scales.new_tensor(FP4_VALUES)[self.codes.int()]
        else:
            values = (self.codes.view(torch.float8_e4m3fn) if self.kind == "fp8" else self.codes).float()
        values *= self._by_column(self.scales)
        if self.offsets is not None:
            values += self._by_column(self.offsets)
        return values if self.order is None else values[:, self.order.argsort()]

    @property
    def _is_one_group(self) -> bool:
        return self.scales.shape[1] == 1

    def _by_column(self, by_group: Tensor) -> Tensor:
        if self._is_one_group:
            return by_group
        return by_group[..., None].expand(-1, -1, self.group_size).flatten(1)[:, : self.shape[1]]

    def _regrouped(self, size: int, start: int, stop: int) -> "Quantized":
        """Some columns, in groups that each lie within one of ours."""
        groups = torch.arange(start, stop, size, device=self.scales.device) // self.group_size
        offsets, size = None if self.offsets is None else self.offsets[:, groups], min(size, stop - start)
        return Quantized(self.kind, self.codes[:, start:stop], self.scales[:, groups], size, offsets, self.order)


def plain(weight: Tensor | Quantized, dtype: torch.dtype = torch.float32) -> Tensor:
    """A quantised weight's values in `dtype`, and any other as it is."""
    return weight.dequantize().to(dtype) if isinstance(weight, Quantized) else weight


def pad_rows(matrix: Tensor | Quantized, count: int) -> Tensor | Quantized:
    """With so many more rows, of zeros."""
    if isinstance(matrix, Quantized):
        return matrix.map_rows(lambda part: functional.pad(part, [0, 0, 0, count]))
    return functional.pad(matrix, [0, 0, 0, count])


def concatenate(parts: Sequence[Tensor | Quantized]) -> Tensor | Quantized:
    """Rows end to end, each with its exact values. Integers take the widest kind, and groups a size that divides all.
    Parts that have no form in common, such as a quantised one and a plain one, are dequantised."""
    if len(parts) == 1:
        return parts[0]
    quantized = [part for part in parts if isinstance(part, Quantized)]
    if len(quantized) < len(parts) or not all(_are_alike(quantized[0], part) for part in quantized):
        return _joined([plain(part) for part in parts])
    inputs = quantized[0].shape[1]
    size = math.gcd(*(part.group_size for part in quantized if not part._is_one_group)) or inputs
    quantized = [part if part.group_size == size else part._regrouped(size, 0, inputs) for part in quantized]
    offsets = None
    if any(part.offsets is not None for part in quantized):
        offsets = torch.cat([torch.zeros_like(it.scales) if it.offsets is None else it.offsets for it in quantized])
    kind = max((part.kind for part in quantized), key=BITS.__getitem__)
    codes, scales = torch.cat([part.codes for part in quantized]), torch.cat([part.scales for part in quantized])
    return Quantized(kind, codes, scales, size, offsets, quantized[0].order)


def _joined(parts: list[Tensor]) -> Tensor:
    """NumPy makes the memory, since it asks for huge pages: filling small ones takes several times as long."""
    if not all(part.is_cpu and part.dtype == parts[0].dtype and part.numel() for part in parts):
        return torch.cat(parts)
    memory = torch.from_numpy(np.empty(sum(part.nbytes for part in parts), np.uint8))
    return torch.cat(parts, out=memory.view(parts[0].dtype).view(-1, *parts[0].shape[1:]))


def _are_alike(one: Quantized, other: Quantized) -> bool:
    if one.kind != other.kind and not (one.kind.startswith("int") and other.kind.startswith("int")):
        return False
    return one.order is other.order if one.order is None or other.order is None else torch.equal(one.order, other.order)


def pack_nibbles(codes: Tensor) -> Tensor:
    """The low four bits of each, two to a uint8 along the last axis, the first in the low half."""
    nibbles = functional.pad(codes.view(torch.uint8) & 15, [0, codes.shape[-1] % 2])
    return nibbles[..., ::2] | nibbles[..., 1::2] << 4


def unpack_nibbles(packed: Tensor) -> Tensor:
    """Int8 from 0 to 15, from integers of any width that are packed along the last axis, low bits first."""
    octets = packed.contiguous().view(torch.uint8)
    return torch.stack([octets & 15, octets >> 4], dim=-1).flatten(-2).view(torch.int8)
