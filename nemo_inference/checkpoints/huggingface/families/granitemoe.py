"""Granite with a mixture of experts."""

from typing import Any

from nemo_inference.architecture import Architecture, ExpertsSpec, RouterSpec
from nemo_inference.checkpoints import names
from nemo_inference.checkpoints.huggingface.families import granite
from nemo_inference.checkpoints.huggingface.family import LLAMA_MODULES, Family, stacked_experts


def describe(config: Any) -> Architecture:
    return granite.describe(config, ExpertsSpec(config.num_local_experts, RouterSpec(config.num_experts_per_tok)))


FAMILY = Family(
    describe,
    modules=LLAMA_MODULES
    | {
        names.ROUTER: ("block_sparse_moe.router.layer",),
        names.EXPERT_FC1: ("block_sparse_moe.input_linear",),
        names.EXPERT_FC2: ("block_sparse_moe.output_linear",),
    },
    stacked=stacked_experts("block_sparse_moe.", router="router"),
)
