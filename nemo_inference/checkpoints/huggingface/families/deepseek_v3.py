"""DeepSeek-V3 and R1: latent attention, and after the first layers, grouped routing and shared experts."""

import math
from dataclasses import replace
from typing import Any

from nemo_inference.architecture import (
    Architecture,
    AttentionSpec,
    ExpertsSpec,
    LatentSpec,
    LayerSpec,
    NormSpec,
    RouterSpec,
)
from nemo_inference.checkpoints import names
from nemo_inference.checkpoints.huggingface import config_keys as keys
from nemo_inference.checkpoints.huggingface.family import QWEN_MOE_MODULES, Family, StoredModule, stacked_experts
from nemo_inference.checkpoints.huggingface.rotary import rotary

_LATENT_NORM = NormSpec("rms", 1e-6)  # whatever rms_norm_eps is


def describe(config: Any) -> Architecture:
    router = RouterSpec(
        config.num_experts_per_tok,
        "sigmoid",
        normalize=bool(config.norm_topk_prob),
        scale=config.routed_scaling_factor,
        selection_bias=True,
        groups=config.n_group,
        top_groups=config.topk_group,
    )
    expert, shared = (keys.mlp(config, size=n * config.moe_intermediate_size) for n in (1, config.n_shared_experts))
    experts = ExpertsSpec(config.n_routed_experts, router, shared if config.n_shared_experts else None)
    dense = LayerSpec(_attention(config), keys.mlp(config))
    sparse = replace(dense, mlp=expert, experts=experts)
    return keys.decoder(config, lambda index: dense if index < config.first_k_dense_replace else sparse)


def _attention(config: Any) -> AttentionSpec:
    heads, size, rope = config.num_attention_heads, config.qk_head_dim, config.rope_parameters
    scale = size**-0.5
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim") and rope["factor"] > 1:
        scale *= (0.1 * rope["mscale_all_dim"] * math.log(rope["factor"]) + 1) ** 2
    return AttentionSpec(
        heads,
        heads,
        size,
        replace(rotary(config, config.qk_rope_head_dim), interleaved=bool(config.rope_interleave)),
        scale=scale,
        qkv_bias=config.attention_bias,
        projection_bias=config.attention_bias,
        latent=LatentSpec(config.q_lora_rank or 0, config.kv_lora_rank, config.v_head_dim, _LATENT_NORM),
    )


def adapt(family: Family, config: Any) -> Family:
    """The layers for multi-token prediction follow the model's own, and are not run."""
    extra = range(config.num_hidden_layers, config.num_hidden_layers + min(config.num_mtp_layers or 0, 64))
    return replace(family, others=tuple(map(family.layer.format, extra)))


FAMILY = Family(
    describe,
    required={"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1},
    modules=QWEN_MOE_MODULES
    | {
        names.QUERY: ("self_attn.q_proj",),
        names.QUERY_DOWN: ("self_attn.q_a_proj",),
        names.QUERY_NORM: ("self_attn.q_a_layernorm",),
        names.QUERY_UP: ("self_attn.q_b_proj",),
        names.KV_DOWN: ("self_attn.kv_a_proj_with_mqa",),
        names.KV_NORM: ("self_attn.kv_a_layernorm",),
        names.KV_UP: (StoredModule("self_attn.kv_b_proj", order="grouped"),),
        names.SELECTION_BIAS: (StoredModule("mlp.gate.e_score_correction_bias", is_parameter=True),),
        names.SHARED_FC1: ("mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj"),
        names.SHARED_FC2: ("mlp.shared_experts.down_proj",),
    },
    stacked=stacked_experts("mlp."),
    adapt=adapt,
)
