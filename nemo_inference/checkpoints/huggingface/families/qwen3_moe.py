"""Qwen3 with a mixture of experts."""

from typing import Any

from nemo_inference.architecture import Architecture
from nemo_inference.checkpoints.huggingface import config_keys as keys
from nemo_inference.checkpoints.huggingface.families import qwen2_moe
from nemo_inference.checkpoints.huggingface.family import QWEN_MOE_MODULES, Family, stacked_experts


def describe(config: Any) -> Architecture:
    attention = keys.attention(config, config.attention_bias, query_key_norms=True, window=config.sliding_window or 0)
    return keys.decoder(config, lambda index: qwen2_moe.sparse_layer(config, index, attention))


FAMILY = Family(describe, modules=QWEN_MOE_MODULES, stacked=stacked_experts("mlp."))
