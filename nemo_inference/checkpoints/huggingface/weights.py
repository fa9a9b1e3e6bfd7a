"""Presents Hugging Face weight files in Megatron's layout, without reading them yet."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from nemo_inference.architecture import Architecture
from nemo_inference.checkpoints import names
from nemo_inference.checkpoints.huggingface.family import Family
from nemo_inference.checkpoints.huggingface.files import DTYPES, Entry, entries
from nemo_inference.checkpoints.layout import Slot, slots
from nemo_inference.errors import StartupError
from nemo_inference.storage.tensor import ALL


@dataclass(frozen=True)
class JoinedTensor:
    """Runs of rows from stored tensors, end to end."""

    runs: list[tuple[Entry, range]]
    transposed: bool

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.runs[0][0].dtype]

    def read(self, rows: slice = ALL, columns: slice = ALL) -> Tensor:
        start, stop, _ = rows.indices(sum(len(run) for _, run in self.runs))
        parts = []
        for entry, run in self.runs:
            if wanted := run[max(0, start) : max(0, stop)]:
                parts.append(self._read(entry, slice(wanted.start, wanted.stop), columns))
            start, stop = start - len(run), stop - len(run)
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _read(self, entry: Entry, rows: slice, columns: slice) -> Tensor:
        if len(entry.shape) == 1:
            return entry.read(rows)
        return entry.read(columns, rows).T if self.transposed else entry.read(rows, columns)


def find_tensors(folder: Path, family: Family, shape: Architecture) -> dict[str, JoinedTensor]:
    """Every tensor of the model. One that is missing, misshapen or left over is an error.

    As in transformers, a stored output layer that differs from the embedding is kept, tied or not.
    """
    mine = (entry for entry in entries(folder) if not entry.name.startswith(family.others))
    stored = {entry.name.removeprefix(family.base): entry for entry in mine}
    words, output = (family.modules[name][0] + ".weight" for name in (names.WORDS, names.OUTPUT))
    if shape.tied_embeddings and output in stored:
        if words not in stored or _equal(stored[words], stored[output]):
            stored.setdefault(words, stored.pop(output))
        else:
            shape = replace(shape, tied_embeddings=False)
    tensors = {
        slot.name: _join(stored, family.sources(slot), slot, family.is_transposed(slot)) for slot in slots(shape)
    }
    if unused := [entry.name for entry in stored.values() if not entry.name.endswith(family.buffers)]:
        raise StartupError(f"the weights hold {unused[0]}, for which config.json has no place")
    return tensors


def read_tensors(folder: Path, base: str, into: Mapping[str, Tensor]) -> None:
    """Fill a torch module's state from the tensors whose names begin with `base`, as strictly."""
    stored = {entry.name: entry for entry in entries(folder) if entry.name.startswith(base)}
    for name, tensor in into.items():
        tensor.copy_(_take(stored, base + name, tuple(tensor.shape)).read())
    if stored:
        raise StartupError(f"the weights hold {min(stored)}, for which config.json has no place")


def first_rows(folder: Path, bases: tuple[str, ...], count: int) -> Iterator[Tensor]:
    """Of each tensor whose name begins with one of `bases`, in the order of their names."""
    for entry in sorted(entries(folder), key=lambda entry: entry.name):
        if entry.name.startswith(bases):
            yield JoinedTensor([(entry, range(entry.shape[0]))], False).read(slice(0, count))


def _equal(first: Entry, second: Entry) -> bool:
    rows = range(first.shape[0])
    one, other = (JoinedTensor([(entry, rows)], False) for entry in (first, second))
    runs = (slice(start, start + 4096) for start in rows[::4096])
    return first.shape == second.shape and all(torch.equal(one.read(run), other.read(run)) for run in runs)


def _take(stored: dict[str, Entry], name: str, expected: tuple[int, ...]) -> Entry:
    if (entry := stored.pop(name, None)) is None:
        raise StartupError(f"the weights lack {name}")
    if entry.shape != expected:
        raise StartupError(f"{entry.name} has the shape {list(entry.shape)}; config.json implies {list(expected)}")
    if entry.dtype not in DTYPES:
        raise StartupError(f"{entry.name} is stored as {entry.dtype}; only F32, BF16 and F16 are supported")
    return entry


def _join(stored: dict[str, Entry], sources: list[str], slot: Slot, transposed: bool) -> JoinedTensor:
    def take(name: str, rows: int) -> Entry:
        return _take(stored, name, (*slot.columns, rows) if transposed else (rows, *slot.columns))

    if len(sources) == 1:  # the parts are stored as one tensor
        whole = take(sources[0], sum(slot.parts))
        parts = [(whole, sum(slot.parts[:n]), rows) for n, rows in enumerate(slot.parts)]
    else:
        parts = [(take(name, rows), 0, rows) for name, rows in zip(sources, slot.parts, strict=True)]
    runs = [
        (entry, range(first + group * rows // slot.groups, first + (group + 1) * rows // slot.groups))
        for group in range(slot.groups)
        for entry, first, rows in parts
    ]
    return JoinedTensor(runs, transposed)
