"""Qwen3.5: Qwen3-Next with a dense MLP, and a gated delta layer's projections stored apart."""

from dataclasses import replace
from typing import Any

from nemo_inference.architecture import (
    Architecture,
    LayerSpec,
)
from nemo_inference.checkpoints.huggingface import config_keys as keys
from nemo_inference.checkpoints.huggingface.families import qwen3_next
from nemo_inference.checkpoints.huggingface.family import Family, parts_of


def describe(config: Any) -> Architecture:
    return qwen3_next.hybrid(config, lambda _: LayerSpec(None, keys.mlp(config)))


def adapt(family: Family, config: Any) -> Family:
    convolved = parts_of("linear_attn.in_proj_qkv", *qwen3_next.recurrence(config).convolved.values())
    return qwen3_next.with_projections(family, config, (*convolved, *(f"linear_attn.in_proj_{it}" for it in "zba")))


FAMILY = replace(qwen3_next.FAMILY, describe=describe, adapt=adapt)
