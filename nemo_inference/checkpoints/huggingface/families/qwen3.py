"""Qwen3: Llama with a norm on each query head and key head."""

from typing import Any

from nemo_inference.architecture import Architecture, LayerSpec
from nemo_inference.checkpoints.huggingface import config_keys as keys
from nemo_inference.checkpoints.huggingface.families import qwen2
from nemo_inference.checkpoints.huggingface.family import Family
from nemo_inference.checkpoints.rope import Rope


def describe(config: Any) -> Architecture:
    def layer(index: int) -> LayerSpec:
        attention = keys.attention(
            config, config.attention_bias, query_key_norms=True, window=keys.window(config, index)
        )
        return LayerSpec(attention, keys.mlp(config))

    return keys.decoder(config, layer)


def export(shape: Architecture, rope: Rope | None) -> dict[str, Any]:
    return qwen2.export(shape, rope) | {"attention_bias": keys.has_attention_bias(shape)}


FAMILY = Family(describe, export)
