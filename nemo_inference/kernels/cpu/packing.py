"""Lays weights out once as the C++ kernels read them (`Matrix` in csrc/path.h), on huge pages."""

import math
import mmap
from contextlib import suppress

import torch
from torch import Tensor
from torch.nn import functional

_ARENA_WORDS = 64 << 20
_LINE_WORDS = 16


def lazy_words(count: int) -> Tensor:
    """Int32 zeros that take up memory only once they are written."""
    memory = mmap.mmap(-1, 4 * count, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):  # huge pages only help, and not every system has them
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.int32)


class Packer:
    """Matrices lie end to end in the order of packing, so fetching past one's end fetches the next."""

    def __init__(self, lanes: int, panel_columns: int, dtype: torch.dtype) -> None:
        self._lanes = lanes
        self._panel_columns = panel_columns
        self._dtype = dtype
        self._arena = torch.empty(0, dtype=torch.int32)

    def matrix(self, weight: Tensor, gated: bool = False) -> Tensor:
        """[outputs, inputs] becomes int32 words of [panels, depth, panel columns]."""
        per_word = 4 // self._dtype.itemsize
        weight = self.columns(_pad(weight.to(self._dtype), 1, per_word), gated)
        panels = weight.contiguous().view(torch.int32).unflatten(0, (-1, self._panel_columns)).transpose(1, 2)
        return self._allocate(panels.shape).copy_(panels)

    def columns(self, values: Tensor, gated: bool) -> Tensor:
        """Put the first dimension in the order of the packed columns, and fill the last panel."""
        if gated:
            halves = [_pad(half, 0, self._lanes).unflatten(0, (-1, self._lanes)) for half in values.chunk(2)]
            values = torch.stack(halves, dim=1).flatten(0, 2)
        return _pad(values, 0, self._panel_columns)

    def rows(self, words: Tensor, ids: Tensor) -> Tensor:
        """Rows of the weight behind a packed matrix, with their padding."""
        return words[ids // self._panel_columns, :, ids % self._panel_columns].contiguous().view(self._dtype)

    def _allocate(self, shape: torch.Size) -> Tensor:
        count = math.prod(shape)
        if len(self._arena) < count:
            self._arena = lazy_words(max(count, _ARENA_WORDS))
        words, self._arena = self._arena[:count], self._arena[count + -count % _LINE_WORDS :]
        return words.view(shape)


def _pad(values: Tensor, dimension: int, multiple: int) -> Tensor:
    missing = -values.shape[dimension] % multiple
    return functional.pad(values, [0, 0] * (values.dim() - 1 - dimension) + [0, missing]) if missing else values
