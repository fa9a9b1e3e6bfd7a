"""Joins an adapter's stored matrices into one low-rank term for each of our modules."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nemo_inference.checkpoints.layout import Slot
from nemo_inference.errors import StartupError
from nemo_inference.storage.low_rank import LowRank

Adapter = dict[str, LowRank]
"""By Megatron's name for the module, with rows in Megatron's layout."""


class StoredTerm(NamedTuple):
    name: str  # for errors
    down: Tensor
    up: Tensor
    scale: float

    def fits(self, outputs: int, inputs: int) -> bool:
        rank = len(self.down) if self.down.dim() else 0
        return rank > 0 and (self.down.shape, self.up.shape) == ((rank, inputs), (outputs, rank))

    def checked(self, outputs: int, inputs: int) -> "StoredTerm":
        if not self.fits(outputs, inputs):
            shapes = f"{list(self.down.shape)} and {list(self.up.shape)}"
            raise StartupError(f"{self.name} has the shapes {shapes}; the model needs [r, {inputs}] and [{outputs}, r]")
        if not (self.down.isfinite().all() and (self.up * self.scale).isfinite().all()):
            raise StartupError(f"{self.name} holds NaN or infinity")
        return self


class Placed(NamedTuple):
    """The rows `theirs` of a term's output are the rows `ours` of a module's."""

    term: StoredTerm
    theirs: Tensor
    ours: Tensor


def joined(slot: Slot, parts: Sequence[Placed]) -> LowRank:
    """Terms for parts of one matrix, such as its queries and its values, lie end to end along the rank."""
    ups: dict[str, Tensor] = {}
    for term, theirs, ours in parts:
        up = ups.setdefault(term.name, torch.zeros(slot.shape[0], len(term.down)))
        up[ours] = term.up[theirs].float() * term.scale
    downs = {term.name: term.down.float() for term, _, _ in parts}
    return LowRank(torch.cat([*downs.values()]), torch.cat([*ups.values()], dim=1))


def indices(runs: Iterable[slice]) -> Tensor:
    return torch.cat([torch.arange(run.start, run.stop) for run in runs])
