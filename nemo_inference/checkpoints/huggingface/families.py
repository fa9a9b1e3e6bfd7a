"""The Hugging Face model families: how each one's config and tensor names become ours."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from nemo_inference.architecture import Activation, Architecture
from nemo_inference.checkpoints import names
from nemo_inference.checkpoints.layout import Slot
from nemo_inference.checkpoints.rope import Llama3Scaling, Rope
from nemo_inference.errors import StartupError

LLAMA3_KEYS = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "gelu_sigmoid",
    "relu": "relu",
    "relu2": "squared_relu",
    "silu": "silu",
    "swish": "silu",
}


@dataclass(frozen=True)
class Family:
    describe: Callable[[Any], Architecture]
    required: Mapping[str, object]  # config options that we implement at one value only
    base: str  # before every name but the output layer's; some checkpoints leave it out
    layer: str
    modules: Mapping[str, tuple[str, ...]]  # each of our modules, and those that it is made from
    transposed: bool = False  # the layers' matrices are stored as [inputs, outputs]
    buffers: tuple[str, ...] = ()  # the endings of stored tensors that are not weights
    others: tuple[str, ...] = ()  # the beginnings of those that are another module's, such as a vision tower's

    def sources(self, slot: Slot) -> list[str]:
        """The names, after `base`, of the tensors that one of ours is made from."""
        prefix = "" if slot.layer is None else self.layer.format(slot.layer)
        return [prefix + source + slot.ending for source in self.modules[slot.module]]

    def is_transposed(self, slot: Slot) -> bool:
        return self.transposed and slot.layer is not None


def _activation(name: str) -> Activation:
    if name not in ACTIVATIONS:
        raise StartupError(f"the activation {name!r} is not supported; those that are: {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]


def rope_of(config: Any) -> Rope | None:
    if not (values := getattr(config, "rope_parameters", None)):
        return None
    rope = Rope(values["rope_theta"], values.get("partial_rotary_factor", 1))
    match values["rope_type"]:
        case "default":
            return rope
        case "linear":
            return replace(rope, stretch=values["factor"])
        case "llama3":
            return replace(rope, llama3=Llama3Scaling(*(values[key] for key in LLAMA3_KEYS)))
        case other:
            raise StartupError(f"the rope_type {other!r} is not supported; those that are: default, linear, llama3")


def _gpt2(config: Any) -> Architecture:
    return Architecture(
        layers=config.n_layer,
        width=config.n_embd,
        heads=config.n_head,
        groups=config.n_head,
        head_size=config.n_embd // config.n_head,
        mlp_width=config.n_inner or 4 * config.n_embd,
        vocab_size=config.vocab_size,
        context_length=config.n_positions,
        norm="layer",
        norm_epsilon=config.layer_norm_epsilon,
        activation=_activation(config.activation_function),
        gated=False,
        tied_embeddings=config.tie_word_embeddings,
        qkv_bias=True,
        projection_bias=True,
        mlp_bias=True,
        learned_positions=True,
    )


def _rotary_decoder(
    config: Any,
    norm: Literal["layer", "rms"] = "rms",
    epsilon_key: str = "rms_norm_eps",
    gated: bool = True,
    partly_rotary: bool = False,
    **options: Any,
) -> Architecture:
    """Llama and its relatives. `options` are further fields of the architecture."""
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if (rope := rope_of(config)) is None:
        raise StartupError("rope_parameters is missing")
    if not partly_rotary and rope.share != 1:
        raise StartupError(f"partial_rotary_factor is not supported for {config.model_type}")
    return Architecture(
        layers=config.num_hidden_layers,
        width=config.hidden_size,
        heads=config.num_attention_heads,
        groups=config.num_key_value_heads or config.num_attention_heads,
        head_size=head_size,
        mlp_width=config.intermediate_size,
        vocab_size=config.vocab_size,
        context_length=config.max_position_embeddings,
        activation=_activation(config.hidden_act),
        tied_embeddings=config.tie_word_embeddings,
        rotary_frequencies=rope.frequencies(head_size),
        norm=norm,
        norm_epsilon=getattr(config, epsilon_key),
        gated=gated,
        **options,
    )


def _attention_bias(config: Any) -> dict[str, bool]:
    return {"qkv_bias": config.attention_bias, "projection_bias": config.attention_bias}


def _window(config: Any) -> int:
    kinds = set(getattr(config, "layer_types", None) or ["sliding_attention"])
    if len(kinds) > 1:
        raise StartupError("layer_types that mix sliding and full attention are not supported")
    return config.sliding_window or 0 if "sliding_attention" in kinds else 0


def _llama_like(
    options: Callable[[Any], dict[str, Any]], fc1: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
) -> Family:
    return Family(
        describe=lambda config: _rotary_decoder(config, **options(config)),
        required={"dual_chunk_attention_config": None},
        base="model.",
        layer="layers.{}.",
        modules={
            names.WORDS: ("embed_tokens",),
            names.ATTENTION_NORM: ("input_layernorm",),
            names.QKV: ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            names.QUERY_NORM: ("self_attn.q_norm",),
            names.KEY_NORM: ("self_attn.k_norm",),
            names.PROJECTION: ("self_attn.o_proj",),
            names.MLP_NORM: ("post_attention_layernorm",),
            names.FC1: fc1,
            names.FC2: ("mlp.down_proj",),
            names.FINAL_NORM: ("norm",),
            names.OUTPUT: ("lm_head",),
        },
        buffers=(".rotary_emb.inv_freq",),
    )


FAMILIES = {
    "gpt2": Family(
        describe=_gpt2,
        required={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False},
        base="transformer.",
        layer="h.{}.",
        modules={
            names.WORDS: ("wte",),
            names.POSITIONS: ("wpe",),
            names.ATTENTION_NORM: ("ln_1",),
            names.QKV: ("attn.c_attn",),
            names.PROJECTION: ("attn.c_proj",),
            names.MLP_NORM: ("ln_2",),
            names.FC1: ("mlp.c_fc",),
            names.FC2: ("mlp.c_proj",),
            names.FINAL_NORM: ("ln_f",),
            names.OUTPUT: ("lm_head",),
        },
        transposed=True,
        buffers=(".attn.bias", ".attn.masked_bias"),
    ),
    "llama": _llama_like(lambda config: {**_attention_bias(config), "mlp_bias": config.mlp_bias}),
    "mistral": _llama_like(lambda config: {"window": _window(config)}),
    "qwen2": _llama_like(lambda config: {"qkv_bias": True, "window": _window(config)}),
    "qwen3": _llama_like(
        lambda config: {**_attention_bias(config), "query_key_norms": True, "window": _window(config)}
    ),
    "nemotron": _llama_like(
        lambda config: {
            **_attention_bias(config),
            "mlp_bias": config.mlp_bias,
            "norm": "layer",
            "epsilon_key": "norm_eps",
            "norm_plus_one": True,
            "gated": False,
            "partly_rotary": True,
        },
        fc1=("mlp.up_proj",),
    ),
}
