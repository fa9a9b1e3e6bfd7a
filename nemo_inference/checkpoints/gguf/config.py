"""A GGUF model's metadata, as the config.json of its Hugging Face family."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from nemo_inference.checkpoints.gguf.files import Contents
from nemo_inference.checkpoints.rope import Llama3Scaling, Rope
from nemo_inference.errors import StartupError

log = logging.getLogger(__name__)

ROTARY_TENSORS = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"
_REQUIRED = object()
_IMPLIED = {"vocab_size", "attention.value_length", "rope.scaling.original_context_length", "attention.rope_pattern"}
_YARN_KEYS = {"beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow", "truncate": "yarn_truncate"}


class _Keys:
    """The metadata under the architecture's name. It knows which keys nothing has asked for."""

    def __init__(self, contents: Contents, architecture: str) -> None:
        self.tensors, self._prefix = contents.tensors, architecture + "."
        self._values = {
            key.removeprefix(self._prefix): it for key, it in contents.metadata.items() if key.startswith(self._prefix)
        }
        self.unread = self._values.keys() - _IMPLIED

    def __call__(self, key: str, default: Any = _REQUIRED) -> Any:
        self.unread.discard(key)
        if (value := self._values.get(key, default)) is _REQUIRED:
            raise StartupError(f"the metadata lacks {self._prefix}{key}")
        return value

    @property
    def head_size(self) -> int:
        return int(self("attention.key_length", None) or self("embedding_length") // self("attention.head_count"))

    def has(self, *names: str) -> bool:
        """Whether the first layer has any of these tensors."""
        return any(f"blk.0.{name}" in self.tensors for name in names)

    def factors(self, name: str) -> list[float]:
        if (tensor := self.tensors[name]).type != "F32" or len(tensor.shape) != 1:
            raise StartupError(f"{name} must be a vector of F32")
        factors = torch.frombuffer(bytearray(tensor.span.read(1)), dtype=torch.float32)
        if not (factors.isfinite() & (factors > 0)).all():
            raise StartupError(f"the values of {name} must be positive and finite")
        return factors.tolist()


def _shared(keys: _Keys) -> dict[str, Any]:
    heads = keys("attention.head_count")
    return {
        "hidden_size": keys("embedding_length"),
        "intermediate_size": keys("feed_forward_length", None) or keys("expert_feed_forward_length"),
        "num_hidden_layers": keys("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": keys("attention.head_count_kv", heads),
        "head_dim": keys.head_size,
        "max_position_embeddings": keys("context_length"),
        "rope_parameters": _rope(keys),
        "attention_bias": keys.has("attn_output.bias"),
        "mlp_bias": keys.has("ffn_down.bias"),
    }


def _rope(keys: _Keys, base: float = 1e4) -> dict[str, Any]:
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": float(keys("rope.freq_base", base))}
    if (channels := keys("rope.dimension_count", keys.head_size)) != keys.head_size:
        rope["partial_rotary_factor"] = channels / keys.head_size
    factor = keys("rope.scaling.factor", keys("rope.scale_linear", None))
    kind = keys("rope.scaling.type", "linear" if factor else "none")
    if ROTARY_TENSORS[0] in keys.tensors:
        return rope | _divided(rope["rope_theta"], channels, keys.factors(ROTARY_TENSORS[0]))
    if kind == "none" and ROTARY_TENSORS[1] not in keys.tensors:
        return rope
    if kind == "linear":
        return rope | {"rope_type": kind, "factor": factor}
    rope["original_max_position_embeddings"] = keys("rope.scaling.original_context_length")
    if kind == "yarn":
        options = {name: keys(f"rope.scaling.{key}", None) for name, key in _YARN_KEYS.items()}
        return rope | {"rope_type": kind, "factor": factor} | {key: it for key, it in options.items() if it is not None}
    if not keys.tensors.keys() >= set(ROTARY_TENSORS[1:]):
        raise StartupError(f"the rotary scaling {kind!r} is not supported, or lacks {ROTARY_TENSORS[2]}")
    keys("rope.scaling.attn_factor", None)  # it follows from the two context lengths
    short, long = map(keys.factors, ROTARY_TENSORS[1:])
    return rope | {"rope_type": "longrope", "short_factor": short, "long_factor": long}


def _divided(base: float, channels: int, divisors: list[float]) -> dict[str, Any]:
    """The file has a divisor for each frequency. They are Llama 3.1's, or else LongRoPE can say the same."""
    if len(divisors) != channels // 2:
        raise StartupError(f"{ROTARY_TENSORS[0]} has {len(divisors)} values; the metadata implies {channels // 2}")
    llama3 = Llama3Scaling(max(divisors), 1.0, 4.0, 8192)
    unscaled, scaled = (torch.tensor(Rope(base, llama3=it).frequencies(channels)) for it in (None, llama3))
    common = {"factor": llama3.factor, "original_max_position_embeddings": llama3.original_context}
    if torch.allclose(unscaled / scaled, torch.tensor(divisors), rtol=1e-4):
        return common | {"rope_type": "llama3", "low_freq_factor": llama3.low, "high_freq_factor": llama3.high}
    return common | {
        "rope_type": "longrope",
        "short_factor": divisors,
        "long_factor": divisors,
        "attention_factor": 1.0,
    }


def _rms(keys: _Keys, model_type: str, **options: Any) -> dict[str, Any]:
    return (
        _shared(keys) | {"model_type": model_type, "rms_norm_eps": keys("attention.layer_norm_rms_epsilon")} | options
    )


def _experts(keys: _Keys, name: str = "num_local_experts") -> dict[str, Any]:
    return {name: keys("expert_count"), "num_experts_per_tok": keys("expert_used_count")}


def _windows(keys: _Keys, period: int, default: int = 0) -> dict[str, Any]:
    """The last layer of each period has no window."""
    window, pattern = keys("attention.sliding_window", default), keys("attention.sliding_window_pattern", period)
    if isinstance(pattern, int):
        pattern = [(layer + 1) % pattern for layer in range(min(keys("block_count"), len(keys.tensors)))]
    kinds = ["sliding_attention" if window and slides else "full_attention" for slides in pattern]
    return {"layer_types": kinds} | ({"sliding_window": window} if window else {})


def _llama(keys: _Keys) -> dict[str, Any]:
    if keys("expert_count", 0):
        return _rms(keys, "mixtral", **_experts(keys))
    keys("expert_used_count", 0)
    return _rms(keys, "llama")


def _mistral3(keys: _Keys) -> dict[str, Any]:
    config = _rms(keys, "ministral3")
    config["rope_parameters"]["llama_4_scaling_beta"] = keys("attention.temperature_scale", None)
    if multiplier := keys("rope.scaling.yarn_log_multiplier", None):
        config["rope_parameters"] |= {"mscale": 1.0, "mscale_all_dim": multiplier}
    return config


def _qwen_moe(keys: _Keys, model_type: str, **options: Any) -> dict[str, Any]:
    size = keys("expert_feed_forward_length", None) or keys("feed_forward_length") // keys("expert_used_count")
    options |= _experts(keys, "num_experts") | {"moe_intermediate_size": size}
    return _rms(keys, model_type, **options)


def _qwen2_moe(keys: _Keys) -> dict[str, Any]:
    shared = keys("expert_shared_feed_forward_length", None) or keys("feed_forward_length")
    return _qwen_moe(keys, "qwen2_moe", shared_expert_intermediate_size=shared, qkv_bias=keys.has("attn_q.bias"))


def _gemma(keys: _Keys, model_type: str, period: int, layers_of_27b: int) -> dict[str, Any]:
    """No key holds the scale of the attention scores. Like llama.cpp, this knows the one size where it differs."""
    is_27b = keys("block_count") == layers_of_27b
    return _rms(
        keys,
        model_type,
        query_pre_attn_scalar=keys("embedding_length") // keys("attention.head_count") if is_27b else keys.head_size,
        attn_logit_softcapping=keys("attn_logit_softcapping", None),
        final_logit_softcapping=keys("final_logit_softcapping", None) or None,
        **_windows(keys, period, 4096 if model_type == "gemma2" else 0),
    )


def _gemma3(keys: _Keys) -> dict[str, Any]:
    local = {"rope_type": "default", "rope_theta": keys("rope.freq_base_swa", 1e4)}
    ropes = {"full_attention": _rope(keys, 1e6), "sliding_attention": local}
    return _gemma(keys, "gemma3_text", 6, 62) | {"rope_parameters": ropes}


def _phi3(keys: _Keys) -> dict[str, Any]:
    length = keys("rope.scaling.original_context_length", keys("context_length"))
    window = keys("attention.sliding_window", 0) or None
    return _rms(keys, "phi3", original_max_position_embeddings=length, sliding_window=window)


def _granite(keys: _Keys) -> dict[str, Any]:
    if not keys("rope.scaling.finetuned", True):
        raise StartupError("a Granite model without a rotary embedding is not supported")
    config = _rms(keys, "granitemoe", **_experts(keys)) if keys("expert_count", 0) else _rms(keys, "granite")
    return config | {
        "attention_multiplier": keys("attention.scale", keys.head_size**-0.5),
        "embedding_multiplier": keys("embedding_scale", 1.0),
        "residual_multiplier": keys("residual_scale", 1.0),
        "logits_scaling": keys("logit_scale", 1.0),
    }


def _olmo2(keys: _Keys) -> dict[str, Any]:
    if keys("attention.sliding_window", 0):
        raise StartupError("OLMo 3, which is olmo2 with a sliding window, is not supported")
    return _rms(keys, "olmo2")


def _smollm3(keys: _Keys) -> dict[str, Any]:
    pattern = keys("attention.rope_pattern", None)
    return _rms(keys, "smollm3", no_rope_layers=pattern and list(map(int, pattern)))


def _gpt_oss(keys: _Keys) -> dict[str, Any]:
    size = keys("expert_feed_forward_length")
    config = _rms(keys, "gpt_oss", intermediate_size=size, **_experts(keys), **_windows(keys, 2))
    if config["rope_parameters"]["rope_type"] == "yarn":
        config["rope_parameters"].setdefault("truncate", False)
    return config


def _layer_norm(keys: _Keys, model_type: str, epsilon_key: str, **options: Any) -> dict[str, Any]:
    keys("attention.layer_norm_rms_epsilon", None)  # the converter writes Nemotron's under both names
    return _shared(keys) | {"model_type": model_type, epsilon_key: keys("attention.layer_norm_epsilon")} | options


def _gpt2(keys: _Keys) -> dict[str, Any]:
    sizes = {"n_embd": "embedding_length", "n_inner": "feed_forward_length", "n_layer": "block_count"}
    sizes |= {"n_head": "attention.head_count", "n_positions": "context_length"}
    sizes |= {"layer_norm_epsilon": "attention.layer_norm_epsilon"}
    return {"model_type": "gpt2"} | {name: keys(key) for name, key in sizes.items()}


def _gpt_neox(keys: _Keys) -> dict[str, Any]:
    config = _layer_norm(keys, "gpt_neox", "layer_norm_eps", use_parallel_residual=keys("use_parallel_residual"))
    config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    return config


def _nemotron(keys: _Keys) -> dict[str, Any]:
    config = _layer_norm(keys, "nemotron", "norm_eps")
    return config | {"partial_rotary_factor": config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)}


def _starcoder2(keys: _Keys) -> dict[str, Any]:
    """The file leaves out the window, which is the same in every published size."""
    window, bias = keys("attention.sliding_window", 4096), keys.has("attn_output.bias")
    return _layer_norm(keys, "starcoder2", "norm_epsilon", sliding_window=window, use_bias=bias)


class GgufFamily(NamedTuple):
    config: Callable[[_Keys], dict[str, Any]]
    interleaved: bool = False  # the converter puts each rotated pair of channels side by side


FAMILIES = {
    "gemma": GgufFamily(lambda keys: _rms(keys, "gemma")),
    "gemma2": GgufFamily(lambda keys: _gemma(keys, "gemma2", 2, 46)),
    "gemma3": GgufFamily(_gemma3),
    "gpt-oss": GgufFamily(_gpt_oss),
    "gpt2": GgufFamily(_gpt2),
    "gptneox": GgufFamily(_gpt_neox),
    "granite": GgufFamily(_granite, interleaved=True),
    "granitemoe": GgufFamily(_granite, interleaved=True),
    "llama": GgufFamily(_llama, interleaved=True),
    "mistral3": GgufFamily(_mistral3, interleaved=True),
    "nemotron": GgufFamily(_nemotron),
    "olmo2": GgufFamily(_olmo2),
    "phi3": GgufFamily(_phi3),
    "qwen2": GgufFamily(lambda keys: _rms(keys, "qwen2")),
    "qwen2moe": GgufFamily(_qwen2_moe),
    "qwen3": GgufFamily(lambda keys: _rms(keys, "qwen3")),
    "qwen3moe": GgufFamily(lambda keys: _qwen_moe(keys, "qwen3_moe", norm_topk_prob=True)),
    "smollm3": GgufFamily(_smollm3, interleaved=True),
    "starcoder2": GgufFamily(_starcoder2),
}


def config_values(contents: Contents) -> tuple[GgufFamily, dict[str, Any]]:
    if (kind := contents.metadata.get("general.type", "model")) != "model":
        raise StartupError(f"its general.type is {kind!r}, and only a language model is supported")
    if (name := contents.metadata.get("general.architecture")) not in FAMILIES:
        raise StartupError(f"the architecture {name!r} is not supported in GGUF; those that are: {', '.join(FAMILIES)}")
    if (words := contents.tensors.get("token_embd.weight")) is None:
        raise StartupError("the weights lack token_embd.weight")
    keys = _Keys(contents, name)
    if not keys("attention.causal", True) or keys("pooling_type", 0):
        raise StartupError("it is an embedding or ranking model, and only a model that generates text is supported")
    values = FAMILIES[name].config(keys)
    if keys.unread:
        log.warning("these GGUF keys are not used: %s", ", ".join(f"{name}.{key}" for key in sorted(keys.unread)))
    values |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    is_tied = "output.weight" not in contents.tensors
    return FAMILIES[name], values | {"vocab_size": words.shape[0], "tie_word_embeddings": is_tied}
