"""GPT-NeoX, Pythia and RedPajama: LayerNorm, a partial rotary embedding, and perhaps parallel sublayers."""

from typing import Any

from nemo_inference.architecture import Architecture, LayerSpec, NormSpec
from nemo_inference.checkpoints import names
from nemo_inference.checkpoints.huggingface import config_keys as keys
from nemo_inference.checkpoints.huggingface.family import LLAMA_MODULES, Family, StoredModule


def describe(config: Any) -> Architecture:
    attention = keys.attention(config, config.attention_bias, partly_rotary=True)
    layer = LayerSpec(attention, keys.mlp(config, gated=False, bias=True), parallel=config.use_parallel_residual)
    return keys.decoder(config, lambda _: layer, NormSpec("layer", config.layer_norm_eps))


FAMILY = Family(
    describe,
    base="gpt_neox.",
    modules=LLAMA_MODULES
    | {
        names.WORDS: ("embed_in",),
        names.QKV: (StoredModule("attention.query_key_value", order="grouped"),),
        names.PROJECTION: ("attention.dense",),
        names.FC1: ("mlp.dense_h_to_4h",),
        names.FC2: ("mlp.dense_4h_to_h",),
        names.FINAL_NORM: ("final_layer_norm",),
        names.OUTPUT: ("embed_out",),
    },
    buffers=(".rotary_emb.inv_freq", ".attention.bias", ".attention.masked_bias"),
)
