"""Qwen1.5 and Qwen2 with a mixture of experts, and a shared expert behind a gate."""

from typing import Any

from nemo_inference.architecture import Architecture, AttentionSpec, ExpertsSpec, LayerSpec, RouterSpec
from nemo_inference.checkpoints import names
from nemo_inference.checkpoints.huggingface import config_keys as keys
from nemo_inference.checkpoints.huggingface.family import QWEN_MOE_MODULES, Family, stacked_experts


def sparse_layer(config: Any, index: int, attention: AttentionSpec | None, **options: Any) -> LayerSpec:
    """For Qwen3 too. `options` are further fields of the experts' spec."""
    if index in config.mlp_only_layers or not config.num_experts or (index + 1) % config.decoder_sparse_step:
        return LayerSpec(attention, keys.mlp(config))
    experts = ExpertsSpec(
        config.num_experts, RouterSpec(config.num_experts_per_tok, normalize=config.norm_topk_prob), **options
    )
    return LayerSpec(attention, keys.mlp(config, size=config.moe_intermediate_size), experts)


def describe(config: Any) -> Architecture:
    def layer(index: int) -> LayerSpec:
        attention = keys.attention(config, qkv_bias=config.qkv_bias, window=keys.window(config, index))
        shared = keys.mlp(config, size=config.shared_expert_intermediate_size)
        return sparse_layer(config, index, attention, shared=shared, shared_gate=True)

    return keys.decoder(config, layer)


FAMILY = Family(
    describe,
    modules=QWEN_MOE_MODULES
    | {
        names.SHARED_FC1: ("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"),
        names.SHARED_FC2: ("mlp.shared_expert.down_proj",),
        names.SHARED_GATE: ("mlp.shared_expert_gate",),
    },
    stacked=stacked_experts("mlp."),
)
