"""Writes a model as a Hugging Face folder, in the family that has exactly its architecture."""

import json
import logging
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoConfig, GenerationConfig

from nemo_inference.architecture import Architecture
from nemo_inference.checkpoints import names
from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.checkpoints.huggingface.families import ACTIVATIONS, FAMILIES, LLAMA3_KEYS, Family
from nemo_inference.checkpoints.huggingface.reader import load_tokenizer
from nemo_inference.checkpoints.layout import slots
from nemo_inference.checkpoints.rope import Rope
from nemo_inference.errors import StartupError

log = logging.getLogger(__name__)

SHARD_BYTES = 1 << 30
_CLASSES = {
    "gpt2": "GPT2LMHeadModel",
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "nemotron": "NemotronForCausalLM",
}
_BIASES = ("qkv_bias", "projection_bias", "mlp_bias")
_PROBES = ("Hello, world! It's 2024.", "  two spaces,\n\ta tab and a last space ", "naïve café, 東京 🙂")


def write_huggingface(checkpoint: Checkpoint, folder: Path) -> None:
    config = _config(checkpoint)
    family, tokenizer = FAMILIES[config.model_type], checkpoint.tokenizer
    config.save_pretrained(folder)
    generation = GenerationConfig(bos_token_id=tokenizer.bos_id, eos_token_id=sorted(checkpoint.eos_ids) or None)
    generation.save_pretrained(folder)
    tokenizer.source.save_pretrained(folder)
    if tokenizer.origin.settings["library"] == "sentencepiece":
        (folder / "tokenizer.model").write_bytes(tokenizer.origin.files["model"])
    written = load_tokenizer(folder, config)
    if odd := [text for text in _PROBES if written.encode(text, add_special_tokens=False) != tokenizer.encode(text)]:
        log.warning("transformers does not cut every text as the original tokenizer does; one is %r", odd[0])
    for key in checkpoint.nemo_chat_formats:
        log.warning("a Hugging Face folder has no place for %s; for chat, serve it with --chat-template", key)
    _write_shards(_tensors(checkpoint, family, family.describe(config)), folder)


def _config(checkpoint: Checkpoint) -> Any:
    """Each family's nearest config is read back as any other would be, and must give the same architecture."""
    shape, misfits = checkpoint.architecture, {}
    ids = {"bos_token_id": checkpoint.tokenizer.bos_id, "eos_token_id": checkpoint.tokenizer.eos_id}
    common = {"vocab_size": shape.vocab_size, "tie_word_embeddings": shape.tied_embeddings, "dtype": checkpoint.dtype}
    candidates = _rotary_options(shape, checkpoint.rope) if checkpoint.rope else {"gpt2": _gpt2_options(shape)}
    configs = {}
    for kind, options in candidates.items():
        try:
            configs[kind] = AutoConfig.for_model(kind, architectures=[_CLASSES[kind]], **common, **ids, **options)
        except Exception:  # a family's own checks, such as that the heads divide the width
            misfits[kind] = ["head_size"]
        else:
            theirs = asdict(FAMILIES[kind].describe(configs[kind]))
            misfits[kind] = [name for name, value in theirs.items() if value != getattr(shape, name)]
    # A bias that the model lacks is written as zeros, if nothing fits without.
    blocking = {
        kind: [it for it in fields if it not in _BIASES or getattr(shape, it)] for kind, fields in misfits.items()
    }
    nearest = min(misfits, key=lambda kind: (len(blocking[kind]), len(misfits[kind])))
    if blocking[nearest]:
        raise StartupError(
            f"none of the families {', '.join(FAMILIES)} has this architecture; "
            f"the nearest, {nearest}, differs in {', '.join(blocking[nearest])}"
        )
    return configs[nearest]


def _activation(shape: Architecture) -> str:
    return next(theirs for theirs, ours in ACTIVATIONS.items() if ours == shape.activation)


def _gpt2_options(shape: Architecture) -> dict[str, Any]:
    return {
        "n_layer": shape.layers,
        "n_embd": shape.width,
        "n_head": shape.heads,
        "n_inner": shape.mlp_width,
        "n_positions": shape.context_length,
        "layer_norm_epsilon": shape.norm_epsilon,
        "activation_function": _activation(shape),
    }


def _rotary_options(shape: Architecture, rope: Rope) -> dict[str, dict[str, Any]]:
    parameters: dict[str, Any] = {"rope_type": "default", "rope_theta": float(rope.base)}
    if rope.llama3:
        *factors, context = rope.llama3
        parameters |= dict(zip(LLAMA3_KEYS, [*map(float, factors), context], strict=True), rope_type="llama3")
    elif rope.stretch:
        parameters |= {"rope_type": "linear", "factor": float(rope.stretch)}
    shared = {
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.width,
        "intermediate_size": shape.mlp_width,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.groups,
        "head_dim": shape.head_size,
        "max_position_embeddings": shape.context_length,
        "hidden_act": _activation(shape),
    }
    rms, attention = {"rms_norm_eps": shape.norm_epsilon}, {"attention_bias": shape.qkv_bias or shape.projection_bias}
    window = {"sliding_window": shape.window or None}
    qwen = rms | window | {"use_sliding_window": bool(shape.window), "max_window_layers": 0}
    own: dict[str, dict[str, Any]] = {
        "llama": {**rms, **attention, "mlp_bias": shape.mlp_bias},
        "mistral": {**rms, **window},
        "qwen2": qwen,
        "qwen3": {**qwen, **attention},
        "nemotron": {**attention, "mlp_bias": shape.mlp_bias, "norm_eps": shape.norm_epsilon},
    }
    for kind, options in own.items():
        share = {"partial_rotary_factor": float(rope.share)} if kind == "nemotron" else {}
        options |= shared | {"rope_parameters": parameters | share}
    return own


def _tensors(checkpoint: Checkpoint, family: Family, shape: Architecture) -> Iterator[tuple[str, Tensor]]:
    for slot in slots(shape):
        if stored := checkpoint.tensors.get(slot.name):
            parts = [torch.cat([stored.read(run) for run in slot.rows_of(part)]) for part in range(len(slot.parts))]
        else:
            parts = [torch.zeros(rows, dtype=checkpoint.dtype) for rows in slot.parts]
        sources, base = family.sources(slot), "" if slot.module == names.OUTPUT else family.base
        for source, part in zip(sources, [torch.cat(parts)] if len(sources) < len(parts) else parts, strict=True):
            yield base + source, (part.t() if family.is_transposed(slot) else part).contiguous()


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
