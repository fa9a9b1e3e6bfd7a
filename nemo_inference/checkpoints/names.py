"""Megatron's names for a model's modules, which are ours. A tensor's name adds ".weight" or ".bias"."""

WORDS = "embedding.word_embeddings"
POSITIONS = "embedding.position_embeddings"
FINAL_NORM = "decoder.final_layernorm"
OUTPUT = "output_layer"
# These follow `layer_prefix`.
ATTENTION_NORM = "input_layernorm"
QKV = "self_attention.linear_qkv"  # rows go group by group: its query heads, its key head, its value head
QUERY_NORM = "self_attention.q_layernorm"
KEY_NORM = "self_attention.k_layernorm"
PROJECTION = "self_attention.linear_proj"
MLP_NORM = "pre_mlp_layernorm"
FC1 = "mlp.linear_fc1"  # if gated: all the gate rows, then all the up rows
FC2 = "mlp.linear_fc2"


def layer_prefix(layer: int) -> str:
    return f"decoder.layers.{layer}."
