"""Which part of each weight one tensor-parallel rank reads."""

import torch
from torch import Tensor
from torch.nn import functional

from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.kernels.interface import Weights
from nemo_inference.storage.tensor import ALL


class Shard:
    def __init__(self, checkpoint: Checkpoint, rank: int, size: int) -> None:
        self.whole = checkpoint.architecture
        self.architecture = checkpoint.architecture.shard(size)
        self.rank = rank
        self.size = size
        self._tensors = checkpoint.tensors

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

    def _run(self, count: int, offset: int = 0) -> slice:
        return slice(offset + self.rank * count, offset + (self.rank + 1) * count)

    def _rows(self, module: str, rows: list[slice]) -> Weights:
        weight = torch.cat([self._tensors[module + ".weight"].read(run) for run in rows])
        return Weights(weight, self._bias(module, rows))

    def _bias(self, module: str, rows: list[slice]) -> Tensor | None:
        bias = self._tensors.get(module + ".bias")
        return None if bias is None else torch.cat([bias.read(run) for run in rows])
