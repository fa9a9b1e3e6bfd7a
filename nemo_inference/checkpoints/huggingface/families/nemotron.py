"""Nemotron 3 and 4, and Minitron: LayerNorm with 1 + its weight, an ungated MLP and a partial rotary embedding."""

from typing import Any

from nemo_inference.architecture import Architecture, LayerSpec, NormSpec
from nemo_inference.checkpoints import names
from nemo_inference.checkpoints.huggingface import config_keys as keys
from nemo_inference.checkpoints.huggingface.family import LLAMA_MODULES, Family
from nemo_inference.checkpoints.rope import Rope


def describe(config: Any) -> Architecture:
    attention = keys.attention(config, config.attention_bias, partly_rotary=True)
    layer = LayerSpec(attention, keys.mlp(config, gated=False, bias=config.mlp_bias))
    return keys.decoder(config, lambda _: layer, NormSpec("layer", config.norm_eps, plus_one=True))


def export(shape: Architecture, rope: Rope | None) -> dict[str, Any]:
    biases = {"attention_bias": keys.has_attention_bias(shape), "mlp_bias": shape.first_mlp.bias}
    return keys.exported(shape, rope, partly_rotary=True, norm_eps=shape.norm.epsilon, **biases)


FAMILY = Family(describe, export, modules=LLAMA_MODULES | {names.FC1: ("mlp.up_proj",)})
