"""Which options of a NeMo or Megatron config we implement. Any other that changes the model is refused by name."""

import json
import re
from collections.abc import Mapping
from typing import Any

from nemo_inference.errors import IsAdapterError, StartupError

WHOLE_TE_LAYER = "megatron_gpt_full_te_layer_autocast"

# Options that change the arithmetic, each with the values that we implement. Null counts as missing.
_OFF = (False,)
_ONLY: dict[str, tuple[object, ...]] = {
    "transformer_block_type": ("pre_ln",),
    "attention_type": ("multihead",),
    "normalize_attention_scores": (True,),
    "name": ("", "te_gpt", "modelopt", "decoder_block_gpt", WHOLE_TE_LAYER, "megatron_gpt"),
    "drop_layers": ([],),
    "softmax_type": ("vanilla",),
    **dict.fromkeys(("headscale", "megatron_legacy", "multi_query_attention", "multi_latent_attention"), _OFF),
    **dict.fromkeys(("apply_residual_connection_post_layernorm", "qk_l2_norm", "rope_scaling"), _OFF),
    **dict.fromkeys(("attention_output_gate", "heterogeneous_block_specs", "use_mup"), _OFF),
    **dict.fromkeys(("parallel_attention", "new_decoder_architecture", "enable_mhc_connections"), _OFF),
    **dict.fromkeys(("softmax_scale", "no_rope_freq", "attn_logit_softcapping", "final_logit_softcapping"), ()),
    **dict.fromkeys(("window_attn_skip_freq", "experimental_attention_variant", "wide_residual"), ()),
    **dict.fromkeys(("activation_func_clamp_value", "activation_func_tanh_clamp_scale"), ()),
    "activation_func_tanh_clamp_scale_linear": (),
    "glu_linear_offset": (0,),
}
_ONLY_IF_GPT: dict[str, tuple[object, ...]] = {
    "position_embedding_type": ("learned_absolute", "rope"),
    "is_hybrid_model": _OFF,
    "mtp_num_layers": (0,),
}
# The norm inside Megatron's Mamba layer ignores the config's settings for norms, and ours would follow them.
_ONLY_IF_HYBRID: dict[str, tuple[object, ...]] = {
    "layernorm_epsilon": (1e-5,),
    "normalization": ("RMSNorm", "rmsnorm", "LayerNorm", "layernorm"),
    **dict.fromkeys(("layernorm_zero_centered_gamma", "scale_positional_embedding"), _OFF),
    "mcore_gpt": (True,),
}
_ONLY_IF_LEGACY: dict[str, tuple[object, ...]] = {
    "transformer_engine": _OFF,
    "virtual_pipeline_model_parallel_size": (),
    "window_size": (),
    "num_moe_experts": (1, 0),
}
_ONLY_WITH_EXPERTS: dict[str, tuple[object, ...]] = {
    "moe_router_score_function": ("softmax", "sigmoid"),
    "moe_router_load_balancing_type": ("aux_loss", "seq_aux_loss", "global_aux_loss", "none"),  # not sinkhorn
    **dict.fromkeys(("moe_layer_freq", "moe_router_num_groups"), (1,)),
    **dict.fromkeys(("moe_shared_expert_gate", "moe_apply_probs_on_input", "moe_shortcut_connection"), _OFF),
    "moe_num_hash_layers": (0,),
    **dict.fromkeys(("moe_router_topk_limited_devices", "moe_mlp_glu_interleave_size"), ()),
}

# `mcore_customization_config` overrides fields of Megatron's TransformerConfig. These are the ones that we read,
# with NeMo's keys for them, and those that only affect training.
_CUSTOMIZATION = "mcore_customization_config"
_CUSTOMIZABLE = {"add_bias_linear": "bias", "add_qkv_bias": "qkv_bias"} | {
    key: key
    for key in (
        *("window_size", "layernorm_epsilon", "layernorm_zero_centered_gamma", "normalization", "qk_layernorm"),
        *("rotary_interleaved", "bias_activation_fusion", "kv_channels", "num_query_groups", "ffn_hidden_size"),
        *("moe_router_topk", "moe_router_pre_softmax", "moe_router_topk_scaling_factor"),
    )
}
_FOR_TRAINING = re.compile(r"overlap|micro_?batch|fusion|recompute|dropout|cuda_graph|fp8|fp32|init_|comm|grad|loss")


def customized(values: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that `mcore_customization_config` changes."""
    if not isinstance(fields := values.get(_CUSTOMIZATION) or {}, dict):
        raise StartupError(f"the config's {_CUSTOMIZATION} is not a mapping")
    only = _ONLY | _ONLY_IF_GPT
    for key, value in fields.items():
        is_harmless = value in (None, *only.get(key, ())) or (key not in only and _FOR_TRAINING.search(str(key)))
        if not (key in _CUSTOMIZABLE or is_harmless):
            raise StartupError(f"the config's {_CUSTOMIZATION}.{key}: {shown(value)} is not supported")
    changes = {_CUSTOMIZABLE[key]: value for key, value in fields.items() if key in _CUSTOMIZABLE}
    return changes if values.get("mcore_gpt") else {}


def refuse_what_we_lack(values: Mapping[str, Any], is_mcore: bool, has_experts: bool, is_hybrid: bool) -> None:
    only = _ONLY | (_ONLY_IF_HYBRID if is_hybrid else _ONLY_IF_GPT) | (_ONLY_WITH_EXPERTS if has_experts else {})
    for key, allowed in (only if is_mcore else only | _ONLY_IF_LEGACY).items():
        if key in values and values[key] not in allowed:
            model = " on a legacy model" * (key in _ONLY_IF_LEGACY) + " on a hybrid model" * (key in _ONLY_IF_HYBRID)
            raise StartupError(f"the config's {key}: {shown(values[key])} is not supported{model}")
    peft = values.get("peft")
    if peft and not (isinstance(peft, dict) and peft.get("peft_scheme", "?") in (None, "none")):
        raise IsAdapterError("the config's peft is not supported; merge the adapter into its base model first")


def shown(value: object) -> str:
    return json.dumps(value)[:80]
