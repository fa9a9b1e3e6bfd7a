"""Writes a model as a Hugging Face folder, in the family that has exactly its architecture."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from nemo_inference.architecture import Architecture
from nemo_inference.checkpoints import names
from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.checkpoints.huggingface.compressed_writer import CompressedWriter
from nemo_inference.checkpoints.huggingface.families import FAMILIES
from nemo_inference.checkpoints.huggingface.family import Family
from nemo_inference.checkpoints.huggingface.reader import load_tokenizer
from nemo_inference.checkpoints.huggingface.version4 import add_version_4_keys
from nemo_inference.checkpoints.layout import lost_options, slots
from nemo_inference.errors import StartupError
from nemo_inference.settings import Quantize
from nemo_inference.storage.quantized import plain

log = logging.getLogger(__name__)

SHARD_BYTES = 1 << 30
_PROBES = ("Hello, world! It's 2024.", "  two spaces,\n\ta tab and a last space ", "naïve café, 東京 🙂")


def write_huggingface(checkpoint: Checkpoint, folder: Path, quantize: Quantize = Quantize.NONE) -> None:
    config = _config(checkpoint)
    family, tokenizer = FAMILIES[config.model_type], checkpoint.tokenizer
    config.save_pretrained(folder)
    _write_generation_config(checkpoint, folder)
    tokenizer.source.save_pretrained(folder)
    add_version_4_keys(folder)
    if tokenizer.origin.settings["library"] == "sentencepiece":
        (folder / "tokenizer.model").write_bytes(tokenizer.origin.files["model"])
    written = load_tokenizer(folder, config)
    if odd := [text for text in _PROBES if written.encode(text, add_special_tokens=False) != tokenizer.encode(text)]:
        log.warning("transformers does not cut every text as the original tokenizer does; one is %r", odd[0])
    for key in checkpoint.nemo_chat_formats:
        log.warning("a Hugging Face folder has no place for %s; for chat, serve it with --chat-template", key)
    compressed = None if quantize == Quantize.NONE else CompressedWriter(quantize, checkpoint.dtype)
    _write_shards(_tensors(checkpoint, family, family.describe(config), compressed), folder)
    if compressed:
        compressed.finish(folder)


def _write_generation_config(checkpoint: Checkpoint, folder: Path) -> None:
    ids = {"bos_token_id": checkpoint.tokenizer.bos_id, "eos_token_id": sorted(checkpoint.eos_ids) or None}
    defaults = dict(checkpoint.generation_config)
    if defaults.keys() & {"temperature", "top_k", "top_p", "min_p"}:  # which transformers uses only when it samples
        defaults.setdefault("do_sample", True)
    (folder / "generation_config.json").write_text(json.dumps(ids | defaults, indent=2) + "\n")


def _config(checkpoint: Checkpoint) -> Any:
    """Each family's nearest config is read back as any other would be, and must give the same architecture."""
    shape = checkpoint.architecture
    ids = {"bos_token_id": checkpoint.tokenizer.bos_id, "eos_token_id": checkpoint.tokenizer.eos_id}
    common = {"vocab_size": shape.vocab_size, "tie_word_embeddings": shape.tied_embeddings, "dtype": checkpoint.dtype}
    configs, lost, differing = {}, {}, {}
    for kind, family in FAMILIES.items():
        if not family.export:
            continue
        options = family.export(shape, checkpoint.rope) | {"architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind]]}
        try:
            configs[kind] = AutoConfig.for_model(kind, **common, **ids, **options)
        except Exception:  # a family's own checks, such as that the heads divide the hidden size
            lost[kind] = differing[kind] = ["attention.head_size"]
        else:
            written = family.describe(configs[kind])
            lost[kind], differing[kind] = lost_options(shape, written), shape.differences(written)
    # A bias that the model lacks is written as zeros, if nothing fits without.
    nearest = min(lost, key=lambda kind: (len(lost[kind]), len(differing[kind])))
    if lost[nearest]:
        raise StartupError(
            f"none of the families {', '.join(lost)} has this architecture; "
            f"the nearest, {nearest}, differs in {', '.join(lost[nearest])}"
        )
    return configs[nearest]


def _tensors(
    checkpoint: Checkpoint, family: Family, shape: Architecture, compressed: CompressedWriter | None
) -> Iterator[tuple[str, Tensor]]:
    for slot in slots(shape):
        if stored := checkpoint.tensors.get(slot.name):
            parts = [
                torch.cat([plain(stored.read(run), checkpoint.dtype) for run in slot.rows_of(part)])
                for part in range(len(slot.parts))
            ]
        else:
            parts = [torch.zeros(rows, dtype=checkpoint.dtype) for rows in slot.parts]
        sources, base = family.sources(slot), "" if slot.module == names.OUTPUT else family.base
        for source, part in zip(sources, [torch.cat(parts)] if len(sources) < len(parts) else parts, strict=True):
            name = base + source.name.format(slot.expert)
            if compressed and not source.transposed:
                yield from compressed.tensors(slot, name, part)
            else:
                yield name, (part.t() if source.transposed else part).contiguous()


def _write_shards(tensors: Iterator[tuple[str, Tensor]], folder: Path) -> None:
    """A file's name holds the number of files, so they are renamed at the end."""
    shards: list[list[str]] = []
    total = 0
    for shard in _grouped(tensors):
        save_file(shard, folder / str(len(shards)), {"format": "pt"})
        shards.append(list(shard))
        total += sum(tensor.nbytes for tensor in shard.values())
    places: dict[str, str] = {}
    for number, held in enumerate(shards):
        file = f"model-{number + 1:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else "model.safetensors"
        (folder / str(number)).rename(folder / file).chmod((folder / "config.json").stat().st_mode)
        places |= dict.fromkeys(held, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _grouped(tensors: Iterator[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """One dict, filled again for each shard, so that only one shard is in memory."""
    shard: dict[str, Tensor] = {}
    for name, tensor in tensors:
        if shard and sum(held.nbytes for held in shard.values()) + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard.clear()
        shard[name] = tensor
    yield shard
