"""Granite: Llama with factors on the embedding, the attention scores, the residuals and the logits."""

from typing import Any

from nemo_inference.architecture import Architecture, ExpertsSpec, LayerSpec
from nemo_inference.checkpoints.huggingface import config_keys as keys
from nemo_inference.checkpoints.huggingface.family import Family


def describe(config: Any, experts: ExpertsSpec | None = None) -> Architecture:
    attention = keys.attention(config, config.attention_bias, scale=config.attention_multiplier)
    mlp = keys.mlp(config, bias=not experts and config.mlp_bias)
    layer = LayerSpec(attention, mlp, experts, residual_scale=config.residual_multiplier)
    scales = {"embedding_scale": config.embedding_multiplier, "logit_scale": 1 / config.logits_scaling}
    return keys.decoder(config, lambda _: layer, **scales)


FAMILY = Family(describe)
