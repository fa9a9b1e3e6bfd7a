"""Llama 1 to 3, and the many models that share its shape, such as SmolLM2."""

from typing import Any

from nemo_inference.architecture import Architecture, LayerSpec
from nemo_inference.checkpoints.huggingface import config_keys as keys
from nemo_inference.checkpoints.huggingface.family import Family
from nemo_inference.checkpoints.rope import Rope


def describe(config: Any) -> Architecture:
    layer = LayerSpec(keys.attention(config, config.attention_bias), keys.mlp(config, bias=config.mlp_bias))
    return keys.decoder(config, lambda _: layer)


def export(shape: Architecture, rope: Rope | None) -> dict[str, Any]:
    biases = {"attention_bias": keys.has_attention_bias(shape), "mlp_bias": shape.first_mlp.bias}
    return keys.exported(shape, rope, rms_norm_eps=shape.norm.epsilon, **biases)


FAMILY = Family(describe, export)
