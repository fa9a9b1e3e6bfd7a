"""GPT-2: learned positions, LayerNorm and biases everywhere."""

from typing import Any

from nemo_inference.architecture import Architecture, AttentionSpec, LayerSpec, MlpSpec, NormSpec
from nemo_inference.checkpoints import names
from nemo_inference.checkpoints.huggingface import config_keys as keys
from nemo_inference.checkpoints.huggingface.family import Family, StoredModule
from nemo_inference.checkpoints.rope import Rope


def describe(config: Any) -> Architecture:
    heads, size = config.n_head, config.n_embd
    layer = LayerSpec(
        AttentionSpec(heads, heads, size // heads, qkv_bias=True, projection_bias=True),
        MlpSpec(config.n_inner or 4 * size, keys.activation(config.activation_function), gated=False, bias=True),
    )
    return keys.decoder(config, lambda _: layer, NormSpec("layer", config.layer_norm_epsilon), learned_positions=True)


def export(shape: Architecture, rope: Rope | None) -> dict[str, Any]:
    return {
        "n_layer": shape.num_layers,
        "n_embd": shape.hidden_size,
        "n_head": shape.first_attention.num_heads,
        "n_inner": shape.first_mlp.intermediate_size,
        "n_positions": shape.context_length,
        "layer_norm_epsilon": shape.norm.epsilon,
        "activation_function": keys.activation_name(shape),
    }


FAMILY = Family(
    describe,
    export,
    required={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False},
    base="transformer.",
    layer="h.{}.",
    modules={
        names.WORDS: ("wte",),
        names.POSITIONS: ("wpe",),
        names.ATTENTION_NORM: ("ln_1",),
        names.QKV: (StoredModule("attn.c_attn", transposed=True),),
        names.PROJECTION: (StoredModule("attn.c_proj", transposed=True),),
        names.MLP_NORM: ("ln_2",),
        names.FC1: (StoredModule("mlp.c_fc", transposed=True),),
        names.FC2: (StoredModule("mlp.c_proj", transposed=True),),
        names.FINAL_NORM: ("ln_f",),
        names.OUTPUT: ("lm_head",),
    },
    buffers=(".attn.bias", ".attn.masked_bias"),
)
