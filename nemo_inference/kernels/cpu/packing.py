"""Lays weights out once as the C++ kernels read them (`PackedMatrix` in csrc/path.h), on huge pages."""

import math
import mmap
from contextlib import suppress
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nemo_inference.kernels.weights import Parameters, Weight, format_of
from nemo_inference.storage.quantized import plain

_ARENA_WORDS = 64 << 20
_LINE_WORDS = 16
_ROWS_AT_ONCE = 256  # that are widened to float32


def lazy_words(count: int) -> Tensor:
    """Int32 zeros that take up memory only once they are written."""
    memory = mmap.mmap(-1, 4 * count, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):  # huge pages only help, and not every system has them
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.int32)


class Packer:
    """Matrices lie end to end in the order of packing, so fetching past one's end fetches the next."""

    def __init__(self, native: ModuleType, path: str, dtype: torch.dtype) -> None:
        machine = native.Machine(path, 1)
        self._native, self._dtype = native, dtype
        self._lanes, self._panel_columns = machine.lanes, machine.panel_columns
        self._arena = torch.empty(0, dtype=torch.int32)

    def pack(self, parameters: Parameters, gated: bool = False) -> Weight:
        weight, bias = plain(parameters.weight), parameters.bias
        # Weights that were saved in bfloat16 stay so in a float32 model: the same bits, from half the bytes.
        held = weight.dtype if (self._dtype, weight.dtype) == (torch.float32, torch.bfloat16) else self._dtype
        words, scales = self._words(weight, held, gated)
        bias = None if bias is None else self._columns(bias.to(torch.float32, copy=True), gated)
        return Weight(format_of(held), tuple(weight.shape), words, scales, bias)

    def matrix(self, weight: Weight, gated: bool = False, activation: str | None = None) -> Any:
        """The native `Matrix` that multiplies by a packed weight."""
        native, (rows, inputs) = self._native, weight.shape
        arrays = [None if it is None else it.numpy() for it in (weight.data, weight.bias, weight.scales)]
        widened = weight.format == "bfloat16" and self._dtype == torch.float32
        storage = getattr(native.Storage, "widened" if widened else weight.format)
        function = getattr(native.Activation, activation or "none")
        return native.Matrix(*arrays, inputs, rows // (1 + gated), storage, gated, function)

    def _words(self, weight: Tensor, dtype: torch.dtype, gated: bool) -> tuple[Tensor, Tensor | None]:
        """Int32, [panels, depth, panel columns], and for int8 the scale of each packed column."""
        weight, scales = self._columns(_pad(weight, 1, 4 // dtype.itemsize), gated), None
        if dtype == torch.int8:
            weight, scales = to_int8(weight)
            weight = weight.unflatten(1, (-1, 2, 2)).transpose(2, 3).flatten(1)  # 0, 2, 1, 3
        weight = weight.to(dtype)
        panels = weight.contiguous().view(torch.int32).unflatten(0, (-1, self._panel_columns)).transpose(1, 2)
        return self._allocate(panels.shape).copy_(panels), scales

    def _columns(self, values: Tensor, gated: bool) -> Tensor:
        """Put the first dimension in the order of the packed columns, and fill the last panel."""
        if gated:
            halves = [_pad(half, 0, self._lanes).unflatten(0, (-1, self._lanes)) for half in values.chunk(2)]
            values = torch.stack(halves, dim=1).flatten(0, 2)
        return _pad(values, 0, self._panel_columns)

    def _allocate(self, shape: torch.Size) -> Tensor:
        count = math.prod(shape)
        if len(self._arena) < count:
            self._arena = lazy_words(max(count, _ARENA_WORDS))
        words, self._arena = self._arena[:count], self._arena[count + -count % _LINE_WORDS :]
        return words.view(shape)


def to_int8(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Each row, and the float32 scale at which its largest weight is 127."""
    rounded = torch.empty(weight.shape, dtype=torch.int8)
    scales = torch.empty(len(weight))
    for first in range(0, len(weight), _ROWS_AT_ONCE):
        rows = weight[part := slice(first, first + _ROWS_AT_ONCE)].float()
        scales[part] = (rows.abs().amax(1) / 127).clamp(min=1e-30)
        rounded[part] = (rows / scales[part, None]).round_()
    return rounded, scales


def _pad(values: Tensor, dimension: int, multiple: int) -> Tensor:
    missing = -values.shape[dimension] % multiple
    return functional.pad(values, [0, 0] * (values.dim() - 1 - dimension) + [0, missing]) if missing else values
