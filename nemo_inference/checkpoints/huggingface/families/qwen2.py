"""Qwen2 and Qwen2.5: Llama with a bias on queries, keys and values, and a window in the later layers."""

from typing import Any

from nemo_inference.architecture import Architecture, LayerSpec
from nemo_inference.checkpoints.huggingface import config_keys as keys
from nemo_inference.checkpoints.huggingface.family import Family
from nemo_inference.checkpoints.rope import Rope


def describe(config: Any) -> Architecture:
    def layer(index: int) -> LayerSpec:
        return LayerSpec(keys.attention(config, qkv_bias=True, window=keys.window(config, index)), keys.mlp(config))

    return keys.decoder(config, layer)


def export(shape: Architecture, rope: Rope | None) -> dict[str, Any]:
    windows = [layer.attention.window if layer.attention else 0 for layer in shape.layers]
    return keys.exported(
        shape,
        rope,
        rms_norm_eps=shape.norm.epsilon,
        use_sliding_window=any(windows),
        sliding_window=max(windows) or None,
        max_window_layers=windows.count(0) if any(windows) else 0,
    )


FAMILY = Family(describe, export)
