"""A model as the rest of the project sees it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from nemo_inference.adapter import AdapterSource
from nemo_inference.architecture import Architecture
from nemo_inference.checkpoints.huggingface.family import Family
from nemo_inference.checkpoints.names import POSITIONS
from nemo_inference.checkpoints.rope import Rope
from nemo_inference.checkpoints.vision.family import Vision
from nemo_inference.errors import StartupError
from nemo_inference.settings import Quantize
from nemo_inference.storage.tensor import FirstRows, StoredTensor
from nemo_inference.tokenization.chat import ChatTemplate
from nemo_inference.tokenization.tokenizer import Tokenizer


@dataclass(frozen=True)
class Checkpoint:
    architecture: Architecture
    tokenizer: Tokenizer
    chat_template: ChatTemplate
    eos_ids: frozenset[int]  # every id that ends a text
    dtype: torch.dtype
    tensors: Mapping[str, StoredTensor]  # by Megatron's names, each ending in ".weight" or ".bias"
    nemo_config: Mapping[str, Any] = field(default_factory=dict)  # with NeMo 1's keys; empty for other models
    rope: Rope | None = None  # what the architecture's rotary frequencies were computed from
    format: str = ""  # how it is stored, in words
    # Of the first rank of a stage with these layers, from now on.
    show_progress: Callable[[Architecture, range], None] = lambda shape, layers: None
    vision: Vision | None = None  # if it takes images
    family: Family | None = None  # if it is a Hugging Face model, or a GGUF file of one
    adapter: AdapterSource | None = None  # the one that was asked for, if this is its base
    generation_config: Mapping[str, Any] = field(default_factory=dict)  # its sampling defaults, by transformers' keys
    quantization: str = ""  # the name of the scheme, if any of its tensors is stored quantised
    rounding: Quantize = Quantize.NONE  # of the other matrices, as they are read

    @property
    def nemo_chat_formats(self) -> dict[str, Any]:
        """Those that the NeMo config holds, by their dotted keys."""
        keys = (("data", "chat_prompt_tokens"), ("tokenizer", "chat_template"))
        sections = ((f"{outer}.{key}", self.nemo_config.get(outer), key) for outer, key in keys)
        return {name: it[key] for name, it, key in sections if isinstance(it, dict) and it.get(key)}

    def limited(self, max_model_len: int | None) -> "Checkpoint":
        """With a context of this length, and so with no more rows of learned positions."""
        shape, tensors, name = limited(self.architecture, max_model_len), dict(self.tensors), POSITIONS + ".weight"
        if name in tensors:
            tensors[name] = FirstRows(tensors[name], shape.context_length)
        return self if max_model_len is None else replace(self, architecture=shape, tensors=tensors)


def limited(shape: Architecture, max_model_len: int | None) -> Architecture:
    if max_model_len is not None and max_model_len > shape.context_length:
        raise StartupError(f"--max-model-len {max_model_len} is more than the model's {shape.context_length} positions")
    return replace(shape, context_length=max_model_len or shape.context_length)
