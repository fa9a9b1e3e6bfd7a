"""Packs LoRA adapters for the C++ kernels (csrc/adapters.h)."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nemo_inference.architecture import Activation
from nemo_inference.kernels.cpu.packing import Packer
from nemo_inference.kernels.weights import Parameters
from nemo_inference.storage.low_rank import LowRank


class Panel(NamedTuple):
    """The columns of a packed matrix's panel, and of each of its vectors."""

    columns: int
    lanes: int

    def place(self, rows: Tensor, outputs: int) -> Tensor:
        """The packed column of each of these rows of a gated matrix."""
        output, is_up = rows % outputs, rows // outputs
        return (2 * (output // self.lanes) + is_up) * self.lanes + output % self.lanes


class TermBlock(NamedTuple):
    down: Any  # these two are native matrices
    up: Any
    columns: NDArray[np.int32]


PackedAdapter = Mapping[str, Sequence[TermBlock]]


def pack_term(term: LowRank, gated: bool, packer: Packer, panel: Panel) -> list[TermBlock]:
    blocks = []
    for down, up, rows in _blocks(term):
        fold = max(n for n in (1, 2, 4, 8) if n == 1 or (n * len(down) <= panel.columns and down.shape[1] % n == 0))
        first, second = (packer.pack(Parameters(it)) for it in (torch.cat(down.chunk(fold, dim=1)), up))
        columns = panel.place(rows, len(term.up) // 2) if gated else rows
        blocks.append(TermBlock(packer.matrix(first), packer.matrix(second), columns.int().numpy()))
    return blocks


def activation_matrix(packer: Packer, panel: Panel, activation: Activation, gated: bool) -> Any:
    """An identity. Through it the activation is the very code that a product applies in a step without adapters,
    and so a token with none keeps its bits."""
    rows = torch.arange(panel.columns)
    identity = torch.eye(panel.columns)[panel.place(rows, panel.columns // 2) if gated else rows]
    return packer.matrix(packer.pack(Parameters(identity), gated), activation)


def _blocks(term: LowRank) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Cuts the rank wherever no output uses both sides. Gives each piece's `down`, its `up`, and that one's outputs."""
    used, rank = term.up != 0, len(term.down)
    is_live, first = used.any(1), used.byte().argmax(1)
    reach = torch.zeros(rank, dtype=torch.int64)  # where the outputs that begin at each place end
    reach.scatter_reduce_(0, first[is_live], (rank - used.flip(1).byte().argmax(1))[is_live], "amax")
    cuts = [end for end, furthest in enumerate(reach.cummax(0).values.tolist(), 1) if furthest <= end]
    for start, stop in pairwise([0, *cuts]):
        if len(rows := (is_live & (first >= start) & (first < stop)).nonzero()[:, 0]):
            yield term.down[start:stop], term.up[rows, start:stop], rows
