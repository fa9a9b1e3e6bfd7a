"""Gemma 1: Llama with a scaled embedding, and norms that multiply by 1 + their weight."""

import math
from collections.abc import Callable
from typing import Any

from nemo_inference.architecture import Architecture, LayerSpec, NormSpec
from nemo_inference.checkpoints.huggingface import config_keys as keys
from nemo_inference.checkpoints.huggingface.family import Family


def decoder(config: Any, layer: Callable[[int], LayerSpec], plus_one: bool = True) -> Architecture:
    """For every Gemma."""
    soft_cap = getattr(config, "final_logit_softcapping", None) or 0.0
    norm = NormSpec("rms", config.rms_norm_eps, plus_one)
    return keys.decoder(config, layer, norm, embedding_scale=math.sqrt(config.hidden_size), logit_soft_cap=soft_cap)


def describe(config: Any) -> Architecture:
    layer = LayerSpec(keys.attention(config, config.attention_bias), keys.mlp(config))
    return decoder(config, lambda _: layer)


FAMILY = Family(describe, required={"use_bidirectional_attention": (None, False), "final_logit_softcapping": None})
