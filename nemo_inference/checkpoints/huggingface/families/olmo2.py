"""OLMo 2: norms after each sublayer instead of before it, and one norm over all queries and one over all keys."""

from typing import Any

from nemo_inference.architecture import Architecture, LayerSpec
from nemo_inference.checkpoints.huggingface import config_keys as keys
from nemo_inference.checkpoints.huggingface.families import gemma2
from nemo_inference.checkpoints.huggingface.family import Family


def describe(config: Any) -> Architecture:
    attention = keys.attention(config, config.attention_bias, query_key_norms=True, norms_span_heads=True)
    layer = LayerSpec(attention, keys.mlp(config), pre_norms=False, post_norms=True)
    return keys.decoder(config, lambda _: layer)


FAMILY = Family(describe, modules=gemma2.MODULES)
