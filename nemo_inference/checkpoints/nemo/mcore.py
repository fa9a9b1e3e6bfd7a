"""Gives NeMo 1's keys to a config with the fields of Megatron's TransformerConfig, as NeMo 2 and Bridge store it.

Such a config names classes and functions by `_target_`. They are compared, never imported.
"""

from collections.abc import Mapping
from typing import Any

from nemo_inference.checkpoints.generation import listed_eos_ids, sampling_defaults
from nemo_inference.checkpoints.nemo.config import OWN_SECTION
from nemo_inference.checkpoints.nemo.export import running_keys
from nemo_inference.checkpoints.nemo.hybrid import STACK_SPEC, hybrid_keys
from nemo_inference.checkpoints.nemo.supported import WHOLE_TE_LAYER
from nemo_inference.errors import StartupError
from nemo_inference.storage.chunks import DTYPES

_WHOLE_TE_SPEC = "transformer_engine_full_layer_spec"
_LAYER_SPECS = (
    "default_layer_spec",
    "local_layer_spec",
    "transformer_engine_layer_spec",
    "get_gpt_decoder_block_spec",
    _WHOLE_TE_SPEC,
)
_RENAMED = {
    "seq_length": "encoder_seq_length",
    "rotary_percent": "rotary_percentage",
    "add_bias_linear": "bias",
    "add_qkv_bias": "qkv_bias",
    "vocab_size": "override_vocab_size",
}
# By function: our name, and NeMo 1's for it ungated and gated.
_ACTIVATIONS = {
    "silu": ("silu", None, "fast-swiglu"),
    "gelu": ("gelu", "gelu", "fast-geglu"),
    "openai_gelu": ("gelu_tanh", "gelu", "fast-geglu"),
    "fast_gelu": ("gelu_tanh", "gelu", "fast-geglu"),
    "quick_gelu": ("gelu_sigmoid", "approx-gelu", None),
    "relu": ("relu", None, "fast-reglu"),
    "squared_relu": ("squared_relu", "squared-relu", None),
}


def nemo_keys(fields: Mapping[str, Any], is_hybrid: bool) -> dict[str, Any]:
    """All but the tokenizer. A hybrid is Megatron's MambaModel, and any other is its GPTModel."""
    config = {_RENAMED.get(key, key): value for key, value in fields.items() if not isinstance(value, dict)}
    activation, own = _activation(fields)
    own |= _generation(fields.get("generation_config"))
    return {
        **config,
        **running_keys(DTYPES.get(short_name(fields.get("params_dtype")))),
        "mcore_gpt": True,
        "name": _layer_name(fields),
        "max_position_embeddings": fields.get("max_position_embeddings") or fields.get("seq_length"),
        "bias_activation_fusion": fields.get("bias_activation_fusion", False),
        **_llama3_scaling(fields),
        **(hybrid_keys(fields) if is_hybrid else {}),
        **activation,
        **({OWN_SECTION: own} if own else {}),
    }


def target(node: Any) -> str:
    """The class or function that a node names. Bridge may give just its name."""
    return str(node.get("_target_", "")) if isinstance(node, dict) else node if isinstance(node, str) else ""


def short_name(node: Any) -> str:
    return target(node).rpartition(".")[2]


def _layer_name(fields: Mapping[str, Any]) -> str:
    if (spec := fields.get("transformer_layer_spec")) and short_name(spec) not in _LAYER_SPECS:
        raise StartupError(f"the transformer_layer_spec {target(spec)[:200]!r} is not supported")
    for key in "mamba_stack_spec", "hybrid_stack_spec":
        if (stack := fields.get(key)) and not STACK_SPEC.fullmatch(short_name(stack)):
            raise StartupError(f"the {key} {target(stack)[:200]!r} is not supported")
    is_whole = short_name(spec) == _WHOLE_TE_SPEC or fields.get("use_transformer_engine_full_layer_spec")
    return WHOLE_TE_LAYER if is_whole else ""


def _llama3_scaling(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Megatron's own switch, or else the fields that NeMo 2 and early Bridge add to their Llama 3.1 classes."""
    if fields.get("rope_scaling") is True and fields.get("scale_factor") is None:
        factor = fields.get("rope_scaling_factor")
        return {"scale_positional_embedding": True, "scale_factor": factor, "rope_scaling": False}
    return {"scale_positional_embedding": fields.get("scale_factor") is not None}


def _activation(fields: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """NeMo's keys, and ours if it has no name for the activation."""
    node, gated = fields.get("activation_func"), bool(fields.get("gated_linear_unit"))
    if (function := short_name(node) if node else "gelu") not in _ACTIVATIONS:
        raise StartupError(f"the activation_func {target(node)[:200]!r} is not supported")
    ours, *theirs = _ACTIVATIONS[function]
    if theirs[gated] is None:
        return {"activation": ours}, {"activation": ours, "gated": gated}
    return {"activation": theirs[gated], "openai_gelu": ours == "gelu_tanh"}, {}


def _generation(node: Any) -> dict[str, Any]:
    """An imported model keeps the generation config that it had on the hub."""
    values = node.get("config_dict", node) if isinstance(node, dict) else None
    if not isinstance(values, dict):
        return {}
    found = {"eos_ids": listed_eos_ids(values), "generation_config": sampling_defaults(values)}
    return {key: value for key, value in found.items() if value}
