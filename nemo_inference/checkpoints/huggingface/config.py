"""Reads config.json: the model's family, and its architecture."""

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoConfig

from nemo_inference.architecture import Architecture
from nemo_inference.checkpoints.huggingface.config_ranges import check_layer_count, check_ranges
from nemo_inference.checkpoints.huggingface.families import FAMILIES
from nemo_inference.checkpoints.huggingface.family import Family
from nemo_inference.checkpoints.huggingface.rotary import rope_of
from nemo_inference.checkpoints.rope import Rope
from nemo_inference.checkpoints.vision.family import Vision
from nemo_inference.checkpoints.vision.idefics3 import Idefics3
from nemo_inference.errors import StartupError
from nemo_inference.storage.files import explained

log = logging.getLogger(__name__)

VISIONS: dict[str, type[Vision]] = {"idefics3": Idefics3}
# Multimodal models whose towers we lack, and the family that their language model has if its config names none of
# ours. Each gives a prompt of text alone the same logits as that language model does.
_TEXT_ONLY = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "llava": "llama",
    "ministral3": "ministral3",
    "mistral3": "mistral",
    "qwen2_vl": "qwen2",
    "qwen2_5_vl": "qwen2",
    "qwen3_vl": "qwen3",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
_TOWERS = ("vision_tower.", "visual.", "multi_modal_projector.", "embed_vision.", "audio_tower.", "embed_audio.")
_REQUIRED = {"is_causal": True, "dual_chunk_attention_config": None}


class ModelConfig(NamedTuple):
    family: Family
    config: Any  # transformers'
    architecture: Architecture
    rope: Rope | None


def read_model_config(folder: Path, max_model_len: int | None = None) -> ModelConfig:
    """`max_model_len` only chooses the frequencies of a rotary embedding that depends on the context's length."""
    with explained(f"cannot use {folder / 'config.json'}"):
        values = json.loads((folder / "config.json").read_bytes(), object_hook=_special_float)
        return model_config(values, max_model_len)


def model_config(values: dict[str, Any], max_model_len: int | None = None) -> ModelConfig:
    family, config = _parse(values)
    (text := config.get_text_config()).max_model_len = max_model_len
    architecture = replace(family.describe(text), tied_embeddings=config.tie_word_embeddings)
    return ModelConfig(family, config, architecture, rope_of(text))


def _special_float(values: dict[str, Any]) -> Any:
    """transformers writes infinity so, since JSON has none."""
    return float(values["__float__"]) if values.keys() == {"__float__"} else values


def _parse(values: dict[str, Any]) -> tuple[Family, Any]:
    _check_kind(kind := values.get("model_type"), [*FAMILIES, *VISIONS, *_TEXT_ONLY])
    if is_text_only := kind in _TEXT_ONLY and (kind not in FAMILIES or "text_config" in values):
        values = _language_model(values)
    values.pop("quantization_config", None)  # which `read_scheme` reads
    check_layer_count(values)
    config = AutoConfig.for_model(**values)
    _check_kind((text := config.get_text_config()).model_type, [*FAMILIES])
    check_ranges(text)
    family = FAMILIES[text.model_type]
    for option, value in {**_REQUIRED, **family.required}.items():
        allowed = value if isinstance(value, tuple) else (value,)
        if any(getattr(section, option, allowed[0]) not in allowed for section in (config, text)):
            raise StartupError(f"{option} is supported only as {' or '.join(map(json.dumps, allowed))}")
    family = family.adapt(family, text)
    if vision := VISIONS.get(config.model_type):
        family = replace(family, base=vision.text_base, others=family.others + vision.tower_bases)
    elif is_text_only:
        log.warning("serving only the text of this %s model: its vision tower is not supported", kind)
        family = replace(family, others=family.others + _TOWERS)
    return family, config


def _language_model(values: dict[str, Any]) -> dict[str, Any]:
    """A multimodal config's, as a config of its own."""
    text = dict(values.get("text_config") or values)
    if (kind := text.get("model_type")) in (None, values["model_type"], values["model_type"] + "_text"):
        kind = _TEXT_ONLY[values["model_type"]]
    _check_kind(kind, [*FAMILIES])
    outer = {key: values[key] for key in ("eos_token_id", "dtype", "torch_dtype", *_REQUIRED) if values.get(key)}
    if values.get("tie_word_embeddings"):
        outer["tie_word_embeddings"] = True
    for key in "rope_scaling", "rope_parameters":  # text has one position on all of M-RoPE's axes, which is plain RoPE
        if isinstance(rope := text.get(key), dict):
            text[key] = {name: "default" if it == "mrope" else it for name, it in rope.items() if "mrope" not in name}
    return text | outer | {"model_type": kind}


def _check_kind(kind: object, known: list[str]) -> None:
    if kind not in known:
        raise StartupError(f"the model_type {kind!r} is not supported; those that are: {', '.join(sorted(set(known)))}")
