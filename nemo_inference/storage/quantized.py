"""A quantised matrix, in the one form to which every published format and every quantiser is mapped."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

Kind = Literal["int4", "int6", "int8", "fp4", "fp8"]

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

    def dequantize(self) -> Tensor:
        """Float32, [outputs, inputs]."""
        if self.kind == "fp4":
            values = self.scales.new_tensor(FP4_VALUES)[self.codes.int()]
        else:
            values = (self.codes.view(torch.float8_e4m3fn) if self.kind == "fp8" else self.codes).float()
        group = torch.arange(self.shape[1], device=values.device) // self.group_size
        values *= self.scales[:, group]
        if self.offsets is not None:
            values += self.offsets[:, group]
        return values if self.order is None else values[:, self.order.argsort()]
