"""Gemma 4: heads that differ by type of layer, a value norm, and perhaps experts beside the MLP."""

from dataclasses import replace
from typing import Any

from nemo_inference.architecture import Architecture, ExpertsSpec, LayerSpec, RouterSpec
from nemo_inference.checkpoints import names
from nemo_inference.checkpoints.huggingface import config_keys as keys
from nemo_inference.checkpoints.huggingface.families import gemma, gemma2
from nemo_inference.checkpoints.huggingface.family import LLAMA_MODULES, Family, StoredModule, stacked_experts


def describe(config: Any) -> Architecture:
    def layer(index: int) -> LayerSpec:
        attention = keys.attention(
            config.per_layer_config[index],
            config.attention_bias,
            layer_type=config.layer_types[index],
            window=keys.window(config, index),
            scale=1.0,
            query_key_norms=True,
            value_norm=True,
        )
        dense = LayerSpec(attention, keys.mlp(config), post_norms=True, output_scale=True)
        if not config.enable_moe_block:
            return dense
        router = RouterSpec(config.top_k_experts, expert_scales=True)
        experts = ExpertsSpec(config.num_experts, router, shared=dense.mlp, branch_norms=True)
        return replace(dense, mlp=keys.mlp(config, size=config.moe_intermediate_size), experts=experts)

    return gemma.decoder(config, layer, plus_one=False)


def adapt(family: Family, config: Any) -> Family:
    """With `attention_k_eq_v`, a full-attention layer projects its values as it does its keys."""
    layers = [n for n, kind in enumerate(config.layer_types) if config.attention_k_eq_v and kind == "full_attention"]
    sources = "self_attn.q_proj", "self_attn.k_proj", "self_attn.k_proj"
    return replace(family, modules={**family.modules, **{names.layer_prefix(n) + names.QKV: sources for n in layers}})


FAMILY = Family(
    describe,
    required={
        "use_bidirectional_attention": (None, "vision"),
        "hidden_size_per_layer_input": 0,
        "num_kv_shared_layers": 0,
    },
    modules={
        **gemma2.MODULES,
        **stacked_experts("", router="router.proj"),
        names.OUTPUT_SCALE: (StoredModule("layer_scalar", is_parameter=True),),
        names.SHARED_FC1: LLAMA_MODULES[names.FC1],
        names.SHARED_FC2: LLAMA_MODULES[names.FC2],
        names.ROUTER_NORM: (StoredModule("router.scale", is_parameter=True),),
        names.EXPERT_SCALES: (StoredModule("router.per_expert_scale", is_parameter=True),),
        names.EXPERTS_NORM: ("pre_feedforward_layernorm_2",),
        names.POST_SHARED_NORM: ("post_feedforward_layernorm_1",),
        names.POST_EXPERTS_NORM: ("post_feedforward_layernorm_2",),
    },
    adapt=adapt,
)
