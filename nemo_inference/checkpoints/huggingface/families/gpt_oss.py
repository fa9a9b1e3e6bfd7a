"""gpt-oss: a mixture of experts with biases and a clamped activation, and attention sinks."""

from typing import Any

from nemo_inference.architecture import Architecture, ExpertsSpec, LayerSpec, MlpSpec, RouterSpec
from nemo_inference.checkpoints import names
from nemo_inference.checkpoints.huggingface import config_keys as keys
from nemo_inference.checkpoints.huggingface.family import LLAMA_MODULES, Family, StoredModule


def describe(config: Any) -> Architecture:
    experts = ExpertsSpec(config.num_local_experts, RouterSpec(config.num_experts_per_tok, bias=True))
    mlp = MlpSpec(config.intermediate_size, "swigluoai", gated=True, bias=True)

    def layer(index: int) -> LayerSpec:
        return LayerSpec(
            keys.attention(config, config.attention_bias, window=keys.window(config, index), sinks=True), mlp, experts
        )

    return keys.decoder(config, layer)


FAMILY = Family(
    describe,
    required={"swiglu_limit": 7.0, "swiglu_alpha": 1.702},
    modules=LLAMA_MODULES
    | {
        names.SINKS: (StoredModule("self_attn.sinks", is_parameter=True),),
        names.ROUTER: ("mlp.router",),
        names.EXPERT_FC1: (
            StoredModule("mlp.experts.gate_up_proj", is_parameter=True, transposed=True, order="alternating"),
        ),
        names.EXPERT_FC2: (StoredModule("mlp.experts.down_proj", is_parameter=True, transposed=True),),
    },
)
