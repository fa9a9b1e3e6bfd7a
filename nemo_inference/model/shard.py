"""Which part of each weight one tensor-parallel rank reads. It follows from the shapes of the whole and the shard."""

from enum import StrEnum

import torch
from torch import Tensor

from nemo_inference.checkpoints import names
from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.checkpoints.layout import Slot, slots
from nemo_inference.kernels.weights import Parameters
from nemo_inference.storage.quantized import Quantized, concatenate, pad_rows, plain
from nemo_inference.storage.tensor import ALL


class View(StrEnum):
    """A weight that an op needs, and that is made from a stored one and a number."""

    REPEATED = "repeated"  # a norm, so many times over
    KEYS = "keys"  # what takes that one of a rank's query heads into the latent space
    VALUES = "values"  # what takes that head's result out of it
    SEGMENT = "segment"  # that one of a rank's runs of a matrix's columns, with --tp-invariant


def view(module: str, kind: View, number: int) -> str:
    """The name by which a `Shard` reads it."""
    return f"{module}:{kind}:{number}"


class Shard:
    def __init__(self, checkpoint: Checkpoint, rank: int, size: int) -> None:
        self.whole = checkpoint.architecture
        self.architecture = checkpoint.architecture.shard(size)
        self.rank = rank
        self.size = size
        self._tensors = checkpoint.tensors
        pairs = zip(slots(self.whole), slots(self.architecture), strict=True)
        self._slots = {whole.name: (whole, mine) for whole, mine in pairs}

    def read(self, name: str) -> Parameters:
        """A module or a view."""
        match name.split(":"):
            case module, View.REPEATED, count:
                weight, bias = self._module(module)
                return Parameters(plain(weight).repeat(int(count)), None if bias is None else bias.repeat(int(count)))
            case module, View.KEYS | View.VALUES as kind, head:
                whole, mine = self._slots[module + ".weight"]
                matrix = self._tensors[whole.name].read(self._head_rows(whole, mine, kind, head))
                return Parameters(plain(matrix).T if kind == View.KEYS else matrix)
            case module, View.SEGMENT, number:
                weight, bias = self._module(module, int(number))
                return Parameters(weight, torch.zeros_like(bias) if bias is not None and int(number) else bias)
        return self._module(name)

    def part(self, name: str) -> tuple[list[slice], slice, int]:
        """Of a matrix or a view of one: the whole's rows and columns that `read` takes, and the rows of zeros after."""
        module, *view = name.split(":")
        whole, mine = self._slots[module + ".weight"]
        if view and View.SEGMENT not in view:
            return [self._head_rows(whole, mine, *view)], ALL, 0
        runs, columns = self._rows(whole, mine), self._columns(whole, mine, int(view[1]) if view else None)
        return runs, columns, mine.shape[0] - sum(len(range(whole.shape[0])[it]) for it in runs)

    def _head_rows(self, whole: Slot, mine: Slot, kind: str, head: str) -> slice:
        return whole.rows_of(kind == View.VALUES)[self.rank * mine.groups + int(head)]

    def _columns(self, whole: Slot, mine: Slot, segment: int | None) -> slice:
        if segment is not None:
            size = whole.columns[0] // self.whole.sum_segments
            return slice(start := self.rank * mine.columns[0] + segment * size, start + size)
        if whole.columns == mine.columns:
            return ALL
        return slice(self.rank * mine.columns[0], (self.rank + 1) * mine.columns[0])

    def _module(self, module: str, segment: int | None = None) -> Parameters:
        """Where ranks split a matrix's columns, only rank 0 gets its bias, so that their sum holds it once."""
        whole, mine = self._slots[module + ".weight"]
        bias = self._slots.get(module + ".bias") if self.rank == 0 or whole.columns == mine.columns else None
        weight = self._read(whole, mine, segment)
        return Parameters(
            plain(weight) if whole.module in names.PRECISE else weight, plain(self._read(*bias)) if bias else None
        )

    def _read(self, whole: Slot, mine: Slot, segment: int | None = None) -> Tensor | Quantized:
        columns = self._columns(whole, mine, segment)
        tensor = concatenate([self._tensors[whole.name].read(rows, columns) for rows in self._rows(whole, mine)])
        missing = mine.shape[0] - len(tensor)  # the end of a vocabulary that the ranks do not divide
        return pad_rows(tensor, missing) if missing else tensor

    def _rows(self, whole: Slot, mine: Slot) -> list[slice]:
        """This rank's share of each of the tensor's parts, such as queries, keys and values, in the stored order."""
        runs: list[slice] = []
        stored = [whole.rows_of(part) for part in range(len(whole.parts))]
        for group in range(mine.groups):
            for all_rows, my_rows, places in zip(whole.parts, mine.parts, stored, strict=True):
                copies = self.size * my_rows // all_rows  # the ranks that hold the same rows, as of a key-value head
                count = my_rows // mine.groups
                index, offset = divmod(self.rank // copies * my_rows + group * count, all_rows // whole.groups)
                start = places[index].start + offset
                stop = min(start + count, places[index].stop)
                runs.append(slice(runs.pop().start if runs and runs[-1].stop == start else start, stop))
        return runs
