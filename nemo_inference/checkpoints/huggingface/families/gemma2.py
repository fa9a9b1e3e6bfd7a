"""Gemma 2: norms after each sublayer, soft caps, and a window in every other layer."""

from typing import Any

from nemo_inference.architecture import Architecture, LayerSpec
from nemo_inference.checkpoints import names
from nemo_inference.checkpoints.huggingface import config_keys as keys
from nemo_inference.checkpoints.huggingface.families import gemma
from nemo_inference.checkpoints.huggingface.family import LLAMA_MODULES, Family


def describe(config: Any) -> Architecture:
    def layer(index: int) -> LayerSpec:
        attention = keys.attention(
            config,
            config.attention_bias,
            window=keys.window(config, index),
            scale=config.query_pre_attn_scalar**-0.5,
            soft_cap=config.attn_logit_softcapping or 0.0,
        )
        return LayerSpec(attention, keys.mlp(config), post_norms=True)

    return gemma.decoder(config, layer)


MODULES = LLAMA_MODULES | {
    names.POST_ATTENTION_NORM: ("post_attention_layernorm",),
    names.MLP_NORM: ("pre_feedforward_layernorm",),
    names.POST_MLP_NORM: ("post_feedforward_layernorm",),
}
FAMILY = Family(describe, required={"use_bidirectional_attention": (None, False)}, modules=MODULES)
