"""Our names for a model's modules: Megatron's, wherever it has one. A tensor's name adds ".weight" or ".bias"."""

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
POST_ATTENTION_NORM = PROJECTION + ".post_layernorm"
POST_MLP_NORM = FC2 + ".post_layernorm"
SINKS = "self_attention.core_attention.softmax_offset"
OUTPUT_SCALE = "layer_scalar"
ATTENTION_GATE = "self_attention.linear_gate"
# A recurrent layer, whose input's norm is ATTENTION_NORM.
RECURRENT_IN = "mixer.in_proj"  # rows as in `RecurrenceSpec.columns`
# A gated delta layer's last two parts of those. They are apart because quantisers leave only these few rows unrounded.
RECURRENT_RATES = "mixer.in_proj_ba"
CONVOLUTION = "mixer.conv1d"  # [channels, 1, taps]
DT_BIAS = "mixer.dt_bias"
A_LOG = "mixer.A_log"
SKIP = "mixer.D"
RECURRENT_NORM = "mixer.norm"
RECURRENT_OUT = "mixer.out_proj"
# Latent attention. QUERY_NORM is then on the compressed query.
QUERY = "self_attention.linear_q_proj"
QUERY_DOWN = "self_attention.linear_q_down_proj"
QUERY_UP = "self_attention.linear_q_up_proj"
KV_DOWN = "self_attention.linear_kv_down_proj"  # the compressed vector's rows, then the rotated key's
KV_NORM = "self_attention.kv_layernorm"
KV_UP = "self_attention.linear_kv_up_proj"  # rows go head by head: its key's unrotated channels, its value
# A mixture of experts.
ROUTER = "mlp.router"
SELECTION_BIAS = "mlp.router.expert_bias"
EXPERT_SCALES = "mlp.router.expert_scale"
EXPERT_FC1 = "mlp.experts.local_experts.{}.linear_fc1"
EXPERT_FC2 = "mlp.experts.local_experts.{}.linear_fc2"
SHARED_FC1 = "mlp.shared_experts.linear_fc1"
SHARED_FC2 = "mlp.shared_experts.linear_fc2"
SHARED_GATE = "mlp.shared_experts.gate"
LATENT_DOWN = "mlp.fc1_latent_proj"
LATENT_UP = "mlp.fc2_latent_proj"
# With `ExpertsSpec.branch_norms`. MLP_NORM is then the shared expert's alone.
ROUTER_NORM = "mlp.router.layernorm"
EXPERTS_NORM = "mlp.experts.pre_layernorm"
POST_EXPERTS_NORM = "mlp.experts.post_layernorm"
POST_SHARED_NORM = "mlp.shared_experts.post_layernorm"

PRECISE = ROUTER, SHARED_GATE  # small matrices that decide much, and are never held quantised


def layer_prefix(layer: int) -> str:
    return f"decoder.layers.{layer}."


def module_of(name: str) -> str:
    """A tensor's name without its ".weight" or ".bias"."""
    return name.rpartition(".")[0]
