"""A model as the rest of the project sees it, and the names and shapes of its tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor

from nemo_inference.architecture import Architecture
from nemo_inference.checkpoints.chat import ChatTemplate
from nemo_inference.checkpoints.rope import Rope
from nemo_inference.checkpoints.tokenizer import Tokenizer

if TYPE_CHECKING:  # it reads weights, by this module's names
    from nemo_inference.checkpoints.vision import Vision

ALL = slice(None)

WORDS = "embedding.word_embeddings"
POSITIONS = "embedding.position_embeddings"
FINAL_NORM = "decoder.final_layernorm"
OUTPUT = "output_layer"
# These follow `layer_prefix`.
ATTENTION_NORM = "input_layernorm"
QKV = "self_attention.linear_qkv"  # rows go group by group: its query heads, its key head, its value head
QUERY_NORM = "self_attention.q_layernorm"
KEY_NORM = "self_attention.k_layernorm"
PROJECTION = "self_attention.linear_proj"
MLP_NORM = "pre_mlp_layernorm"
FC1 = "mlp.linear_fc1"  # if gated: all the gate rows, then all the up rows
FC2 = "mlp.linear_fc2"


def layer_prefix(layer: int) -> str:
    return f"decoder.layers.{layer}."


class StoredTensor(Protocol):
    def read(self, rows: slice = ALL, columns: slice = ALL) -> Tensor:
        """Read this part and no more. A matrix is [outputs, inputs]; a vector has only rows."""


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
    show_progress: Callable[[range], None] = lambda layers: None  # of a first stage with these layers, from now on
    vision: "Vision | None" = None  # if it takes images

    @property
    def nemo_chat_formats(self) -> dict[str, Any]:
        """Those that the NeMo config holds, by their dotted keys."""
        keys = (("data", "chat_prompt_tokens"), ("tokenizer", "chat_template"))
        sections = ((f"{outer}.{key}", self.nemo_config.get(outer), key) for outer, key in keys)
        return {name: it[key] for name, it, key in sections if isinstance(it, dict) and it.get(key)}
