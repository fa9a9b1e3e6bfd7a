"""`save_tiny`'s arguments for a model of each Hugging Face family, with the options of its published configs."""

_MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}
_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 16.0, "original_max_position_embeddings": 32}
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.5,
    "short_factor": [1.0, 1.1, 1.4],
    "long_factor": [1.2, 3.0, 30.0],
}
_GRANITE = {
    "attention_multiplier": 0.2,
    "embedding_multiplier": 12.0,
    "logits_scaling": 6.0,
    "residual_multiplier": 0.22,
}
_GEMMA4 = {
    "kind": "gemma4_text",
    **_MIXED,
    "global_head_dim": 24,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 3.0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
}
_QWEN_MOE = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
_DEEPSEEK = {
    "kind": "deepseek_v3",
    "num_key_value_heads": 4,
    "head_dim": 8,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 10,
    "v_head_dim": 14,
    "kv_lora_rank": 24,
    "q_lora_rank": 20,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 20,
    "n_routed_experts": 12,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}

DENSE = {
    "gemma": {"kind": "gemma", "num_key_value_heads": 1, "hidden_act": "gelu"},
    "gemma2": {
        "kind": "gemma2",
        **_MIXED,
        "query_pre_attn_scalar": 7,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
    },
    "gemma3": {
        "kind": "gemma3_text",
        **_MIXED,
        "query_pre_attn_scalar": 7,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        },
    },
    "gemma4": _GEMMA4,
    "phi3": {
        "kind": "phi3",
        "pad_token_id": 0,
        "sliding_window": 30,
        "original_max_position_embeddings": 64,
        "rope_parameters": _LONGROPE,
    },
    "granite": {"kind": "granite", **_GRANITE, "tie_word_embeddings": True},
    "olmo2": {"kind": "olmo2", "num_key_value_heads": 4},
    "olmo2 with one key-value head": {"kind": "olmo2", "num_key_value_heads": 1},
    "smollm3": {"kind": "smollm3", "pad_token_id": 0, "no_rope_layer_interval": 2},
    "pythia": {"kind": "gpt_neox", "num_key_value_heads": None, "rotary_pct": 0.5},
    "redpajama": {"kind": "gpt_neox", "num_key_value_heads": None, "rotary_pct": 1.0, "use_parallel_residual": False},
    "starcoder2": {"kind": "starcoder2", "sliding_window": 20},
    "ministral": {"kind": "ministral", **_MIXED},
    "ministral3": {
        "kind": "ministral3",
        "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1},
    },
    "qwen3 with yarn": {"kind": "qwen3", "rope_parameters": _YARN},
}
EXPERTS = {
    "mixtral": {"kind": "mixtral", "num_local_experts": 8},
    "qwen2_moe": {"kind": "qwen2_moe", **_QWEN_MOE, "shared_expert_intermediate_size": 36, "mlp_only_layers": [0]},
    "qwen3_moe": {"kind": "qwen3_moe", **_QWEN_MOE, "norm_topk_prob": True},
    "granitemoe": {"kind": "granitemoe", **_GRANITE, "num_local_experts": 8, "num_experts_per_tok": 4},
    "gemma4_moe": _GEMMA4
    | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 20},
    "gpt_oss": {"kind": "gpt_oss", **_MIXED, "num_local_experts": 6, "rope_parameters": _YARN | {"truncate": False}},
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v3 with plain queries": _DEEPSEEK
    | {"q_lora_rank": None, "n_group": 1, "topk_group": 1, "rope_interleave": False, "attention_bias": True},
}
_MAMBA = {
    "kind": "nemotron_h",
    "mamba_num_heads": 8,
    "mamba_head_dim": 10,
    "n_groups": 4,
    "ssm_state_size": 6,
    "chunk_size": 16,
}
_NEMOTRON_EXPERTS = {
    "hybrid_override_pattern": "ME*E",
    "moe_intermediate_size": 20,
    "moe_shared_expert_intermediate_size": 36,
    "routed_scaling_factor": 2.5,
}
_DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 10,
}
_SHARED = {"shared_expert_intermediate_size": 36}
HYBRID = {
    "nemotron_h": _MAMBA | {"hybrid_override_pattern": "M-M*-"},
    "nemotron_h with no attention": _MAMBA | {"hybrid_override_pattern": "MM", "use_bias": True},
    "nemotron_3": _MAMBA | _NEMOTRON_EXPERTS,
    "nemotron_3 with latent experts": _MAMBA | _NEMOTRON_EXPERTS | {"moe_latent_size": 16},
    "qwen3_next": {"kind": "qwen3_next", **_DELTA, **_QWEN_MOE, **_SHARED},
    "qwen3_5": {"kind": "qwen3_5_text", **_DELTA},
    "qwen3_5_moe": {"kind": "qwen3_5_moe_text", **_DELTA, **_QWEN_MOE, **_SHARED},
}
ALL = DENSE | EXPERTS | HYBRID
