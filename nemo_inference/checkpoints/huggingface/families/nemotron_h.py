"""Nemotron-H and Nemotron 3: each layer is one of Mamba-2, attention with no positions, an MLP or experts."""

import math
from typing import Any

from nemo_inference.architecture import (
    Architecture,
    ExpertsSpec,
    LayerSpec,
    MlpSpec,
    NormSpec,
    RecurrenceSpec,
    RotarySpec,
    RouterSpec,
)
from nemo_inference.checkpoints import names
from nemo_inference.checkpoints.huggingface import config_keys as keys
from nemo_inference.checkpoints.huggingface.family import Family, StoredModule


def describe(config: Any) -> Architecture:
    def mlp(size: int, bias: bool = config.mlp_bias) -> MlpSpec:
        return MlpSpec(size, keys.activation(config.mlp_hidden_act), gated=False, bias=bias)

    def layer(index: int) -> LayerSpec:
        match config.layers_block_type[index]:
            case "linear_attention":
                sizes = config.mamba_num_heads, config.n_groups, config.ssm_state_size, config.mamba_head_dim
                mamba = RecurrenceSpec("mamba2", *sizes, config.conv_kernel, config.use_conv_bias, config.use_bias)
                return LayerSpec(None, None, recurrence=mamba)
            case "full_attention":
                return LayerSpec(keys.attention(config, rotary=RotarySpec()), None)
            case "mlp":
                return LayerSpec(None, mlp(config.intermediate_size))
        router = RouterSpec(
            config.num_experts_per_tok,
            "sigmoid",
            normalize=config.norm_topk_prob,
            scale=config.routed_scaling_factor,
            selection_bias=True,
            groups=config.n_group,
            top_groups=config.topk_group,
        )
        shared = mlp(config.moe_shared_expert_intermediate_size)
        experts = ExpertsSpec(config.n_routed_experts, router, shared, latent_size=config.moe_latent_size or 0)
        return LayerSpec(None, mlp(config.moe_intermediate_size, bias=False), experts)

    return keys.decoder(config, layer, NormSpec("rms", config.layer_norm_epsilon))


FAMILY = Family(
    describe,
    required={
        "time_step_limit": ([0, math.inf], (0, math.inf)),
        "mamba_hidden_act": "silu",
        "sliding_window": None,
        "attention_bias": False,
    },
    base="backbone.",
    modules={
        names.WORDS: ("embeddings",),
        names.ATTENTION_NORM: ("norm",),
        names.QKV: ("mixer.q_proj", "mixer.k_proj", "mixer.v_proj"),
        names.PROJECTION: ("mixer.o_proj",),
        **{
            name: (name,) for name in (names.RECURRENT_IN, names.CONVOLUTION, names.RECURRENT_NORM, names.RECURRENT_OUT)
        },
        **{name: (StoredModule(name, is_parameter=True),) for name in (names.DT_BIAS, names.A_LOG, names.SKIP)},
        names.MLP_NORM: ("norm",),
        names.FC1: ("mixer.up_proj",),
        names.FC2: ("mixer.down_proj",),
        names.ROUTER: ("mixer.gate",),
        names.SELECTION_BIAS: (StoredModule("mixer.gate.e_score_correction_bias", is_parameter=True),),
        names.EXPERT_FC1: ("mixer.experts.{}.up_proj",),
        names.EXPERT_FC2: ("mixer.experts.{}.down_proj",),
        names.SHARED_FC1: ("mixer.shared_experts.up_proj",),
        names.SHARED_FC2: ("mixer.shared_experts.down_proj",),
        names.LATENT_DOWN: ("mixer.fc1_latent_proj",),
        names.LATENT_UP: ("mixer.fc2_latent_proj",),
        names.FINAL_NORM: ("norm_f",),
        names.OUTPUT: ("lm_head",),
    },
    stacked={
        names.EXPERT_FC1: (StoredModule("mixer.experts.up_proj", is_parameter=True),),
        names.EXPERT_FC2: (StoredModule("mixer.experts.down_proj", is_parameter=True),),
    },
    others=("mtp.",),  # the layers for multi-token prediction
)
