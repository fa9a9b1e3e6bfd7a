"""The config keys that most families share with Llama: to our specs, and back. `options` are further fields."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nemo_inference.architecture import (
    Activation,
    Architecture,
    AttentionSpec,
    LayerSpec,
    MlpSpec,
    NormSpec,
    RotarySpec,
)
from nemo_inference.checkpoints.rope import Llama3Scaling, Rope
from nemo_inference.errors import StartupError

_MAX_LAYERS = 10_000
_LLAMA3_KEYS = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
_ACTIVATIONS: dict[str, Activation] = {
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


def decoder(
    config: Any, layer: Callable[[int], LayerSpec], norm: NormSpec | None = None, **options: Any
) -> Architecture:
    if not 0 < (count := config.num_hidden_layers) <= _MAX_LAYERS:
        raise StartupError(f"a model must have from 1 to {_MAX_LAYERS:,} layers, and this one has {count:,}")
    sizes = config.hidden_size, config.vocab_size, config.max_position_embeddings
    norm = norm or NormSpec("rms", config.rms_norm_eps)
    return Architecture(tuple(map(layer, range(count))), *sizes, norm, config.tie_word_embeddings, **options)


def attention(config: Any, bias: bool = False, partly_rotary: bool = False, **options: Any) -> AttentionSpec:
    heads = config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    if (rope := rope_of(config)) is None:
        raise StartupError("rope_parameters is missing")
    if not partly_rotary and rope.share != 1:
        raise StartupError(f"partial_rotary_factor is not supported for {config.model_type}")
    sizes, rotary = (heads, config.num_key_value_heads or heads, head_size), RotarySpec(rope.frequencies(head_size))
    return replace(AttentionSpec(*sizes, rotary, qkv_bias=bias, projection_bias=bias), **options)


def mlp(config: Any, gated: bool = True, bias: bool = False) -> MlpSpec:
    return MlpSpec(config.intermediate_size, activation(config.hidden_act), gated, bias)


def window(config: Any, layer: int) -> int:
    kinds = getattr(config, "layer_types", None)
    return (config.sliding_window or 0) if not kinds or kinds[layer] == "sliding_attention" else 0


def activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise StartupError(f"the activation {name!r} is not supported; those that are: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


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
            return replace(rope, llama3=Llama3Scaling(*(values[key] for key in _LLAMA3_KEYS)))
        case other:
            raise StartupError(f"the rope_type {other!r} is not supported; those that are: default, linear, llama3")


def activation_name(shape: Architecture) -> str:
    return next(theirs for theirs, ours in _ACTIVATIONS.items() if ours == shape.layers[0].mlp.activation)


def exported(shape: Architecture, rope: Rope | None, partly_rotary: bool = False, **keys: Any) -> dict[str, Any]:
    """The shared keys, from the first layer, and a family's own `keys`."""
    rope, spec = rope or Rope(10_000), shape.layers[0].attention
    parameters: dict[str, Any] = {"rope_type": "default", "rope_theta": float(rope.base)}
    if rope.llama3:
        *factors, context = rope.llama3
        parameters |= dict(zip(_LLAMA3_KEYS, [*map(float, factors), context], strict=True), rope_type="llama3")
    elif rope.stretch:
        parameters |= {"rope_type": "linear", "factor": float(rope.stretch)}
    return {
        "num_hidden_layers": shape.num_layers,
        "hidden_size": shape.hidden_size,
        "intermediate_size": shape.layers[0].mlp.intermediate_size,
        "num_attention_heads": spec.num_heads,
        "num_key_value_heads": spec.num_kv_heads,
        "head_dim": spec.head_size,
        "max_position_embeddings": shape.context_length,
        "hidden_act": activation_name(shape),
        "rope_parameters": parameters | ({"partial_rotary_factor": float(rope.share)} if partly_rotary else {}),
        **keys,
    }


def has_attention_bias(shape: Architecture) -> bool:
    return shape.layers[0].attention.qkv_bias or shape.layers[0].attention.projection_bias
