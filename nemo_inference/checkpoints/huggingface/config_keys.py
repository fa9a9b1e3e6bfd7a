"""The config keys that most families share with Llama: to our specs, and back. `options` are further fields."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nemo_inference.architecture import Activation, Architecture, AttentionSpec, LayerSpec, MlpSpec, NormSpec
from nemo_inference.checkpoints.huggingface import rotary
from nemo_inference.checkpoints.huggingface.config_ranges import MAX_HEAD_SIZE
from nemo_inference.checkpoints.rope import Rope
from nemo_inference.errors import StartupError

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
    layers = tuple(map(layer, range(config.num_hidden_layers)))
    sizes = config.hidden_size, config.vocab_size, rotary.context_length(config)
    norm = norm or NormSpec("rms", config.rms_norm_eps)
    return Architecture(layers, *sizes, norm, config.tie_word_embeddings, **options)


def attention(
    config: Any, bias: bool = False, partly_rotary: bool = False, layer_type: str | None = None, **options: Any
) -> AttentionSpec:
    """`layer_type` is for a config that has a rotary embedding for each type of layer."""
    heads = config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    if heads % kv_heads:
        raise StartupError(f"num_key_value_heads, {kv_heads}, does not divide num_attention_heads, {heads}")
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    if not 0 < head_size <= MAX_HEAD_SIZE:
        raise StartupError(f"head_dim must be from 1 to {MAX_HEAD_SIZE:,}, and is {head_size:,}")
    rotation = options.pop("rotary", None) or rotary.rotary(config, head_size, layer_type, partly_rotary)
    spec = AttentionSpec(heads, kv_heads, head_size, rotation, qkv_bias=bias, projection_bias=bias)
    if spec.rotary_size > head_size:
        raise StartupError(f"head_dim must be even for a rotary embedding, and is {head_size}")
    return replace(spec, **options)


def mlp(config: Any, gated: bool = True, bias: bool = False, size: int | None = None) -> MlpSpec:
    name = config.hidden_act if hasattr(type(config), "hidden_act") else config.hidden_activation
    return MlpSpec(config.intermediate_size if size is None else size, activation(name), gated, bias)


def window(config: Any, layer: int) -> int:
    kinds = getattr(config, "layer_types", None)
    if (kind := kinds[layer] if kinds else "sliding_attention") not in ("sliding_attention", "full_attention"):
        raise StartupError(f"{kind!r} in layer_types is not supported")
    return (config.sliding_window or 0) if kind == "sliding_attention" else 0


def activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise StartupError(f"the activation {name!r} is not supported; those that are: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def activation_name(shape: Architecture) -> str:
    return next((theirs for theirs, ours in _ACTIVATIONS.items() if ours == shape.first_mlp.activation), "silu")


def exported(shape: Architecture, rope: Rope | None, partly_rotary: bool = False, **keys: Any) -> dict[str, Any]:
    """The shared keys, from the first layer, and a family's own `keys`."""
    spec = shape.first_attention
    return {
        "num_hidden_layers": shape.num_layers,
        "hidden_size": shape.hidden_size,
        "intermediate_size": shape.first_mlp.intermediate_size,
        "num_attention_heads": spec.num_heads,
        "num_key_value_heads": spec.num_kv_heads,
        "head_dim": spec.head_size,
        "hidden_act": activation_name(shape),
        **rotary.exported(rope or Rope(10_000), shape.context_length, partly_rotary),
        **keys,
    }


def has_attention_bias(shape: Architecture) -> bool:
    return shape.first_attention.qkv_bias or shape.first_attention.projection_bias
