"""Mistral: Llama with a sliding window."""

from typing import Any

from nemo_inference.architecture import Architecture, LayerSpec
from nemo_inference.checkpoints.huggingface import config_keys as keys
from nemo_inference.checkpoints.huggingface.family import Family
from nemo_inference.checkpoints.rope import Rope


def describe(config: Any) -> Architecture:
    return keys.decoder(
        config, lambda n: LayerSpec(keys.attention(config, window=keys.window(config, n)), keys.mlp(config))
    )


def export(shape: Architecture, rope: Rope | None) -> dict[str, Any]:
    window = shape.first_attention.window or None
    return keys.exported(shape, rope, rms_norm_eps=shape.norm.epsilon, sliding_window=window)


FAMILY = Family(describe, export)
