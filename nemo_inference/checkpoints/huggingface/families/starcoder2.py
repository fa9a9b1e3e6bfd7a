"""StarCoder2: LayerNorm, biases, an ungated MLP and a sliding window."""

from typing import Any

from nemo_inference.architecture import Architecture, LayerSpec, NormSpec
from nemo_inference.checkpoints import names
from nemo_inference.checkpoints.huggingface import config_keys as keys
from nemo_inference.checkpoints.huggingface.family import LLAMA_MODULES, Family


def describe(config: Any) -> Architecture:
    attention = keys.attention(config, config.use_bias, window=config.sliding_window or 0)
    layer = LayerSpec(attention, keys.mlp(config, gated=False, bias=config.use_bias))
    return keys.decoder(config, lambda _: layer, NormSpec("layer", config.norm_epsilon))


FAMILY = Family(describe, modules=LLAMA_MODULES | {names.FC1: ("mlp.c_fc",), names.FC2: ("mlp.c_proj",)})
