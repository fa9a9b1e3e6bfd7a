"""How the ranks that share a layer put their parts together."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_inference.kernels.eager import add_in_tree

# From here on, two collectives, with each rank adding up one part, move less than one in which all add up all.
_SCATTER_BYTES = 1 << 19
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its name in older torch


class TensorParallelGroup:
    """The kernels' `Collectives`, over Megatron's tensor-parallel group. With none, a rank on its own."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self.group = group
        self.rank, self.size = (group.rank(), group.size()) if group else (0, 1)

    def share(self, tensor: Tensor) -> None:
        """Give every rank what the first one's tensor holds."""
        if self.size > 1:
            dist.broadcast(tensor, group=self.group, group_src=0)

    def all_reduce(self, partial: Tensor) -> None:
        if self.size > 1 and len(partial):
            partial.copy_(_add_in_order(self.exchange(partial, _add_in_order)))

    def all_reduce_in_tree(self, partial: Tensor) -> None:
        if self.size <= 3:  # for which the tree is the ranks' order
            self.all_reduce(partial)
        elif len(partial):
            partial.copy_(add_in_tree(self.exchange(partial, add_in_tree)))

    def exchange(self, partial: Tensor, add: Callable[[Tensor], Tensor]) -> Tensor:
        """Collectives only move data here. NCCL chooses an all-reduce's algorithm, and cuts its ring's
        chunks, by the size of the message, so the order of its sums would change with the batch."""
        if self.size > 2 and partial.nbytes >= _SCATTER_BYTES and partial.numel() % self.size == 0:
            terms = partial.new_empty(self.size, partial.numel() // self.size)
            dist.all_to_all_single(terms, partial.view_as(terms), group=self.group)
            return self.all_gather(add(terms)).view(1, *partial.shape)
        return self.all_gather(partial)

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Every rank's, along a new first axis."""
        everyone = tensor.new_empty(self.size, *tensor.shape)
        if tensor.numel():
            _all_gather(everyone.view(-1), tensor.view(-1), self.group)
        return everyone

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

    def exchange(self, partial: Tensor, add: Callable[[Tensor], Tensor]) -> Tensor:
        everyone = partial.new_empty(self.size, *partial.shape)
        self._communicator.gather(partial.view(1, -1).numpy(), everyone.view(1, -1).numpy())
        return everyone

    def gather(self, logits: Tensor, vocab_size: int) -> Tensor:
        whole = logits if self.rank else logits.new_empty(len(logits), vocab_size)
        self._communicator.gather(logits.numpy(), None if self.rank else whole.numpy())
        return whole


def _add_in_order(terms: Tensor) -> Tensor:
    total = terms[0]
    for term in terms[1:]:
        total += term
    return total
