"""Mixtral: Mistral with a mixture of experts."""

from typing import Any

from nemo_inference.architecture import Architecture, ExpertsSpec, LayerSpec, RouterSpec
from nemo_inference.checkpoints import names
from nemo_inference.checkpoints.huggingface import config_keys as keys
from nemo_inference.checkpoints.huggingface.families import mistral
from nemo_inference.checkpoints.huggingface.family import LLAMA_MODULES, Family, stacked_experts
from nemo_inference.checkpoints.rope import Rope


def describe(config: Any) -> Architecture:
    experts = ExpertsSpec(config.num_local_experts, RouterSpec(config.num_experts_per_tok))
    layer = LayerSpec(keys.attention(config, window=config.sliding_window or 0), keys.mlp(config), experts)
    return keys.decoder(config, lambda _: layer)


def export(shape: Architecture, rope: Rope | None) -> dict[str, Any]:
    experts = shape.layers[0].experts or ExpertsSpec(1, RouterSpec(1))
    counts = {"num_local_experts": experts.num_experts, "num_experts_per_tok": experts.router.top_k}
    return mistral.export(shape, rope) | counts


FAMILY = Family(
    describe,
    export,
    modules=LLAMA_MODULES
    | {
        names.ROUTER: ("block_sparse_moe.gate",),
        names.EXPERT_FC1: ("block_sparse_moe.experts.{}.w1", "block_sparse_moe.experts.{}.w3"),
        names.EXPERT_FC2: ("block_sparse_moe.experts.{}.w2",),
    },
    stacked=stacked_experts("mlp.", router="gate"),
)
