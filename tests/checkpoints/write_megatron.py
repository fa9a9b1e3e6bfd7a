"""Has megatron-core write tests/fixtures/megatron: `python -m tests.checkpoints.write_megatron NEW_FOLDER [MODEL]`.

One process makes each model, records its log-probabilities and saves it. Four then load it and save their shards.
"""

import json
import os
import subprocess
import sys
import tempfile
from argparse import Namespace
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
import yaml
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.dist_checkpointing.strategies import filesystem_async
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnBackend
from megatron.core.transformer.moe import grouped_gemm_util, moe_utils

from tests.checkpoints import megatron_hybrid as hybrid

IDS, ROWS, POSITIONS = 490, 512, 64  # the ids are those of `builders.sentencepiece_model`
TOKENS = [(7 * n * n + 3) % IDS for n in range(40)]
_SIZES = {"hidden_size": 16, "ffn_hidden_size": 24, "num_attention_heads": 4, "kv_channels": 8}
_SWIGLU = {"normalization": "RMSNorm", "activation_func": F.silu, "gated_linear_unit": True, "add_bias_linear": False}
_LLAMA = {"num_layers": 2, "num_query_groups": 2, "layernorm_epsilon": 1e-3, **_SWIGLU, **_SIZES}
_ROPE = {"position_embedding_type": "rope", "rotary_base": 50_000, "share_embeddings_and_output_weights": False}
# TransformerConfig's fields, and GPTModel's arguments.
MODELS = {
    "llama": (
        _LLAMA | {"window_size": (9, 0), "qk_layernorm": True, "add_qkv_bias": True},
        _ROPE | {"rope_scaling": True, "rope_scaling_factor": 32.0, "seq_len_interpolation_factor": 2},
    ),
    "gpt": (
        {"num_layers": 4, "bias_activation_fusion": True, **_SIZES},
        {"position_embedding_type": "learned_absolute", "share_embeddings_and_output_weights": True},
    ),
    "mixtral": (_LLAMA | {"num_moe_experts": 4, "moe_router_topk": 2, "moe_ffn_hidden_size": 8}, _ROPE),
    "hybrid": (hybrid.FIELDS | _SIZES, hybrid.ARGUMENTS),
}
_TP2 = {"tensor_model_parallel_size": 2}
_PP2, _EP2 = _TP2 | {"pipeline_model_parallel_size": 2}, _TP2 | {"expert_model_parallel_size": 2}
# A name is the model's, then the format's.
LAYOUTS = {
    "llama_torch_dist": _PP2,
    "llama_bridge": _TP2,
    "gpt_torch": _PP2 | {"virtual_pipeline_model_parallel_size": 2},
    "mixtral_torch_dist": _EP2,
    "mixtral_bridge": _EP2,
    "mixtral_torch": _EP2,
    "mixtral_torch_grouped": _EP2,
    "hybrid_torch_dist": _PP2,
    "hybrid_bridge": _EP2,
    "hybrid_torch": _PP2,
}


def build(name, layout, virtual=None):
    fields, arguments = MODELS[name.split("_")[0]]
    grouped = dict.fromkeys(("moe_grouped_gemm", "moe_use_legacy_grouped_gemm"), name.endswith("grouped"))
    running = {"use_cpu_initialization": True, "pipeline_dtype": torch.float32, "moe_token_dispatcher_type": "alltoall"}
    config = TransformerConfig(**fields, **layout, **grouped, **running, hidden_dropout=0, attention_dropout=0)
    options = {"qk_layernorm": config.qk_layernorm, "normalization": config.normalization}
    spec = get_gpt_layer_local_spec(config.num_moe_experts, **options, **grouped)
    ends = {
        "pre_process": parallel_state.is_pipeline_first_stage(virtual is None, virtual),
        "post_process": parallel_state.is_pipeline_last_stage(virtual is None, virtual),
    }
    if config.is_hybrid_model:
        return hybrid.build(config, spec, ROWS, POSITIONS, **arguments, **ends).eval()
    return GPTModel(config, spec, ROWS, POSITIONS, **arguments, **ends, vp_stage=virtual).eval()


def record(name, folder, scratch):
    torch.manual_seed(0)
    model, tokens = build(name, {}), torch.tensor([TOKENS])
    for weight in model.parameters():
        weight.add_(torch.randn_like(weight) * 0.3)
    if name == "hybrid":
        hybrid.prepare(model, folder / "hybrid.safetensors")
    logits = model(tokens, torch.arange(len(TOKENS))[None], None)[0, :-1, :IDS]
    logprobs = logits.log_softmax(-1)[range(len(TOKENS) - 1), TOKENS[1:]].tolist()
    (folder / f"{name}.expected.json").write_text(json.dumps({"token_ids": TOKENS, "logprobs": logprobs}) + "\n")
    (scratch / name).mkdir()
    dist_checkpointing.save(model.sharded_state_dict(), str(scratch / name))


def save(name, layout, folder, scratch):
    virtual = layout.get("virtual_pipeline_model_parallel_size")
    models = (
        {f"model{n}": build(name, layout, n) for n in range(virtual)} if virtual else {"model": build(name, layout)}
    )
    whole = dist_checkpointing.load(sharded(models), str(scratch / name.split("_")[0]), strict="log_unexpected")
    for key, model in models.items():
        model.load_state_dict(whole[key], strict=False)
    (iteration := folder / name / "iter_0000007").mkdir(parents=True, exist_ok=True)
    dist.barrier()
    state = {"args": command_line(name, model.config), "checkpoint_version": 3.0, "iteration": 7}
    if "bridge" in name:
        dist_checkpointing.save(sharded(models, {"singleton_local_shards": True}), str(iteration))
        (iteration / "run_config.yaml").write_text(yaml.safe_dump(run_config(name, model.config)))
    elif "torch_dist" in name:
        dist_checkpointing.save(state | sharded(models), str(iteration))
    else:
        (place := iteration / rank_folder(layout)).mkdir(exist_ok=True)
        states = {key: model.state_dict_for_save_checkpoint() for key, model in models.items()}
        torch.save(state | states, place / "model_optim_rng.pt")
    (folder / name / "latest_checkpointed_iteration.txt").write_text("7")


def sharded(models, metadata=None):
    return {key: model.sharded_state_dict(metadata=dict(metadata or {})) for key, model in models.items()}


def rank_folder(layout):
    kinds = [kind for kind in ("pipeline", "expert") if f"{kind}_model_parallel_size" in layout]
    others = "".join(f"_{getattr(parallel_state, f'get_{kind}_model_parallel_rank')():03}" for kind in kinds)
    return f"mp_rank_{parallel_state.get_tensor_model_parallel_rank():02}{others}"


def command_line(name, config):
    """As Megatron-LM's parser names them."""
    arguments = MODELS[name.split("_")[0]][1]
    same = ("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "kv_channels", "normalization")
    same += ("add_bias_linear", "add_qkv_bias", "qk_layernorm", "window_size", "params_dtype", "attention_backend")
    return Namespace(
        **(hybrid.command_line(config) if config.is_hybrid_model else {}),
        **{
            key: it for key, it in vars(config).items() if key in same or key.startswith("moe_") or "_parallel_s" in key
        },
        group_query_attention=config.num_query_groups != config.num_attention_heads,
        num_query_groups=config.num_query_groups % config.num_attention_heads or 1,
        num_experts=config.num_moe_experts,
        norm_epsilon=config.layernorm_epsilon,
        swiglu=config.gated_linear_unit,
        bias_gelu_fusion=config.bias_activation_fusion,
        seq_length=POSITIONS // 2,
        max_position_embeddings=POSITIONS,
        padded_vocab_size=ROWS,
        position_embedding_type=arguments["position_embedding_type"],
        untie_embeddings_and_output_weights=not arguments["share_embeddings_and_output_weights"],
        rotary_base=arguments.get("rotary_base", 10_000),
        use_rope_scaling=arguments.get("rope_scaling", False),
        rope_scaling_factor=arguments.get("rope_scaling_factor", 8.0),
        rotary_seq_len_interpolation_factor=arguments.get("seq_len_interpolation_factor"),
        tokenizer_type="Llama2Tokenizer",
        tokenizer_model="/data/tokenizer.model",
    )


def run_config(name, config):
    """Every field of the config, spelled as Bridge spells it."""

    def node(value):
        if isinstance(value, torch.dtype):
            return {"_call_": False, "_target_": str(value)}
        if isinstance(value, AttnBackend):
            return {"_args_": [value.value], "_call_": True, "_target_": f"{value.__module__}.AttnBackend"}
        if callable(value):
            function = getattr(value, "func", value)
            return {"_call_": False, "_target_": f"{function.__module__}.{function.__name__}"}
        return list(value) if isinstance(value, tuple) else value

    model = {key: node(value) for key, value in vars(config).items()} | MODELS[name.split("_")[0]][1]
    model |= {"_target_": "megatron.bridge.models.gpt_provider.GPTModelProvider", "seq_length": POSITIONS}
    model |= hybrid.PROVIDER if config.is_hybrid_model else {}
    tokenizer = {"tokenizer_type": "Llama2Tokenizer", "tokenizer_model": "/data/tokenizer.model"}
    return {"model": model | {"vocab_size": ROWS}, "peft": None, "tokenizer": tokenizer}


class OnCpu(torch.overrides.TorchFunctionMode):
    """Megatron's forward pass and its saver name CUDA outright."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = {key: "cpu" if key == "device" and it == "cuda" else it for key, it in (kwargs or {}).items()}
        return args[0] if function is torch.Tensor.cuda else function(*args, **kwargs)


def work(folder, scratch, only):
    dist.init_process_group("gloo")
    for name in ("current_device", "synchronize", "current_stream", "Stream"):
        mock.patch.object(torch.cuda, name, mock.Mock(return_value="cpu" if "device" in name else mock.Mock())).start()
    mock.patch.object(tensor_parallel.random.CudaRNGStatesTracker, "fork", return_value=nullcontext()).start()
    mock.patch.object(grouped_gemm_util, "assert_grouped_gemm_is_available").start()
    mock.patch.object(filesystem_async, "_process_memory", return_value=0).start()
    mock.patch.object(moe_utils, "te_general_gemm", None, create=True).start()
    with OnCpu(), torch.no_grad():
        if dist.get_world_size() == 1:
            parallel_state.initialize_model_parallel()
            for name in (it for it in MODELS if it.startswith(only)):
                record(name, folder, scratch)
            return
        for name, layout in (it for it in LAYOUTS.items() if it[0].startswith(only)):
            parallel_state.initialize_model_parallel(**layout)
            save(name, layout, folder, scratch)
            parallel_state.destroy_model_parallel()


if __name__ == "__main__" and "RANK" in os.environ:
    work(*map(Path, sys.argv[1:3]), "".join(sys.argv[3:]))
elif __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    with tempfile.TemporaryDirectory() as temporary:
        for ranks in "1", "4":
            torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", ranks]
            command = [*torchrun, "-m", __spec__.name, sys.argv[1], temporary, *sys.argv[2:]]
            subprocess.run(command, check=True, env=os.environ | {"TORCHDYNAMO_DISABLE": "1"})
