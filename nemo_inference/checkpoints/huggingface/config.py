"""Reads config.json: the model's family, and its architecture."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoConfig

from nemo_inference.architecture import Architecture
from nemo_inference.checkpoints.huggingface.config_keys import rope_of
from nemo_inference.checkpoints.huggingface.families import FAMILIES
from nemo_inference.checkpoints.huggingface.family import Family
from nemo_inference.checkpoints.rope import Rope
from nemo_inference.checkpoints.vision.family import Vision
from nemo_inference.checkpoints.vision.idefics3 import Idefics3
from nemo_inference.errors import StartupError
from nemo_inference.storage.files import explained

VISIONS: dict[str, type[Vision]] = {"idefics3": Idefics3}
_REQUIRED = {"quantization_config": None, "is_causal": True, "dual_chunk_attention_config": None}


class ModelConfig(NamedTuple):
    family: Family
    config: Any  # transformers'
    architecture: Architecture
    rope: Rope | None


def read_model_config(folder: Path, max_model_len: int | None = None) -> ModelConfig:
    """`max_model_len` only chooses the frequencies of a rotary embedding that depends on the context's length."""
    with explained(f"cannot use {folder / 'config.json'}"):
        family, config = _parse(json.loads((folder / "config.json").read_bytes()))
        (text := config.get_text_config()).max_model_len = max_model_len
        architecture = replace(family.describe(text), tied_embeddings=config.tie_word_embeddings)
        return ModelConfig(family, config, architecture, rope_of(text))


def _parse(values: dict[str, Any]) -> tuple[Family, Any]:
    _check_kind(values.get("model_type"), [*FAMILIES, *VISIONS])
    config = AutoConfig.for_model(**values)
    _check_kind((text := config.get_text_config()).model_type, [*FAMILIES])
    family = FAMILIES[text.model_type]
    for option, value in {**_REQUIRED, **family.required}.items():
        if any(getattr(section, option, value) != value for section in (config, text)):
            raise StartupError(f"{option} is supported only as {json.dumps(value)}")
    if vision := VISIONS.get(config.model_type):
        family = replace(family, base=vision.text_base, others=vision.tower_bases)
    return family, config


def _check_kind(kind: object, known: list[str]) -> None:
    if kind not in known:
        raise StartupError(f"the model_type {kind!r} is not supported; those that are: {', '.join(known)}")
