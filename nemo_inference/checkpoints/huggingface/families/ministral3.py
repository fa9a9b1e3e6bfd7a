"""Ministral 3: Mistral whose queries grow with their position."""

from typing import Any

from nemo_inference.architecture import Architecture, LayerSpec, QueryScaling
from nemo_inference.checkpoints.huggingface import config_keys as keys
from nemo_inference.checkpoints.huggingface.family import Family


def describe(config: Any) -> Architecture:
    rope, scaling = config.rope_parameters, None
    if beta := rope.get("llama_4_scaling_beta"):
        scaling = QueryScaling(beta, rope["original_max_position_embeddings"])
    layer = LayerSpec(
        keys.attention(config, window=config.sliding_window or 0, query_scaling=scaling), keys.mlp(config)
    )
    return keys.decoder(config, lambda _: layer)


FAMILY = Family(describe)
