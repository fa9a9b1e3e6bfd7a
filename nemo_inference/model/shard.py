"""One tensor-parallel rank: which part of each weight it reads, and how parts are put together."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from nemo_inference.checkpoints.checkpoint import ALL, Checkpoint
from nemo_inference.kernels.interface import Weights

# From here on, two collectives, with each rank adding up one part, move less than one in which all add up all.
_SCATTER_BYTES = 1 << 19
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its name in older torch


class Shard:
    def __init__(self, checkpoint: Checkpoint, rank: int, size: int, group: dist.ProcessGroup | None) -> None:
        self.whole = checkpoint.architecture
        self.architecture = checkpoint.architecture.shard(size)
        self.rank = rank
        self.size = size
        self._tensors = checkpoint.tensors
        self._group = group

    def copied(self, module: str) -> Weights:
        return Weights(self._tensors[module + ".weight"].read(), self._bias(module, [ALL]))

    def qkv(self, module: str) -> Weights:
        """This rank's groups, or its share of one group's queries with a copy of that group's key and value."""
        whole, size = self.whole, self.whole.head_size
        group_rows = (whole.heads // whole.groups + 2) * size
        if self.size <= whole.groups:
            return self._rows(module, [self._run(self.architecture.groups * group_rows)])
        group, share = divmod(self.rank, self.size // whole.groups)
        queries, end = self.architecture.heads * size, (group + 1) * group_rows
        first = group * group_rows + share * queries
        return self._rows(module, [slice(first, first + queries), slice(end - 2 * size, end)])

    def column_parallel(self, module: str, outputs: int, parts: int) -> Weights:
        """This rank's `outputs` rows from each of `parts` equal parts, such as gate and up."""
        return self._rows(module, [self._run(outputs, part * outputs * self.size) for part in range(parts)])

    def row_parallel(self, module: str, inputs: int) -> Weights:
        """This rank's columns. Only rank 0 has the bias, so that the sum holds it once."""
        weight = self._tensors[module + ".weight"].read(ALL, self._run(inputs))
        return Weights(weight, None if self.rank else self._bias(module, [ALL]))

    def vocabulary(self, module: str) -> Tensor:
        count = self.architecture.vocab_size
        weight = self._tensors[module + ".weight"].read(self._run(count))
        return functional.pad(weight, [0, 0, 0, count - len(weight)]) if len(weight) < count else weight

    def share(self, tensor: Tensor) -> None:
        """Give every rank what rank 0's tensor holds."""
        if self.size > 1:
            dist.broadcast(tensor, group=self._group, group_src=0)

    def add_up(self, partial: Tensor) -> None:
        """Replace each rank's tensor by the sum of all, in rank order.

        Collectives only move data here. NCCL chooses an all-reduce's algorithm, and cuts its ring's
        chunks, by the size of the message, so the order of its sums would change with the batch.
        """
        if self.size == 1 or not len(partial):
            return
        flat = partial.view(-1)
        if self.size > 2 and flat.nbytes >= _SCATTER_BYTES and len(flat) % self.size == 0:
            parts = torch.empty_like(flat)
            dist.all_to_all_single(parts, flat, group=self._group)
            first, *others = parts.chunk(self.size)
            _all_gather(flat, _add_in_order(first, others, first), self._group)
        else:
            parts = flat.new_empty(self.size * len(flat))
            _all_gather(parts, flat, self._group)
            first, *others = parts.chunk(self.size)
            _add_in_order(first, others, flat)

    def gather_logits(self, logits: Tensor) -> Tensor:
        """Rank 0 gets the whole vocabulary's; the other ranks keep their own."""
        if self.size == 1 or not len(logits):
            return logits
        parts = None if self.rank else [torch.empty_like(logits) for _ in range(self.size)]
        dist.gather(logits, parts, group=self._group, group_dst=0)
        return logits if parts is None else torch.cat(parts, dim=1)[:, : self.whole.vocab_size].contiguous()

    def _run(self, count: int, offset: int = 0) -> slice:
        return slice(offset + self.rank * count, offset + (self.rank + 1) * count)

    def _rows(self, module: str, rows: list[slice]) -> Weights:
        weight = torch.cat([self._tensors[module + ".weight"].read(run) for run in rows])
        return Weights(weight, self._bias(module, rows))

    def _bias(self, module: str, rows: list[slice]) -> Tensor | None:
        bias = self._tensors.get(module + ".bias")
        return None if bias is None else torch.cat([bias.read(run) for run in rows])


def _add_in_order(first: Tensor, others: list[Tensor], out: Tensor) -> Tensor:
    for part in others:
        first = torch.add(first, part, out=out)
    return out
