"""The NeMo 1 config that describes an architecture: the inverse of `config.describe`."""

from typing import Any

import torch

from nemo_inference.architecture import Architecture, ExpertsSpec, MlpSpec
from nemo_inference.checkpoints.nemo.config import GATED, OWN_SECTION, UNGATED
from nemo_inference.checkpoints.rope import Rope

TARGET = "nemo.collections.nlp.models.language_modeling.megatron_gpt_model.MegatronGPTModel"
_PRECISIONS: dict[object, int | str] = {torch.bfloat16: "bf16", torch.float16: 16}


def config_for(shape: Architecture, rope: Rope | None, dtype: torch.dtype | None) -> dict[str, Any]:
    """The nearest one, without its tokenizer. NeMo's keys describe one layer, for which this takes the first.
    NeMo has one switch for the linear layers' biases, so the config may add some of zero."""
    attention, mlp, norm = shape.first_attention, shape.first_mlp, shape.norm
    bias = attention.projection_bias or mlp.bias
    activation, own = _activation(mlp, bias)
    unscaled = max(1, int(shape.context_length / max(1, (rope and rope.stretch) or 1)))
    return {
        "mcore_gpt": True,
        "num_layers": shape.num_layers,
        "hidden_size": shape.hidden_size,
        "ffn_hidden_size": mlp.intermediate_size,
        "num_attention_heads": attention.num_heads,
        "num_query_groups": attention.num_kv_heads,
        "kv_channels": attention.head_size,
        "encoder_seq_length": shape.context_length,
        "max_position_embeddings": unscaled,
        "normalization": "rmsnorm" if norm.kind == "rms" else "layernorm1p" if norm.plus_one else "layernorm",
        "layernorm_zero_centered_gamma": norm.plus_one,
        "layernorm_epsilon": norm.epsilon,
        "qk_layernorm": attention.query_key_norms,
        "bias": bias,
        "qkv_bias": attention.qkv_bias and not bias,
        "bias_dropout_add_fusion": False,
        **activation,
        **_positions(None if shape.learned_positions else rope or Rope(10_000), attention.rotary.interleaved),
        **({"window_size": [attention.window - 1, 0]} if attention.window else {}),
        **(_experts(experts) if (experts := shape.layers[0].experts) and not bias else {}),
        "share_embeddings_and_output_weights": shape.tied_embeddings,
        "apply_embedding_scaling": shape.embedding_scale != 1,
        "make_vocab_size_divisible_by": 128,
        **running_keys(dtype),
        **({OWN_SECTION: own} if own else {}),
    }


def running_keys(dtype: torch.dtype | None) -> dict[str, Any]:
    """What NeMo needs beside the model's own keys, and what its scripts expect to find."""
    return {
        "precision": _PRECISIONS.get(dtype, 32),
        "megatron_amp_O2": dtype in _PRECISIONS,
        "tensor_model_parallel_size": 1,
        "pipeline_model_parallel_size": 1,
        "micro_batch_size": 1,
        "global_batch_size": 1,
        "dist_ckpt_format": "torch_dist",
        "optim": {"name": "fused_adam"},
        "target": TARGET,
    }


def _activation(mlp: MlpSpec, bias: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """NeMo's keys, and ours if it has no name for the activation."""
    is_tanh = mlp.activation == "gelu_tanh"
    names = {ours: theirs for theirs, ours in (GATED if mlp.gated else UNGATED).items()}
    if (name := names.get("gelu" if is_tanh else mlp.activation)) is None:
        return {"activation": mlp.activation}, {"activation": mlp.activation, "gated": mlp.gated}
    return {
        "activation": "fast-" * mlp.gated + name,
        "bias_activation_fusion": is_tanh and bias,  # the fused kernel needs a bias
        "openai_gelu": is_tanh and not bias,
    }, {}


def _experts(spec: ExpertsSpec) -> dict[str, Any]:
    return {
        "num_moe_experts": spec.num_experts,
        "moe_router_topk": spec.router.top_k,
        "moe_router_pre_softmax": not spec.router.normalize,
        "expert_model_parallel_size": 1,
        **({"moe_router_topk_scaling_factor": spec.router.scale} if spec.router.scale != 1 else {}),
    }


def _positions(rope: Rope | None, interleaved: bool) -> dict[str, Any]:
    if rope is None:
        return {"position_embedding_type": "learned_absolute"}
    keys = {
        "position_embedding_type": "rope",
        "rotary_base": rope.base,
        "rotary_percentage": rope.share,
        "rotary_interleaved": interleaved,
        "seq_len_interpolation_factor": rope.stretch,
        "scale_positional_embedding": rope.llama3 is not None,
    }
    names = ("scale_factor", "low_freq_factor", "high_freq_factor", "old_context_len")
    return keys | dict(zip(names, rope.llama3 or (), strict=False))
