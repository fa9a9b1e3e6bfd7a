"""Phi-3, Phi-3.5 and Phi-4: Llama with joined matrices, and perhaps a partial rotary embedding and LongRoPE."""

from typing import Any

from nemo_inference.architecture import Architecture, LayerSpec
from nemo_inference.checkpoints import names
from nemo_inference.checkpoints.huggingface import config_keys as keys
from nemo_inference.checkpoints.huggingface.family import LLAMA_MODULES, Family


def describe(config: Any) -> Architecture:
    layer = LayerSpec(keys.attention(config, partly_rotary=True, window=config.sliding_window or 0), keys.mlp(config))
    return keys.decoder(config, lambda _: layer)


FAMILY = Family(
    describe, modules=LLAMA_MODULES | {names.QKV: ("self_attn.qkv_proj",), names.FC1: ("mlp.gate_up_proj",)}
)
