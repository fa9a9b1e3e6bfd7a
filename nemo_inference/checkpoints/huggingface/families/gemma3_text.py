"""Gemma 3: Gemma 2 with query and key norms, and a rotary embedding for each type of layer."""

from typing import Any

from nemo_inference.architecture import Architecture, LayerSpec
from nemo_inference.checkpoints.huggingface import config_keys as keys
from nemo_inference.checkpoints.huggingface.families import gemma, gemma2
from nemo_inference.checkpoints.huggingface.family import Family


def describe(config: Any) -> Architecture:
    def layer(index: int) -> LayerSpec:
        attention = keys.attention(
            config,
            config.attention_bias,
            layer_type=config.layer_types[index],
            window=keys.window(config, index),
            scale=config.query_pre_attn_scalar**-0.5,
            query_key_norms=True,
        )
        return LayerSpec(attention, keys.mlp(config), post_norms=True)

    return gemma.decoder(config, layer)


FAMILY = Family(describe, required={**gemma2.FAMILY.required, "attn_logit_softcapping": None}, modules=gemma2.MODULES)
