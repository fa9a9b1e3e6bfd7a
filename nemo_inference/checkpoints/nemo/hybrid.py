"""Which layers Megatron's MambaModel has, as each of its trainers stores that."""

import re
from collections.abc import Mapping
from typing import Any

from nemo_inference.errors import StartupError

PATTERN = "hybrid_override_pattern"
MAMBA, ATTENTION, MLP, EXPERTS = "M*-E"
STACK_SPEC = re.compile(r"(get_default_|transformer_engine_|modelopt_)?(mamba|hybrid)(_inference)?_stack_spec")

_RATIOS = "hybrid_attention_ratio", "hybrid_mlp_ratio"
_MAX_LAYERS = 1 << 16


def stated_pattern(fields: Mapping[str, Any]) -> object:
    return fields.get("hybrid_layer_pattern") or fields.get(PATTERN)


def hybrid_keys(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The pattern, with one letter for each layer. A stated one may also mark the ends of pipeline stages with "|",
    and list the layers for multi-token prediction after "/"."""
    count = fields.get("num_layers")
    if stated := stated_pattern(fields):
        pattern = str(stated).partition("/")[0].replace("|", "")
    elif isinstance(count, int) and 0 < count <= _MAX_LAYERS:
        pattern = _spread(count, *_ratios(fields))
    else:
        raise StartupError(f"the config lacks {PATTERN}, and a valid num_layers")
    return {PATTERN: pattern, "num_layers": count or len(pattern)}


def nemo_1_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    """What NeMo 1's Mamba class builds, whatever the keys that it shares with GPT say."""
    if not str(values.get("target")).endswith(".MegatronMambaModel"):
        return {}
    return {
        **hybrid_keys({key: values.get(key) for key in (PATTERN, "num_layers")}),
        "mcore_gpt": True,
        "bias": values.get("add_bias_linear") or False,
        "position_embedding_type": "none",
        "share_embeddings_and_output_weights": False,
    }


def _ratios(fields: Mapping[str, Any]) -> list[float]:
    ratios = [fields.get(key) or 0 for key in _RATIOS]
    if not all(isinstance(it, int | float) and it >= 0 for it in ratios) or sum(ratios) > 1:
        raise StartupError(f"the config's {' and '.join(_RATIOS)} are not shares of the layers")
    return ratios


def _spread(count: int, attention_ratio: float, mlp_ratio: float) -> str:
    """Where Megatron puts the layers when it has only their ratios: evenly among the Mamba layers."""
    layers = [MAMBA] * count
    # Attention layers have Mamba layers after them too, and so one more gap.
    for kind, ratio, last_gap in (ATTENTION, attention_ratio, 1), (MLP, mlp_ratio, 0):
        free, wanted = [index for index, it in enumerate(layers) if it == MAMBA], round(count * ratio)
        gap = ahead = (len(free) - wanted) / max(1, wanted + last_gap)
        for index in free if wanted else ():
            layers[index], ahead = (kind, ahead + gap) if ahead < 0.5 else (MAMBA, ahead - 1)
    return "".join(layers)
