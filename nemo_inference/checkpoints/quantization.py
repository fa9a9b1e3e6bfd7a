"""A checkpoint's quantised matrices: which ones `--quantize` rounds, and which layouts the stored ones allow."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor

from nemo_inference.checkpoints import names
from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.checkpoints.layout import Slot, slots
from nemo_inference.errors import StartupError
from nemo_inference.settings import Quantize
from nemo_inference.storage.quantized import BITS, GROUP_MULTIPLE, Kind, Quantized, concatenate
from nemo_inference.storage.rounding import INT4_GROUP, round_matrix
from nemo_inference.storage.tensor import ALL, StoredTensor

# Latent attention multiplies by the transpose of part of KV_UP, in which a row's scale would be a column's.
_NEVER_ROUNDED = *names.PRECISE, names.POSITIONS, names.KV_UP, names.RECURRENT_RATES


def rounded_kind(slot: Slot, choice: Quantize) -> Kind | None:
    """What `--quantize` makes of a tensor that is not yet quantised."""
    if choice == Quantize.NONE or len(slot.columns) != 1 or slot.module in _NEVER_ROUNDED:
        return None
    return "int8" if choice == Quantize.INT4 and slot.layer is None else cast(Kind, str(choice))


def quantize(
    checkpoint: Checkpoint, choice: Quantize, device: torch.device | None = None, threads: int = 1
) -> Checkpoint:
    """Its matrices are rounded on `device` as they are read. Those that are stored quantised keep their values,
    and a checkpoint that already has a rounding keeps that."""
    choice = choice if checkpoint.rounding == Quantize.NONE else checkpoint.rounding
    if choice == Quantize.NONE:
        return checkpoint
    tensors = dict(checkpoint.tensors)
    for slot in slots(checkpoint.architecture):
        if slot.name in tensors and (kind := rounded_kind(slot, choice)):  # an update may have only some
            tensors[slot.name] = _Rounded(tensors[slot.name], kind, slot.columns[0], device, threads)
    return replace(checkpoint, tensors=tensors, rounding=choice)


@dataclass(frozen=True)
class _Rounded:
    stored: StoredTensor
    kind: Kind
    inputs: int
    device: torch.device | None
    threads: int

    def read(self, rows: slice = ALL, columns: slice = ALL) -> Tensor | Quantized:
        """Whole groups are rounded, so that a rank gets its part of what a single rank would hold."""
        start, stop, _ = columns.indices(self.inputs)
        size = INT4_GROUP if self.kind == "int4" else self.inputs
        if size < self.inputs and (start % GROUP_MULTIPLE or (stop % GROUP_MULTIPLE and stop < self.inputs)):
            size = 1  # the groups cannot be cut here, so this part has groups of its own
        first, last = start - start % size, min(self.inputs, stop + -stop % size)
        weight = self.stored.read(rows, ALL if last - first == self.inputs else slice(first, last))
        if not isinstance(weight, Quantized):
            weight = round_matrix(weight.to(self.device), self.kind, self.threads)
        elif self.device:
            weight = weight.to(self.device)
        return weight.columns(slice(start - first, stop - first))


def stored_forms(checkpoint: Checkpoint) -> Iterator[tuple[Slot, Quantized]]:
    """Each matrix that is stored quantised, with the first row of each part. A layer's first expert stands for all."""
    for slot in slots(checkpoint.architecture) if checkpoint.quantization else ():
        if len(slot.columns) == 1 and not slot.expert:
            starts = (slot.rows_of(part)[0].start for part in range(len(slot.parts)))
            sample = concatenate([checkpoint.tensors[slot.name].read(slice(start, start + 1)) for start in starts])
            if isinstance(sample, Quantized):
                yield slot, sample


class WeightSizes:
    """The memory that each of a model's tensors takes, scales included."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._stored = {(slot.layer, slot.module): form for slot, form in stored_forms(checkpoint)}
        self._bits = {key: form.bits_per_weight for key, form in self._stored.items()}
        self._rounding = checkpoint.rounding

    def kind(self, slot: Slot) -> Kind | None:
        if slot.ending != ".weight" or slot.module in names.PRECISE:
            return None
        form = self._stored.get((slot.layer, slot.module))
        return rounded_kind(slot, self._rounding) if form is None else form.kind

    def total(self, tensors: Iterable[Slot], plain_bytes: float) -> int:
        """In bytes, with `plain_bytes` for each value that is not quantised."""
        return round(sum(math.prod(slot.shape) * self._bytes(slot, plain_bytes) for slot in tensors))

    def mean(self, tensors: Iterable[Slot], plain_bytes: float) -> float:
        """The bytes of one value."""
        tensors = list(tensors)
        return self.total(tensors, plain_bytes) / max(1, sum(math.prod(slot.shape) for slot in tensors))

    def _bytes(self, slot: Slot, plain_bytes: float) -> float:
        if not (kind := self.kind(slot)):
            return plain_bytes
        if (key := (slot.layer, slot.module)) in self._bits:
            return self._bits[key] / 8
        return (BITS[kind] + (16 / INT4_GROUP if kind == "int4" else 32 / slot.columns[0])) / 8


def check_layout(checkpoint: Checkpoint, ranks: int) -> None:
    """Refuse a tensor-parallel size that would cut a stored group where it cannot be cut."""
    forms = dict(stored_forms(checkpoint)) if ranks > 1 else {}
    if forms and (slot := miscut(checkpoint, forms, ranks)):
        uncut = "--pipeline-parallel" if slot.expert is None else "--expert-parallel"
        shuffled = " that are shuffled (act-order)" * (forms[slot].order is not None)
        raise StartupError(
            f"--tensor-parallel {ranks} cannot split the {slot.columns[0]} inputs of {slot.name}, which "
            f"{checkpoint.quantization} stores in groups of {forms[slot].group_size}{shuffled}; the sizes that can are "
            f"{', '.join(map(str, tensor_parallel_sizes(checkpoint)))}, and {uncut} cuts no group"
        )


def tensor_parallel_sizes(checkpoint: Checkpoint) -> list[int]:
    """Those that both the architecture and the stored groups allow."""
    forms, sizes = dict(stored_forms(checkpoint)), checkpoint.architecture.tensor_parallel_sizes()
    return [size for size in sizes if not (forms and miscut(checkpoint, forms, size))]


def miscut(checkpoint: Checkpoint, forms: dict[Slot, Quantized], ranks: int) -> Slot | None:
    """The first of `forms` that so many tensor-parallel ranks cannot split."""
    shape = checkpoint.architecture
    pairs = zip(slots(shape), slots(shape.shard(ranks)), strict=True)
    return next(
        (whole for whole, mine in pairs if whole in forms and not forms[whole].can_cut_at(mine.columns[0])), None
    )
