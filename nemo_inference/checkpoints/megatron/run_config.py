"""Reads Megatron-Bridge's run_config.yaml as a NeMo 1 config."""

import re
from collections.abc import Mapping
from typing import Any

from nemo_inference.checkpoints.megatron.tokenizers import with_tokenizer
from nemo_inference.checkpoints.nemo.mcore import nemo_keys, target
from nemo_inference.errors import StartupError
from nemo_inference.storage.files import Tree

# Classes whose arithmetic is all in their fields. Gemma's and others' is partly in their code.
_FAMILIES = "GPT|Llama|CodeLlama|Mistral|Mixtral|Nemotron|Qwen"
_PACKAGE = r"megatron\.(bridge|training)\.models\.([a-z0-9_]+\.)*"
_CLASS = re.compile(
    rf"{_PACKAGE}((?!Llama4)({_FAMILIES})\d*(MoE|Nemotron(Nano8B|70B))?(Model)?Provider[\dxAPMB_]*"
    "|(Bridge)?GPTModelConfig)"
)
_HYBRID_CLASS = re.compile(
    rf"{_PACKAGE}((NVIDIA)?Mamba(Hybrid)?|Hybrid|NemotronH|Nemotron3?Nano)(Model)?[\dMBv_]*(Provider|Config)[\dPMBv_]*"
)


def from_run_config(document: Mapping[str, Any], folder: Tree) -> dict[str, Any]:
    model = _section(document, "model")
    is_hybrid = bool(_HYBRID_CLASS.fullmatch(name := target(model)))
    if not (is_hybrid or _CLASS.fullmatch(name)):
        families = _FAMILIES.replace("|", ", ") + ", Mamba, Hybrid, NemotronH"
        raise StartupError(f"the Megatron-Bridge class {name[:200]!r} is not supported; these families are: {families}")
    if document.get("peft"):
        raise StartupError("the config's peft is not supported; merge the adapter into its base model first")
    # A provider has TransformerConfig's fields as its own, and a model config has them in a section.
    fields = _section(model, "transformer") | model
    source = model.get("hf_model_id") or _section(model, "extra_checkpoint_metadata").get("hf_model_id")
    options = _section(document, "tokenizer")
    if source and options.get("tokenizer_type") in (None, "NullTokenizer"):
        options = {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": source}
    return with_tokenizer(nemo_keys(fields, is_hybrid), options, folder)


def _section(values: Mapping[str, Any], key: str) -> dict[str, Any]:
    return section if isinstance(section := values.get(key), dict) else {}
