"""Qwen3-Next: gated delta layers between layers of gated attention, each followed by experts."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nemo_inference.architecture import (
    Architecture,
    LayerSpec,
    NormSpec,
    RecurrenceSpec,
)
from nemo_inference.checkpoints import names
from nemo_inference.checkpoints.huggingface import config_keys as keys
from nemo_inference.checkpoints.huggingface.families import qwen2_moe
from nemo_inference.checkpoints.huggingface.family import Family, StoredModule, parts_of
from nemo_inference.errors import StartupError


def hybrid(config: Any, feed_forward: Callable[[int], LayerSpec]) -> Architecture:
    """For Qwen3.5 too. `feed_forward` gives a layer with no attention."""
    attention = keys.attention(
        config, config.attention_bias, partly_rotary=True, query_key_norms=True, output_gate=True
    )

    def layer(index: int) -> LayerSpec:
        if (kind := config.layer_types[index]) == "linear_attention":
            return replace(feed_forward(index), recurrence=recurrence(config))
        if kind != "full_attention":
            raise StartupError(f"{kind!r} in layer_types is not supported")
        return replace(feed_forward(index), attention=attention)

    return keys.decoder(config, layer, NormSpec("rms", config.rms_norm_eps, plus_one=True))


def recurrence(config: Any) -> RecurrenceSpec:
    heads = config.linear_num_value_heads, config.linear_num_key_heads
    sizes = config.linear_key_head_dim, config.linear_value_head_dim, config.linear_conv_kernel_dim
    return RecurrenceSpec("gated_delta", *heads, *sizes)


def describe(config: Any) -> Architecture:
    shared = keys.mlp(config, size=config.shared_expert_intermediate_size)
    return hybrid(config, lambda index: qwen2_moe.sparse_layer(config, index, None, shared=shared, shared_gate=True))


def with_projections(family: Family, config: Any, recurrent: tuple[str | StoredModule, ...]) -> Family:
    """`recurrent` has the source of each of a gated delta layer's columns. A head's query is stored with its gate."""
    size = config.num_attention_heads * config.head_dim
    query, gate = parts_of("self_attn.q_proj", size, size, groups=config.num_attention_heads)
    attention = {names.QKV: (query, "self_attn.k_proj", "self_attn.v_proj"), names.ATTENTION_GATE: (gate,)}
    recurrence = {names.RECURRENT_IN: recurrent[:-2], names.RECURRENT_RATES: recurrent[-2:]}
    return replace(family, modules={**family.modules, **attention, **recurrence})


def adapt(family: Family, config: Any) -> Family:
    sizes, groups = list(recurrence(config).columns.values()), config.linear_num_key_heads
    first, second = (
        parts_of(f"linear_attn.in_proj_{name}", *parts, groups=groups)
        for name, parts in (("qkvz", sizes[:4]), ("ba", sizes[4:]))
    )
    return with_projections(family, config, first + second)


FAMILY = replace(
    qwen2_moe.FAMILY,
    describe=describe,
    required={"hidden_act": "silu", "attn_output_gate": True},
    modules={
        **qwen2_moe.FAMILY.modules,
        names.CONVOLUTION: ("linear_attn.conv1d",),
        names.DT_BIAS: (StoredModule("linear_attn.dt_bias", is_parameter=True),),
        names.A_LOG: (StoredModule("linear_attn.A_log", is_parameter=True),),
        names.RECURRENT_NORM: ("linear_attn.norm",),
        names.RECURRENT_OUT: ("linear_attn.out_proj",),
    },
    others=("mtp.",),  # the layers for multi-token prediction
    adapt=adapt,
)
