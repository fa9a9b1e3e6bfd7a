"""Megatron's MambaModel on a CPU, for `write_megatron`. It needs einops.

mamba-ssm and Transformer Engine need CUDA. So the gated norm is written here, the other layers are Megatron's local
ones, and a sequence goes token by token through the plain torch form of Megatron's decode step.
"""

import re
from unittest import mock

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.activations import squared_relu
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.mamba import MambaModel
from megatron.core.ssm import mamba_block, mamba_mixer
from megatron.core.ssm.mamba_layer import MambaLayer, MambaLayerSubmodules
from megatron.core.ssm.mlp_layer import MLPLayer
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import ModuleSpec, TransformerLayer, TransformerLayerSubmodules
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from safetensors.torch import save_file

FIELDS = {
    **{"num_layers": 6, "num_query_groups": 2, "normalization": "RMSNorm", "add_bias_linear": False},
    **{"is_hybrid_model": True, "mamba_head_dim": 4, "mamba_num_groups": 4, "mamba_state_dim": 3},
    **{"activation_func": squared_relu, "num_moe_experts": 4, "moe_router_topk": 2, "moe_ffn_hidden_size": 8},
    **{"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True},
    **{"moe_router_topk_scaling_factor": 2.5, "moe_shared_expert_intermediate_size": 12},
}
ARGUMENTS = {
    "hybrid_override_pattern": "M-*EM-",
    "position_embedding_type": "none",
    "share_embeddings_and_output_weights": False,
}
PROVIDER = {
    "_target_": "megatron.bridge.models.mamba.mamba_provider.MambaModelProvider",
    "mamba_stack_spec": {"_target_": "megatron.bridge.models.mamba.mamba_provider.get_default_mamba_stack_spec"},
}
_IN_TRANSFORMERS = {
    "embedding.word_embeddings": "backbone.embeddings",
    "decoder.final_norm": "backbone.norm_f",
    "decoder": "backbone",
    "output_layer": "lm_head",
    "input_layernorm|pre_mlp_layernorm": "norm",
    "self_attention|mlp": "mixer",
    "linear_proj": "o_proj",
    "linear_fc1": "up_proj",
    "linear_fc2": "down_proj",
    "local_experts.": "",
    "router": "gate",
    "expert_bias": "e_score_correction_bias",
}


class GatedNorm(torch.nn.Module):
    def __init__(self, size, eps, group_size, **_):
        super().__init__()
        self.weight, self.eps, self.group_size = torch.nn.Parameter(torch.ones(size)), eps, group_size

    def forward(self, x, gate):
        groups = (x * F.silu(gate)).unflatten(-1, (-1, self.group_size))
        return F.rms_norm(groups, [self.group_size], eps=self.eps).flatten(-2) * self.weight

    def sharded_state_dict(self, prefix="", sharded_offsets=(), metadata=None):
        groups = {"tp_group": parallel_state.get_tensor_model_parallel_group(), "dp_cp_group": metadata["dp_cp_group"]}
        state = self.state_dict(keep_vars=True)
        return make_sharded_tensors_for_checkpoint(state, prefix, {"weight": 0}, sharded_offsets, **groups)


class SteppingMixer(mamba_mixer.MambaMixer):
    def _ssm_training(self, projected, _):
        states = [torch.zeros(1, *shape) for shape in self.mamba_state_shapes_per_request()]
        return torch.cat([self._ssm_decode(token, *states) for token in projected.split(1)])


def build(config, experts_spec, *sizes, **arguments):
    def layer(kind, source, *parts):
        """Distributed checkpoints get the names that Transformer Engine's fused norms have."""
        fused = {} if source is experts_spec.submodules else source.sharded_state_dict_keys_map
        chosen = {part: getattr(source, part) for part in parts}
        return ModuleSpec(kind, submodules=TransformerLayerSubmodules(**chosen, sharded_state_dict_keys_map=fused))

    dense, mlp = get_gpt_layer_local_spec(normalization="RMSNorm").submodules, ("pre_mlp_layernorm", "mlp", "mlp_bda")
    mixer = ModuleSpec(
        SteppingMixer, submodules=mamba_mixer.MambaMixerSubmodules(ColumnParallelLinear, RowParallelLinear)
    )
    mamba = MambaLayerSubmodules(WrappedTorchNorm, mixer, get_bias_dropout_add, {"norm.": "mixer.in_proj.layer_norm_"})
    stack = mamba_block.MambaStackSubmodules(
        ModuleSpec(MambaLayer, submodules=mamba),
        layer(TransformerLayer, dense, "input_layernorm", "self_attention", "self_attn_bda"),
        layer(MLPLayer, dense, *mlp),
        layer(TransformerLayer, experts_spec.submodules, *mlp),
    )
    with (
        mock.patch.multiple(mamba_mixer, HAVE_MAMBA_SSM=True, ExtendedRMSNorm=GatedNorm),
        mock.patch.object(mamba_block, "TENorm", WrappedTorchNorm),
    ):
        return MambaModel(config, ModuleSpec(mamba_block.MambaStack, submodules=stack), *sizes, **arguments)


def command_line(config):
    return {
        **{key: value for key, value in vars(config).items() if key.startswith("mamba_")},
        "spec": ["megatron.core.models.mamba.mamba_layer_specs", "mamba_stack_spec"],
        "hybrid_override_pattern": ARGUMENTS["hybrid_override_pattern"],
        "is_hybrid_model": True,
        "squared_relu": True,
    }


def prepare(model, path):
    """Gives the routers a bias, and saves the whole weights under the names of transformers' Nemotron-H."""
    state, config = {}, model.config
    for name, tensor in model.state_dict().items():
        if name.endswith("expert_bias"):
            tensor.add_(torch.randn_like(tensor) * 0.3)
        for pattern, replacement in _IN_TRANSFORMERS.items():
            name = re.sub(pattern, replacement, name)
        if "linear_qkv.weight" in name:
            heads = tensor.view(config.num_query_groups, -1, config.kv_channels, config.hidden_size)
            parts = zip("qkv", heads.tensor_split([-2, -1], 1), strict=True)
            state |= {name.replace("linear_qkv", f"{it}_proj"): part.flatten(0, 2) for it, part in parts}
        elif "_extra_state" not in name:
            state[name] = tensor
    save_file({name: tensor.clone() for name, tensor in state.items()}, path)
