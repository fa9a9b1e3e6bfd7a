"""Writes a model as a `.nemo` archive: a plain tar, with Megatron-core's weights in torch_dist."""

import hashlib
import io
import json
import logging
import math
import pickle
import tarfile
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata as index
from torch.distributed.checkpoint.filesystem import _StorageInfo

from nemo_inference.architecture import Architecture
from nemo_inference.checkpoints import names as ours
from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.checkpoints.layout import Slot, lost_options, slots
from nemo_inference.checkpoints.nemo import names
from nemo_inference.checkpoints.nemo.config import OWN_SECTION, describe
from nemo_inference.checkpoints.nemo.export import config_for
from nemo_inference.checkpoints.nemo.saved import CONFIG
from nemo_inference.checkpoints.nemo.tokenizers import end_ids
from nemo_inference.errors import StartupError
from nemo_inference.storage.documents import to_yaml
from nemo_inference.storage.quantized import plain
from nemo_inference.tokenization.tokenizer import Tokenizer

log = logging.getLogger(__name__)

CHUNK_BYTES = 64 << 20
_TOKENIZER_FOLDER = "tokenizer"
_FILE_NAMES = {"model": "tokenizer.model", "vocab_file": "vocab.json", "merge_file": "merges.txt"}
_BACKENDS = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}


def write_nemo(checkpoint: Checkpoint, path: Path) -> None:
    config, files = _config(checkpoint)
    rows, step = checkpoint.architecture.vocab_size, config["make_vocab_size_divisible_by"]
    shape = describe(config, config.get("override_vocab_size", rows + -rows % step)).architecture
    if lost := lost_options(checkpoint.architecture, replace(shape, vocab_size=rows)):
        raise StartupError(f"a NeMo config cannot describe this model's {', '.join(lost)}")
    with tarfile.open(path, "x:") as archive:
        for name, data in {CONFIG: to_yaml(config), **files}.items():
            _add(archive, name, data)
        weights = _TorchDist(archive, shape)
        for slot in slots(shape):
            weights.add(slot, _bands(checkpoint, slot))
        weights.finish()


def _config(checkpoint: Checkpoint) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The config, and the tokenizer's files."""
    tokenizer = checkpoint.tokenizer
    config = config_for(checkpoint.architecture, checkpoint.rope, checkpoint.dtype)
    own = config.pop(OWN_SECTION, {})
    if "activation" in own:
        log.warning("NeMo has no activation like this model's %s, so it cannot run the archive", own["activation"])
    if tokenizer.size > checkpoint.architecture.vocab_size:
        config["override_vocab_size"] = checkpoint.architecture.vocab_size
    section, files = dict(tokenizer.origin.settings), {}
    for key, data in tokenizer.origin.files.items():
        name = f"{hashlib.sha256(data).hexdigest()[:32]}_{_FILE_NAMES[key]}"
        section[key], files[name] = "nemo:" + name, data
    if section["library"] == "huggingface":  # NeMo finds it by name. We keep a copy, so that the archive is whole.
        section |= {"type": section.get("type", _TOKENIZER_FOLDER), "use_fast": not tokenizer.pieces_are_text}
        files = _transformers_files(tokenizer)
        own |= {"tokenizer_folder": _TOKENIZER_FOLDER, "add_special_tokens": tokenizer.adds_special_tokens}
        own["bos_id"] = tokenizer.bos_id
    if checkpoint.eos_ids != end_ids(tokenizer):
        own["eos_ids"] = sorted(checkpoint.eos_ids)
    if checkpoint.generation_config:
        own["generation_config"] = dict(checkpoint.generation_config)
    config["tokenizer"] = section
    for name, value in checkpoint.nemo_chat_formats.items():
        outer, key = name.split(".")
        config.setdefault(outer, {})[key] = value
    return config | ({OWN_SECTION: own} if own else {}), files


def _transformers_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer.source.save_pretrained(Path(scratch, _TOKENIZER_FOLDER))
        paths = sorted(path for path in Path(scratch).rglob("*") if path.is_file())
        return {path.relative_to(scratch).as_posix(): path.read_bytes() for path in paths}


def _bands(checkpoint: Checkpoint, slot: Slot) -> Iterator[Tensor]:
    """A tensor's rows, some at a time. Padded ids, and biases that the model lacks, are zeros."""
    stored, rows = checkpoint.tensors.get(slot.name), slot.shape[0]
    real = checkpoint.architecture.vocab_size if slot.module in (ours.WORDS, ours.OUTPUT) else rows
    step, dtype = max(1, CHUNK_BYTES // (4 * math.prod(slot.columns))), checkpoint.dtype
    for start in range(0, rows, step):
        part = (
            plain(stored.read(slice(start, min(start + step, real))), checkpoint.dtype)
            if stored and start < real
            else None
        )
        dtype = dtype if part is None else part.dtype
        band = torch.zeros(min(step, rows - start), *slot.columns, dtype=dtype)
        if part is not None:
            band[: len(part)] = part
        yield band


class _TorchDist:
    """Gives each chunk a file of its own, because a tar header states a file's size before its bytes."""

    def __init__(self, archive: tarfile.TarFile, shape: Architecture) -> None:
        self._archive = archive
        self._counts = shape.num_layers, experts.num_experts if (experts := shape.layers[0].experts) else 0
        self._entries: dict[str, Any] = {}
        self._places: dict[index.MetadataIndex, _StorageInfo] = {}

    def add(self, slot: Slot, bands: Iterator[Tensor]) -> None:
        """A stack's first axis is the layers, and for experts its second is those."""
        place = tuple(it for it in (slot.layer, slot.expert) if it is not None)
        stack, has_experts, start = self._counts[: len(place)], bool(self._counts[1]), 0
        name = "model." + (names.stacked(slot.module + slot.ending, has_experts) if stack else slot.name)
        for band in bands:
            new = index.TensorStorageMetadata(index.TensorProperties(band.dtype), torch.Size(stack + slot.shape), [])
            entry = self._entries.setdefault(name, new)
            if band.dtype != entry.properties.dtype:
                log.warning("%s is rounded to %s, because a stack has one dtype", slot.name, entry.properties.dtype)
            chunk = band[(None,) * len(stack)].to(entry.properties.dtype)
            corner = torch.Size([*place, start, *[0] * len(slot.columns)])
            self._save(index.MetadataIndex(name, corner, len(entry.chunks)), chunk)
            entry.chunks.append(index.ChunkStorageMetadata(corner, chunk.shape))
            start += len(band)
        # NeMo looks for Transformer Engine's state beside each linear layer.
        if stack and slot.columns and slot.module != ours.ROUTER:
            shard = "_".join(".".join(map(str, numbers)) for numbers in (place, stack))
            state = f"model.{names.stacked(slot.module)}._extra_state/shard_{shard}"
            self._entries[state] = index.BytesStorageMetadata()
            self._save(index.MetadataIndex(state), [None])

    def finish(self) -> None:
        metadata = index.Metadata(self._entries, {name: (name,) for name in self._entries}, self._places)
        _add(self._archive, "model_weights/.metadata", pickle.dumps(metadata, protocol=4))
        _add(self._archive, "model_weights/common.pt", _saved({}))
        _add(self._archive, "model_weights/metadata.json", json.dumps(_BACKENDS).encode())

    def _save(self, key: index.MetadataIndex, value: object) -> None:
        name, data = f"__0_{len(self._places)}.distcp", _saved(value)
        _add(self._archive, "model_weights/" + name, data)
        self._places[key] = _StorageInfo(name, 0, len(data))


def _saved(value: object) -> bytes:
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def _add(archive: tarfile.TarFile, name: str, data: bytes) -> None:
    member = tarfile.TarInfo("./" + name)
    member.size, member.mtime = len(data), int(time.time())
    archive.addfile(member, io.BytesIO(data))
