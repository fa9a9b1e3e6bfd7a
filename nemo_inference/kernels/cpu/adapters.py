"""Packs LoRA adapters for the C++ kernels (`LowRank` in csrc/matrix.h)."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from nemo_inference.kernels.cpu.packing import LINE_WORDS, lazy_words
from nemo_inference.storage.low_rank import LowRank

_RANKS_AT_ONCE = 8


class Panel(NamedTuple):
    """The columns of a packed matrix's panel, and of each of its vectors."""

    columns: int
    lanes: int

    def place(self, rows: Tensor, gated: bool) -> Tensor:
        """A matrix's rows in the order of its packed columns, with zeros where those are padding."""
        if gated:
            halves = [_padded(half, self.lanes, 1).unflatten(0, (-1, self.lanes)) for half in rows.chunk(2)]
            rows = torch.stack(halves, dim=1).flatten(0, 2)
        return _padded(rows, self.columns, 1)


class PackedTerm(NamedTuple):
    down: NDArray[np.int32]
    up: NDArray[np.int32]
    firsts: NDArray[np.int32]
    rank: int
    span: int
    halves: bool


PackedAdapter = Mapping[str, PackedTerm]


def pack_terms(terms: Mapping[str, tuple[LowRank, bool]], panel: Panel, dtype: torch.dtype) -> PackedAdapter:
    """Each term comes with whether its matrix is gated. They lie end to end, in memory that goes when they do."""
    packed = {name: _packed(term, gated, panel, dtype) for name, (term, gated) in terms.items()}
    memory = lazy_words(1 + sum(it.down.size + it.up.size + 2 * LINE_WORDS for it in packed.values())).numpy()

    def moved(words: NDArray[np.int32]) -> NDArray[np.int32]:
        nonlocal memory
        place, memory = memory[: words.size], memory[words.size + -words.size % LINE_WORDS :]
        place[:] = words
        return place

    return {name: it._replace(down=moved(it.down), up=moved(it.up)) for name, it in packed.items()}


def _packed(term: LowRank, gated: bool, panel: Panel, dtype: torch.dtype) -> PackedTerm:
    """A fused matrix's parts, such as its queries and its values, each use a span of the rank, and hold only that."""
    lanes, down = panel.lanes, _padded(term.down.to(dtype), _RANKS_AT_ONCE, 2 * panel.lanes)
    rank = len(down)
    up = _padded(panel.place(term.up.to(dtype), gated), 1, _RANKS_AT_ONCE).reshape(-1, lanes, rank)
    used = up.ne(0).any(1).byte()
    firsts, ends = used.argmax(1), (used * torch.arange(1, rank + 1)).amax(1)
    span = max(1, int((ends - firsts).max()))
    span += span % 2
    firsts = firsts.clamp(max=rank - span)
    up = up.gather(2, (firsts[:, None, None] + torch.arange(span)).expand(-1, lanes, -1))
    down = down.reshape(rank // _RANKS_AT_ONCE, _RANKS_AT_ONCE, -1, 2, lanes).transpose(1, 2)
    up = up.view(-1, panel.columns // lanes, lanes, span // 2, 2).permute(0, 3, 1, 4, 2)
    return PackedTerm(_words(down), _words(up), firsts.int().numpy(), rank, span, dtype.itemsize == 2)


def _words(pairs: Tensor) -> NDArray[np.int32]:
    """From [..., 2, lanes]."""
    return (pairs.mT if pairs.itemsize == 2 else pairs).contiguous().view(-1).view(torch.int32).numpy()


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """With zeros, to multiples of these."""
    return functional.pad(matrix, [0, -matrix.shape[1] % columns, 0, -len(matrix) % rows])
