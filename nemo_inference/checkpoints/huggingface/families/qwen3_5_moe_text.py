"""Qwen3.5 with a mixture of experts."""

from dataclasses import replace
from typing import Any

from nemo_inference.architecture import (
    Architecture,
    ExpertsSpec,
    LayerSpec,
    RouterSpec,
)
from nemo_inference.checkpoints.huggingface import config_keys as keys
from nemo_inference.checkpoints.huggingface.families import qwen3_5_text, qwen3_next


def describe(config: Any) -> Architecture:
    expert, shared = (
        keys.mlp(config, size=it) for it in (config.moe_intermediate_size, config.shared_expert_intermediate_size)
    )
    experts = ExpertsSpec(config.num_experts, RouterSpec(config.num_experts_per_tok), shared, shared_gate=True)
    return qwen3_next.hybrid(config, lambda _: LayerSpec(None, expert, experts))


FAMILY = replace(qwen3_5_text.FAMILY, describe=describe)
