"""Presents Hugging Face weight files in Megatron's layout, without reading them yet."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from nemo_inference.architecture import Architecture
from nemo_inference.checkpoints import names
from nemo_inference.checkpoints.huggingface.family import Family, StoredModule
from nemo_inference.checkpoints.huggingface.files import DTYPES, Entry, entries
from nemo_inference.checkpoints.huggingface.quantized import (
    QuantizedMatrix,
    Wanted,
    find_codes,
    find_quantized,
    without_extras,
)
from nemo_inference.checkpoints.huggingface.schemes import Scheme
from nemo_inference.checkpoints.layout import Slot, slots
from nemo_inference.errors import StartupError
from nemo_inference.storage.files import Span
from nemo_inference.storage.gathering import gather
from nemo_inference.storage.quantized import Quantized, concatenate, plain
from nemo_inference.storage.tensor import ALL

_WRAPPERS = re.compile(r"^((model|language_model)\.)*")  # around the language model of a multimodal one


class StoredMatrix(NamedTuple):
    """A matrix or a vector in the files."""

    entry: Entry
    transposed: bool = False
    expert: int | None = None  # its place in a stack

    @property
    def entries(self) -> list[Entry]:
        return [self.entry]

    def read(self, rows: range, columns: slice) -> Tensor:
        stack = () if self.expert is None else (slice(self.expert, self.expert + 1),)
        index = (slice(rows[0], rows[-1] + 1), columns)[: len(self.entry.shape) - len(stack)]
        part = self.entry.read(*stack, *(index[::-1] if self.transposed else index))
        part = part[0] if stack else part
        return (part.t() if self.transposed else part)[:: rows.step]

    def span(self, rows: range) -> Span | None:
        """The bytes of these rows, if they lie together."""
        if not (span := self.entry.span) or self.transposed or rows.step != 1:
            return None
        shape, is_stack = self.entry.shape, self.expert is not None
        size = span.size // math.prod(shape[: 1 + is_stack])
        return span.part(((self.expert or 0) * shape[is_stack] + rows[0]) * size, len(rows) * size)


_Run = tuple[StoredMatrix | QuantizedMatrix, range]
_Items = TypeVar("_Items", range, list[_Run])


@dataclass(frozen=True)
class JoinedTensor:
    """Runs of rows from stored tensors, end to end."""

    runs: list[_Run]

    @classmethod
    def of(cls, entry: Entry) -> "JoinedTensor":
        return cls([(StoredMatrix(entry), range(entry.shape[0]))])

    @property
    def dtype(self) -> torch.dtype | None:
        """None if it is quantised."""
        return DTYPES.get(self.runs[0][0].entries[0].dtype)

    @cached_property
    def is_mixed(self) -> bool:
        """Whether only some of its runs are quantised. It then reads as plain, whichever rows are asked for."""
        return len({type(matrix) for matrix, _ in self.runs}) > 1

    def read(self, rows: slice = ALL, columns: slice = ALL) -> Tensor | Quantized:
        start, stop, _ = rows.indices(sum(len(run) for _, run in self.runs))
        runs = []
        for matrix, run in self.runs:
            if wanted := run[max(0, start) : max(0, stop)]:
                runs.append((matrix, wanted))
            start, stop = start - len(run), stop - len(run)
        if self.is_mixed:
            return torch.cat([plain(matrix.read(run, ALL))[:, columns] for matrix, run in runs])
        first, stored = self.runs[0][0], [(it, run) for it, run in runs if isinstance(it, StoredMatrix)]
        if columns == ALL and isinstance(first, StoredMatrix):
            spans = [span for it, run in stored if it.entry.dtype == first.entry.dtype and (span := it.span(run))]
            if 0 < len(spans) == len(runs):
                shape = first.entry.shape[1 + (first.expert is not None) :]
                return gather(spans, DTYPES[first.entry.dtype]).view(-1, *shape)
        return concatenate([matrix.read(run, columns) for matrix, run in runs])


def find_tensors(folder: Path, family: Family, shape: Architecture, scheme: Scheme) -> dict[str, JoinedTensor]:
    return join_entries(entries(folder), family, shape, scheme)


def join_entries(
    found: Iterable[Entry], family: Family, shape: Architecture, scheme: Scheme, some: bool = False
) -> dict[str, JoinedTensor]:
    """Every tensor of the model, or with `some`, those of which a part is there. One that is missing, misshapen or
    left over is an error.

    As in transformers, a stored output layer that differs from the embedding is kept, tied or not.
    """
    renamed = ((_WRAPPERS.sub("", entry.name.removeprefix(family.base)), entry) for entry in found)
    stored = {
        name: it for name, it in renamed if not (name.startswith(family.others) or it.name.startswith(family.others))
    }
    if any(name.endswith("experts.down_proj") for name in stored):
        family = replace(family, modules={**family.modules, **family.stacked})
    words, output = (f"{family.modules[name][0]}.weight" for name in (names.WORDS, names.OUTPUT))
    if shape.tied_embeddings and (output in stored or find_codes(stored, output)):
        is_plain = not (find_codes(stored, words) or find_codes(stored, output))
        if is_plain and (words not in stored or _equal(stored[words], stored[output])):
            stored.setdefault(words, stored.pop(output))
        else:
            shape = replace(shape, tied_embeddings=False)
    tensors = {
        slot.name: _join(stored, scheme, family.sources(slot), slot, shape)
        for slot in slots(shape)
        if not some or any(it.name.format(slot.expert) in stored for it in family.sources(slot))
    }
    used = {entry.name for tensor in tensors.values() for matrix, _ in tensor.runs for entry in matrix.entries}
    others = (it for it in stored.values() if it.name not in used and not it.name.endswith(family.buffers))
    if unused := without_extras(others, scheme):
        raise StartupError(f"the weights hold {unused[0].name}, for which config.json has no place")
    return tensors


def read_tensors(folder: Path, base: str, into: Mapping[str, Tensor]) -> None:
    """Fill a torch module's state from the tensors whose names begin with `base`, as strictly."""
    stored = {entry.name: entry for entry in entries(folder) if entry.name.startswith(base)}
    for name, tensor in into.items():
        tensor.copy_(_checked(stored, base + name, tuple(tensor.shape)).read())
    if unused := stored.keys() - {base + name for name in into}:
        raise StartupError(f"the weights hold {min(unused)}, for which config.json has no place")


def first_rows(folder: Path, bases: tuple[str, ...], count: int) -> Iterator[Tensor]:
    """Of each tensor whose name begins with one of `bases`, in the order of their names."""
    for entry in sorted(entries(folder), key=lambda entry: entry.name):
        if entry.name.startswith(bases):
            yield plain(JoinedTensor.of(entry).read(slice(0, count)))


def _equal(first: Entry, second: Entry) -> bool:
    if first.held is not None and second.held is not None and first.held.is_set_to(second.held):
        return True
    rows = range(first.shape[0])
    runs = (slice(start, start + 4096) for start in rows[::4096])
    is_alike = first.shape == second.shape and {first.dtype, second.dtype} <= DTYPES.keys()
    return is_alike and all(torch.equal(first.read(run), second.read(run)) for run in runs)


def _checked(stored: dict[str, Entry], name: str, expected: tuple[int, ...]) -> Entry:
    if (entry := stored.get(name)) is None:
        raise StartupError(f"the weights lack {name}")
    if entry.shape != expected:
        raise StartupError(f"{entry.name} has the shape {list(entry.shape)}; config.json implies {list(expected)}")
    if entry.dtype not in DTYPES:
        raise StartupError(f"{entry.name} is stored as {entry.dtype}; only F32, BF16 and F16 are supported")
    return entry


def _join(
    stored: dict[str, Entry], scheme: Scheme, sources: list[StoredModule], slot: Slot, shape: Architecture
) -> JoinedTensor:
    def find(source: StoredModule, rows: int) -> StoredMatrix | QuantizedMatrix:
        name, expert = source.name.format(slot.expert), None if "{}" in source.name else slot.expert
        experts = None if expert is None or slot.layer is None else shape.layers[slot.layer].experts
        stack = (experts.num_experts,) if experts else ()
        if len(slot.columns) == 1 and (codes := find_codes(stored, name)):
            wanted = Wanted(name, (rows, slot.columns[0]), source.transposed, expert, *stack)
            return find_quantized(stored, scheme, codes, wanted)
        size = (*slot.columns, rows) if source.transposed else (rows, *slot.columns)
        return StoredMatrix(_checked(stored, name, (*stack, *size)), source.transposed, expert)

    def runs_of(source: StoredModule, rows: int) -> list[_Run]:
        theirs = slot._replace(parts=source.parts or (rows,), groups=source.groups)
        matrix, runs = find(source, theirs.shape[0]), [range(it.start, it.stop) for it in theirs.rows_of(source.part)]
        return [(matrix, run) for run in (_dealt(runs[0], slot.groups) if len(runs) == 1 else runs)]

    if len(sources) > 1 or sources[0].parts:
        parts = [runs_of(source, rows) for source, rows in zip(sources, slot.parts, strict=True)]
    else:
        whole, rows, count = find(sources[0], slot.shape[0]), range(slot.shape[0]), len(slot.parts)
        if sources[0].order == "grouped":
            return JoinedTensor([(whole, rows)])
        joined = [rows[start:stop] for start, stop in pairwise(accumulate(slot.parts, initial=0))]
        runs = [rows[n::count] for n in range(count)] if sources[0].order == "alternating" else joined
        parts = [[(whole, group) for group in _dealt(run, slot.groups)] for run in runs]
    return JoinedTensor(
        [
            run
            for group in zip(*(_dealt(part, slot.groups) for part in parts), strict=True)
            for part in group
            for run in part
        ]
    )


def _dealt(items: _Items, groups: int) -> list[_Items]:
    size = len(items) // groups
    return [items[group * size : (group + 1) * size] for group in range(groups)]
