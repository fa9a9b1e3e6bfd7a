"""Refuses a config's numbers that would give NaN, overflow a kernel's integers or take unbounded time."""

import math
from collections.abc import Mapping
from typing import Any

from nemo_inference.errors import StartupError

_MAX_LAYERS = 10_000
_MAX_SIZE = 1 << 30
MAX_HEAD_SIZE = 1 << 14

_POSITIVE = """
    hidden_size intermediate_size vocab_size num_attention_heads max_position_embeddings n_embd n_head n_positions
    original_max_position_embeddings query_pre_attn_scalar logits_scaling decoder_sparse_step kv_lora_rank
    qk_nope_head_dim qk_rope_head_dim v_head_dim rope_theta factor mamba_num_heads mamba_head_dim ssm_state_size
    n_groups conv_kernel linear_conv_kernel_dim linear_key_head_dim linear_value_head_dim linear_num_key_heads
    linear_num_value_heads moe_shared_expert_intermediate_size
""".split()  # noqa: SIM905
_NOT_NEGATIVE = """
    num_key_value_heads sliding_window moe_intermediate_size shared_expert_intermediate_size n_shared_experts
    q_lora_rank attn_logit_softcapping final_logit_softcapping rms_norm_eps layer_norm_eps layer_norm_epsilon
    norm_eps norm_epsilon partial_rotary_factor moe_latent_size
""".split()  # noqa: SIM905
_MOST = {
    "partial_rotary_factor": 1,
    "qk_rope_head_dim": MAX_HEAD_SIZE,
    "num_attention_heads": 1 << 16,
    "n_head": 1 << 16,
    "sliding_window": (1 << 31) - 1,
    "rope_theta": math.inf,
    "max_position_embeddings": math.inf,  # the KV cache bounds the positions
}


def check_layer_count(values: Mapping[str, Any]) -> None:
    """For config.json's own values, because transformers builds a list for each layer as it parses them."""
    for section in values, values.get("text_config") or {}:
        for key in "num_hidden_layers", "n_layer":
            if isinstance(count := section.get(key), int) and not 0 < count <= _MAX_LAYERS:
                raise StartupError(f"a model must have from 1 to {_MAX_LAYERS:,} layers, and {key} is {count:,}")


def check_ranges(config: Any) -> None:
    """For transformers' config. A key that the family does not have is left alone, since nothing reads it."""
    _check({key: value for key, value in vars(config).items() if hasattr(type(config), key)})


def _check(values: Mapping[str, Any]) -> None:
    for key, value in values.items():
        if isinstance(value, dict):  # `rope_parameters`, and its part for each type of layer
            _check(value)
        elif isinstance(value, float) and not math.isfinite(value):
            raise StartupError(f"{key} must be finite, and is {value}")
        elif isinstance(value, int | float) and (key in _POSITIVE or key in _NOT_NEGATIVE):
            if value < 0 or (value == 0 and key in _POSITIVE):
                raise StartupError(f"{key} must be {'positive' if key in _POSITIVE else '0 or more'}, and is {value}")
            if value > (most := _MOST.get(key, _MAX_SIZE)):
                raise StartupError(f"{key} must be at most {most:,}, and is {value:,}")
