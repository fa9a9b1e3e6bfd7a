"""SmolLM3: Llama in which some layers have no rotary embedding."""

from dataclasses import replace
from typing import Any

from nemo_inference.architecture import Architecture, LayerSpec, RotarySpec
from nemo_inference.checkpoints.huggingface import config_keys as keys
from nemo_inference.checkpoints.huggingface.family import Family


def describe(config: Any) -> Architecture:
    def layer(index: int) -> LayerSpec:
        attention = keys.attention(config, config.attention_bias, window=keys.window(config, index))
        if not config.no_rope_layers[index]:  # despite its name, a 1 there means that the layer has one
            attention = replace(attention, rotary=RotarySpec())
        return LayerSpec(attention, keys.mlp(config, bias=config.mlp_bias))

    return keys.decoder(config, layer)


FAMILY = Family(describe)
