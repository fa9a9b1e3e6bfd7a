"""How the ranks that share a layer put their parts together."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# From here on, two collectives, with each rank adding up one part, move less than one in which all add up all.
_SCATTER_BYTES = 1 << 19
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its name in older torch


class TensorParallelGroup:
    """Over Megatron's tensor-parallel group. With no group, a rank that has the whole layer."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self.group = group
        self.rank, self.size = (group.rank(), group.size()) if group else (0, 1)

    def share(self, tensor: Tensor) -> None:
        """Give every rank what the first one's tensor holds."""
        if self.size > 1:
            dist.broadcast(tensor, group=self.group, group_src=0)

    def all_reduce(self, partial: Tensor) -> None:
        """Replace each rank's tensor by the sum of all, in rank order.

        Collectives only move data here. NCCL chooses an all-reduce's algorithm, and cuts its ring's
        chunks, by the size of the message, so the order of its sums would change with the batch.
        """
        if self.size == 1 or not len(partial):
            return
        flat = partial.view(-1)
        if self.size > 2 and flat.nbytes >= _SCATTER_BYTES and len(flat) % self.size == 0:
            parts = torch.empty_like(flat)
            dist.all_to_all_single(parts, flat, group=self.group)
            first, *others = parts.chunk(self.size)
            _all_gather(flat, _add_in_order(first, others, first), self.group)
        else:
            parts = flat.new_empty(self.size * len(flat))
            _all_gather(parts, flat, self.group)
            first, *others = parts.chunk(self.size)
            _add_in_order(first, others, flat)

    def gather(self, logits: Tensor, vocab_size: int) -> Tensor:
        """The first rank gets the whole vocabulary's; the others keep their own."""
        if self.size == 1 or not len(logits):
            return logits
        parts = None if self.rank else [torch.empty_like(logits) for _ in range(self.size)]
        dist.gather(logits, parts, group=self.group, group_dst=0)
        return logits if parts is None else torch.cat(parts, dim=1)[:, :vocab_size].contiguous()


class ShmTensorParallelGroup(TensorParallelGroup):
    """The same bits, for CPU ranks that have a `ShmCommunicator` in shared memory."""

    def __init__(self, group: dist.ProcessGroup, communicator: Any) -> None:
        super().__init__(group)
        self._communicator = communicator

    def all_reduce(self, partial: Tensor) -> None:
        self._communicator.all_reduce(partial.numpy())

    def gather(self, logits: Tensor, vocab_size: int) -> Tensor:
        whole = logits if self.rank else logits.new_empty(len(logits), vocab_size)
        self._communicator.gather(logits.numpy(), None if self.rank else whole.numpy())
        return whole


def _add_in_order(first: Tensor, others: list[Tensor], out: Tensor) -> Tensor:
    for part in others:
        first = torch.add(first, part, out=out)
    return out
