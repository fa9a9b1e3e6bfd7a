"""What a Hugging Face model family provides: its config's keys to our specs, and its tensors' names to ours."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from nemo_inference.architecture import Architecture
from nemo_inference.checkpoints import names
from nemo_inference.checkpoints.layout import Slot
from nemo_inference.checkpoints.rope import Rope

LLAMA_MODULES = {
    names.WORDS: ("embed_tokens",),
    names.ATTENTION_NORM: ("input_layernorm",),
    names.QKV: ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    names.QUERY_NORM: ("self_attn.q_norm",),
    names.KEY_NORM: ("self_attn.k_norm",),
    names.PROJECTION: ("self_attn.o_proj",),
    names.MLP_NORM: ("post_attention_layernorm",),
    names.FC1: ("mlp.gate_proj", "mlp.up_proj"),
    names.FC2: ("mlp.down_proj",),
    names.FINAL_NORM: ("norm",),
    names.OUTPUT: ("lm_head",),
}


@dataclass(frozen=True)
class Family:
    """The defaults are Llama's."""

    describe: Callable[[Any], Architecture]  # from transformers' config
    # The inverse, for `convert`: the keys of the nearest config. Without it, no model is written as this family.
    export: Callable[[Architecture, Rope | None], dict[str, Any]] | None = None
    required: Mapping[str, object] = field(default_factory=dict)  # config options that we implement at one value only
    base: str = "model."  # before every name but the output layer's; some checkpoints leave it out
    layer: str = "layers.{}."
    modules: Mapping[str, tuple[str, ...]] = field(default_factory=LLAMA_MODULES.copy)  # ours, and what it is made from
    transposed: bool = False  # the layers' matrices are stored as [inputs, outputs]
    buffers: tuple[str, ...] = (".rotary_emb.inv_freq",)  # the endings of stored tensors that are not weights
    others: tuple[str, ...] = ()  # the beginnings of those that are another module's, such as a vision tower's

    def sources(self, slot: Slot) -> list[str]:
        """The names, after `base`, of the tensors that one of ours is made from."""
        prefix = "" if slot.layer is None else self.layer.format(slot.layer)
        return [prefix + source + slot.ending for source in self.modules[slot.module]]

    def is_transposed(self, slot: Slot) -> bool:
        return self.transposed and slot.layer is not None
