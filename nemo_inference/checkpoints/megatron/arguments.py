"""Reads Megatron-LM's command-line arguments, which its checkpoints store, as a NeMo 1 config."""

import json
from collections.abc import Mapping
from typing import Any

from nemo_inference.checkpoints.megatron.tokenizers import with_tokenizer
from nemo_inference.checkpoints.nemo.hybrid import STACK_SPEC, stated_pattern
from nemo_inference.checkpoints.nemo.mcore import nemo_keys
from nemo_inference.errors import StartupError
from nemo_inference.storage.files import Tree

# Most arguments have the names of TransformerConfig's fields. These had others, in some versions or in all.
_RENAMED = {
    "norm_epsilon": "layernorm_epsilon",
    "apply_layernorm_1p": "layernorm_zero_centered_gamma",
    "num_experts": "num_moe_experts",
    "use_rope_scaling": "rope_scaling",
    "rotary_seq_len_interpolation_factor": "seq_len_interpolation_factor",
    "rope_theta": "rotary_base",
}
_HYBRID_SPECS = "megatron.core.models.mamba.mamba_layer_specs", "megatron.core.models.hybrid.hybrid_layer_specs"
_UNSUPPORTED = (
    "yaml_cfg",
    "heterogeneous_layers_config_path",
    "retro_add_retriever",
    "decoder_num_layers",
    "wide_residual_num_streams",
)


def from_arguments(arguments: Mapping[str, Any], folder: Tree) -> dict[str, Any]:
    has_hybrid_spec = _is_hybrid_spec(arguments.get("spec"))
    for name in _UNSUPPORTED if has_hybrid_spec else ("spec", *_UNSUPPORTED):
        if value := arguments.get(name):
            raise StartupError(f"the checkpoint's args.{name}: {json.dumps(value)[:80]} is not supported")
    given = {name: value for name, value in arguments.items() if value is not None}
    fields = given | {field: given[name] for name, field in _RENAMED.items() if name in given}
    fields |= {
        "num_layers": given.get("num_layers") or given.get("encoder_num_layers"),
        "num_query_groups": given.get("num_query_groups") if given.get("group_query_attention") else None,
        "share_embeddings_and_output_weights": not given.get("untie_embeddings_and_output_weights"),
        "position_embedding_type": _positions(given),
        "encoder_seq_length": given.get("max_position_embeddings"),  # `seq_length` is only that of the training data
        "seq_length": given.get("max_position_embeddings"),
        "params_dtype": "bfloat16" if given.get("bf16") else "float16" if given.get("fp16") else "float32",
        "vocab_size": given.get("padded_vocab_size"),
        **_activation(given),
    }
    return with_tokenizer(nemo_keys(fields, has_hybrid_spec or bool(stated_pattern(given))), arguments, folder)


def _is_hybrid_spec(spec: object) -> bool:
    match spec:
        case [module, str(name)]:
            return module in _HYBRID_SPECS and bool(STACK_SPEC.fullmatch(name))
    return False


def _positions(arguments: Mapping[str, Any]) -> object:
    if arguments.get("use_rotary_position_embeddings"):
        return "rope"
    kind = arguments.get("position_embedding_type", "learned_absolute")
    return "none" if kind == "learned_absolute" and not arguments.get("add_position_embedding", True) else kind


def _activation(arguments: Mapping[str, Any]) -> dict[str, Any]:
    flags = {"swiglu": "silu", "squared_relu": "squared_relu", "quick_geglu": "quick_gelu", "openai_gelu": "fast_gelu"}
    flag = next((flag for flag in flags if arguments.get(flag)), "")
    return {
        "activation_func": flags.get(flag, "gelu"),
        "gated_linear_unit": flag in ("swiglu", "quick_geglu") or arguments.get("gated_linear_unit"),
        "bias_activation_fusion": not flag and arguments.get("bias_gelu_fusion", True),  # which is the tanh form
    }
