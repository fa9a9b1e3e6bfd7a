"""A config's `rope_parameters`: to a rotary spec and a context length, and back."""

import math
from dataclasses import replace
from typing import Any

from nemo_inference.architecture import RotarySpec
from nemo_inference.checkpoints.rope import Llama3Scaling, Rope
from nemo_inference.errors import StartupError

_LLAMA3_KEYS = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
_FROM_TRANSFORMERS = ("yarn", "longrope", "dynamic", "proportional")  # the others are NeMo's too, and so `Rope`'s


def rope_of(config: Any, layer_type: str | None = None) -> Rope | None:
    """None if there is no rotary embedding, or no one for all layers."""
    values = getattr(config, "rope_parameters", None) or {}
    if "rope_theta" not in (values := values[layer_type] if layer_type else values):
        return None
    rope = Rope(values["rope_theta"], values.get("partial_rotary_factor", 1))
    match values["rope_type"]:
        case "default":
            return rope
        case "linear":
            return replace(rope, stretch=values["factor"])
        case "llama3":
            return replace(rope, llama3=Llama3Scaling(*(values[key] for key in _LLAMA3_KEYS)))
        case other if other in _FROM_TRANSFORMERS:
            return replace(rope, other_scaling=other)
        case other:
            known = ", ".join(("default", "linear", "llama3", *_FROM_TRANSFORMERS))
            raise StartupError(f"the rope_type {other!r} is not supported; those that are: {known}")


def rotary(config: Any, head_size: int, layer_type: str | None = None, partly: bool = False) -> RotarySpec:
    """transformers changes LongRoPE's and dynamic scaling's frequencies with the longest sequence of a batch.
    For batch invariance, every sequence here gets those of a sequence as long as the served context."""
    if (rope := rope_of(config, layer_type)) is None:
        raise StartupError("rope_parameters is missing")
    if rope.share != 1 and not partly and rope.other_scaling != "proportional":
        raise StartupError(f"partial_rotary_factor is not supported for {config.model_type}")
    if not rope.other_scaling:
        return RotarySpec(rope.frequencies(head_size))
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    served = config.max_model_len or context_length(config)
    frequencies, magnitude = ROPE_INIT_FUNCTIONS[rope.other_scaling](config, seq_len=served, layer_type=layer_type)
    return RotarySpec(tuple(frequencies.tolist()), magnitude=float(magnitude))


def context_length(config: Any) -> int:
    """Some scalings leave `max_position_embeddings` at the length that the model had without them."""
    values, stated = getattr(config, "rope_parameters", None) or {}, int(config.max_position_embeddings)
    if values.get("rope_type") in ("linear", "dynamic"):
        return max(stated, int(stated * values["factor"]))
    if values.get("rope_type") == "yarn" and values.get("factor"):
        return max(stated, int(values["original_max_position_embeddings"] * values["factor"]))
    return stated


def exported(rope: Rope, length: int, partly: bool) -> dict[str, Any]:
    parameters: dict[str, Any] = {"rope_type": "default", "rope_theta": float(rope.base)}
    if rope.llama3:
        *factors, context = rope.llama3
        parameters |= dict(zip(_LLAMA3_KEYS, [*map(float, factors), context], strict=True), rope_type="llama3")
    elif rope.stretch:
        parameters |= {"rope_type": "linear", "factor": float(rope.stretch)}
        length = min(length, math.ceil(length / rope.stretch))
    if partly:
        parameters["partial_rotary_factor"] = float(rope.share)
    return {"rope_parameters": parameters, "max_position_embeddings": length}
