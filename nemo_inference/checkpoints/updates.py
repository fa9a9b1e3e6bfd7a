"""The tensors of an update, checked against the running model: a checkpoint's, or the parts that ranks offer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from nemo_inference.architecture import Architecture
from nemo_inference.checkpoints import names
from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.checkpoints.fingerprint import shape_fingerprint, tower_checksum
from nemo_inference.checkpoints.formats import open_checkpoint
from nemo_inference.checkpoints.huggingface import reader as huggingface
from nemo_inference.checkpoints.huggingface.files import weights_file
from nemo_inference.checkpoints.layout import Slot, slots
from nemo_inference.checkpoints.quantization import stored_forms
from nemo_inference.command import Offer, TensorPart
from nemo_inference.errors import StartupError
from nemo_inference.settings import Settings
from nemo_inference.storage.quantized import plain
from nemo_inference.storage.tensor import ALL, StoredTensor

_PADDED = names.WORDS, names.OUTPUT, names.POSITIONS  # they may have more rows than the model uses


def from_disk(running: Checkpoint, path: str, settings: Settings) -> Mapping[str, StoredTensor]:
    """No weights are downloaded. A Hugging Face folder needs no tokenizer, since the running one stays."""
    if not (place := Path(path).expanduser().absolute()).exists():
        raise StartupError(f"there is no file or folder {path}")
    template, length = settings.chat_template, settings.max_model_len
    if (place / "config.json").exists() and weights_file(place):
        new = huggingface.open_checkpoint(str(place), None, template, max_model_len=length, running=running.tokenizer)
        new = new.limited(length)
    else:
        new = open_checkpoint(str(place), settings.tokenizer, template, max_model_len=length)
    mine, theirs = (shape_fingerprint(it.architecture) for it in (running, new))
    if changed := next((key for key in mine | theirs if mine.get(key) != theirs.get(key)), None):
        raise StartupError(f"{path} is another model: its {changed} is {theirs.get(changed)}, not {mine.get(changed)}")
    if _forms(new) != _forms(running):
        theirs_are, mine_are = (it.quantization or "unquantised" for it in (new, running))
        raise StartupError(f"{path} stores its matrices ({theirs_are}) otherwise than the running model ({mine_are})")
    if running.vision and (not new.vision or tower_checksum(new.vision) != tower_checksum(running.vision)):
        raise StartupError(f"{path} has another vision tower, and only the language model can be updated")
    return new.tensors


def _forms(checkpoint: Checkpoint) -> dict[str, object]:
    forms = stored_forms(checkpoint)
    return {slot.name: (it.kind, it.group_size, it.offsets is None, it.order is None) for slot, it in forms}


class _Share(NamedTuple):
    tensor: StoredTensor
    part: TensorPart


def from_offers(
    running: Checkpoint, offers: Sequence[Offer], tensor: Callable[[Offer, str], StoredTensor]
) -> Mapping[str, StoredTensor]:
    """Where several offers have the same part, the first is read. A module comes whole, or not at all."""
    if running.quantization:
        raise StartupError(f"the model is stored as {running.quantization}, so only such a checkpoint can update it")
    offered: dict[str, dict[int, _Share]] = {}
    for offer in offers:
        for name, part in offer.parts.items():
            offered.setdefault(name, {}).setdefault(part.number, _Share(tensor(offer, name), part))
    wanted = {slot.name: slot for slot in slots(running.architecture)}
    if unknown := next((name for name in offered if name not in wanted), None):
        reason = ", since its output layer is its embedding" * unknown.startswith(names.OUTPUT)
        raise StartupError(f"the model has no place for {unknown}{reason}")
    if not (modules := {names.module_of(name) for name in offered}):
        raise StartupError("the update holds no weights")
    if half := next((name for name in wanted if names.module_of(name) in modules and name not in offered), None):
        raise StartupError(f"the weights lack {half}; a module's weight and bias are updated together")
    return {name: _joined(wanted[name], list(shares.values())) for name, shares in offered.items()}


def first_missing(shape: Architecture, tensors: Mapping[str, StoredTensor]) -> str | None:
    return next((slot.name for slot in slots(shape) if slot.name not in tensors), None)


def _joined(slot: Slot, shares: list[_Share]) -> StoredTensor:
    """How ranks split a tensor follows from the shapes of a part and the whole."""
    shape, count = shares[0].part.shape, shares[0].part.of
    if any((share.part.shape, share.part.of) != (shape, count) for share in shares):
        raise StartupError(f"the ranks' parts of {slot.name} have different shapes")
    rows = shape[0] if shape else 0
    is_padded, same_columns = slot.module in _PADDED, shape[1:] == slot.columns
    is_vocabulary = is_padded and slot.module != names.POSITIONS
    if (count == 1 or not is_vocabulary) and (
        shape == slot.shape or (is_padded and same_columns and rows > slot.shape[0])
    ):
        return _RowRuns([(shares[0].tensor, 0, slot.shape[0])])
    by_rows = same_columns and (rows * count == slot.shape[0] or (is_vocabulary and rows * count > slot.shape[0]))
    if not by_rows and not (len(shape) == 2 and (rows, shape[1] * count) == slot.shape):
        among = f" on each of {count} ranks" * (count > 1)
        raise StartupError(f"{slot.name} has the shape {list(shape)}{among}; the model's is {list(slot.shape)}")
    if len(shares) < count:
        raise StartupError(f"{count} ranks split {slot.name}, and {len(shares)} gave their part; see spmd=True")
    tensors = [share.tensor for share in sorted(shares, key=lambda share: share.part.number)]
    if not by_rows:
        return _ColumnRuns(tensors, shape[1])
    if is_vocabulary or slot.groups > 1 or slot.module == names.QKV:
        return _RowRuns([(it, 0, max(0, min(rows, slot.shape[0] - n * rows))) for n, it in enumerate(tensors)])
    sizes = [size // count for size in slot.parts]  # a rank has its share of each part, as of the gates and the ups
    return _RowRuns([(it, sum(sizes[:n]), size) for n, size in enumerate(sizes) for it in tensors])


@dataclass(frozen=True)
class _RowRuns:
    runs: list[tuple[StoredTensor, int, int]]  # each with its first row there, and its number of rows

    def read(self, rows: slice = ALL, columns: slice = ALL) -> Tensor:
        start, stop, _ = rows.indices(sum(size for *_, size in self.runs))
        parts = []
        for tensor, first, size in self.runs:
            if wanted := range(first, first + size)[max(0, start) : max(0, stop)]:
                parts.append(plain(tensor.read(slice(wanted.start, wanted.stop), columns)))
            start, stop = start - size, stop - size
        return _concatenated(parts or [plain(self.runs[0][0].read(slice(0, 1), columns))[:0]], 0)


@dataclass(frozen=True)
class _ColumnRuns:
    tensors: list[StoredTensor]
    width: int

    def read(self, rows: slice = ALL, columns: slice = ALL) -> Tensor:
        start, stop, _ = columns.indices(self.width * len(self.tensors))
        runs = (range(self.width)[max(0, start - at) : stop - at] for at in range(0, stop, self.width))
        pairs = zip(self.tensors, runs, strict=False)
        return _concatenated([plain(it.read(rows, slice(run.start, run.stop))) for it, run in pairs if run], 1)


def _concatenated(parts: list[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat([part.cpu() for part in parts], axis)
