"""Megatron's MambaModel, against transformers' Nemotron-H on the same weights."""

import json
import re
import shutil

import pytest
import torch
import transformers
from megatron.core.ssm.mamba_hybrid_layer_allocation import allocate_layers
from safetensors.torch import load_file, save_file

from nemo_inference.checkpoints.formats import open_checkpoint
from nemo_inference.checkpoints.nemo.config import describe
from nemo_inference.checkpoints.nemo.hybrid import PATTERN, hybrid_keys
from nemo_inference.checkpoints.nemo.writer import write_nemo
from nemo_inference.errors import StartupError
from tests.checkpoints import builders as build
from tests.checkpoints.builders import read_all, refusal
from tests.checkpoints.test_megatron import FIXTURES, ITERATION, copy_of, with_arguments
from tests.support.families import ALL
from tests.support.models import chosen, load_reference, reference_logprobs, save_tiny

NEMOTRON_H = {
    **{"hybrid_override_pattern": "M-*EM-", "vocab_size": build.ROWS, "max_position_embeddings": 64, "hidden_size": 16},
    **{"intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8},
    **{"mamba_num_heads": 8, "mamba_head_dim": 4, "n_groups": 4, "ssm_state_size": 3, "chunk_size": 8},
    **{"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "routed_scaling_factor": 2.5},
    "moe_shared_expert_intermediate_size": 12,
}
WEIGHTS = FIXTURES / "hybrid.safetensors"


def test_transformers_gives_megatron_s_log_probabilities_from_the_same_weights(tmp_path):
    """`test_megatron` compares the server with those, from each format."""
    transformers.AutoConfig.for_model("nemotron_h", **NEMOTRON_H).save_pretrained(tmp_path)
    save_file(load_file(WEIGHTS), tmp_path / "model.safetensors", {"format": "pt"})
    expected = json.loads((FIXTURES / "hybrid.expected.json").read_text())
    logprobs = reference_logprobs(load_reference(tmp_path), expected["token_ids"], build.IDS)
    assert chosen(logprobs, expected["token_ids"]).tolist() == pytest.approx(expected["logprobs"], abs=1e-4)


@pytest.fixture(scope="module")
def latent(tmp_path_factory):
    """A Hugging Face folder, its checkpoint, and the keys of Megatron's config for it."""
    folder = save_tiny(tmp_path_factory.mktemp("latent"), **ALL["nemotron_3 with latent experts"])
    shape = (checkpoint := open_checkpoint(folder)).architecture
    experts, attention = shape.first_experts, shape.first_attention
    keys = {
        **{PATTERN: "ME*E", "num_layers": 4, "hidden_size": shape.hidden_size, "kv_channels": attention.head_size},
        **{"num_attention_heads": attention.num_heads, "num_query_groups": attention.num_kv_heads},
        **{"mamba_num_heads": 8, "mamba_head_dim": 10, "mamba_ssm_ngroups": 4, "mamba_state_dim": 6},
        **{"num_moe_experts": experts.num_experts, "moe_router_topk": experts.router.top_k, "moe_latent_size": 16},
        **{"moe_ffn_hidden_size": 20, "moe_shared_expert_intermediate_size": 36, "moe_router_topk_scaling_factor": 2.5},
        **{"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True, "normalization": "RMSNorm"},
    }
    return folder, checkpoint, keys


def state_of(checkpoint, prefix):
    """As newer versions of Megatron name the tensors, with grouped experts and a layer for multi-token prediction."""
    state = {prefix + "mtp.layers.0.eh_proj.weight": torch.zeros(2, 2)}
    for name, tensor in read_all(checkpoint).items():
        fused = "mixer.in_proj" if "layers.0." in name else "self_attention.linear_qkv"
        name = name.replace("input_layernorm.", fused + ".layer_norm_").replace("final_layernorm", "final_norm")
        name = re.sub(r"(dt_bias|A_log|\.D|expert_bias)\.weight", r"\1", name).replace("conv1d.", "conv1d_")
        state[prefix + re.sub(r"local_experts\.(\d+)\.(.*)", r"\2\1", name)] = tensor
    return state


def assert_is(expected, model):
    ours = open_checkpoint(str(model))
    assert ours.architecture == expected.architecture
    torch.testing.assert_close(read_all(ours), read_all(expected), rtol=0, atol=0)


def test_nemo_1_s_mamba_class_has_no_positions_biases_or_tied_embeddings(latent, tmp_path):
    folder, checkpoint, keys = latent
    target = "nemo.collections.nlp.models.language_modeling.megatron_mamba_model.MegatronMambaModel"
    keys = keys | {"activation": "squared-relu", "encoder_seq_length": checkpoint.architecture.context_length}
    build.start(tmp_path, **keys, target=target, tokenizer={"library": "huggingface", "type": folder})
    torch.save(state := state_of(checkpoint, "model."), tmp_path / "model_weights.ckpt")
    assert_is(checkpoint, tmp_path)
    del state["model.decoder.layers.0.mixer.A_log"]
    torch.save(state, tmp_path / "model_weights.ckpt")
    assert refusal(tmp_path) == "the weights lack model.decoder.layers.0.mixer.A_log"


def test_nemo_2_s_nemotron_h_class_is_read(latent, tmp_path):
    (folder, checkpoint, keys), package = latent, "nemo.collections.llm.gpt.model.ssm."
    shutil.rmtree((model := build.copy_of("nemo2_llama31", tmp_path)) / "weights")
    build.save_torch_dist(model / "weights", state_of(checkpoint, "module."))
    config = keys | {"_target_": package + "NemotronHConfig8B", "activation_func": {"_target_": "squared_relu"}}
    config |= {"position_embedding_type": "none", "add_bias_linear": False, "is_hybrid_model": True}
    config |= {"share_embeddings_and_output_weights": False, "seq_length": checkpoint.architecture.context_length}
    build.edit_yaml(path := model / "context/model.yaml", _target_=package + "MambaModel", config=config)
    build.edit_yaml(path, "tokenizer", pretrained_model_name=folder)
    assert_is(checkpoint, model)


def test_newer_spellings_give_the_same_model(tmp_path):
    run = copy_of("hybrid_torch_dist", tmp_path)
    expected = open_checkpoint(str(run))
    newer = {PATTERN: None, "hybrid_layer_pattern": "M-*|EM-/*E", "num_layers": None, "mtp_num_layers": 1}
    spec = ["megatron.core.models.hybrid.hybrid_layer_specs", "hybrid_stack_spec"]
    assert_is(expected, with_arguments(run, **newer, spec=spec))
    path = (bridge := copy_of("hybrid_bridge", tmp_path)) / ITERATION / "run_config.yaml"
    for name in "HybridModelProvider", "HybridModelConfig", "NemotronHModelProvider8B", "NemotronNano9Bv2Provider":
        build.edit_yaml(path, "model", _target_=f"megatron.bridge.models.hybrid.{name}")
        assert open_checkpoint(str(bridge)).architecture == expected.architecture
    build.edit_yaml(path, "model", mamba_stack_spec={"_target_": "mine.stack"})
    assert "the mamba_stack_spec 'mine.stack' is not supported" in refusal(bridge)
    with pytest.raises(StartupError, match="a NeMo config cannot describe this model's"):
        write_nemo(expected, tmp_path / "new.nemo")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({PATTERN: "M-*EG-"}, f"the layer 'G' in the config's {PATTERN} is not supported"),
        ({PATTERN: "M-*EM"}, "has 5 layers, and not 6"),
        ({PATTERN: "M-*E--"}, "the weights lack decoder.layers.4.pre_mlp_layernorm.weight"),
        ({PATTERN: None, "hybrid_mlp_ratio": 2}, "hybrid_mlp_ratio are not shares"),
        ({"num_experts": None}, "needs num_moe_experts"),
        ({"norm_epsilon": 1e-6}, "layernorm_epsilon: 1e-06 is not supported on a hybrid model"),
        ({"apply_layernorm_1p": True}, "layernorm_zero_centered_gamma"),
        ({"mamba_state_dim": 4}, "mixer.in_proj.weight has the shape [96, 16]; the config implies [104, 16]"),
    ],
)
def test_a_hybrid_that_we_lack_or_that_contradicts_its_weights_is_refused_by_name(tmp_path, changes, named):
    assert named in refusal(with_arguments(copy_of("hybrid_torch_dist", tmp_path), **changes))


def test_ratios_place_the_layers_as_megatron_does():

    for count in range(1, 60):
        for ratios in (0, 0), (0.08, 0.5), (0.25, 0), (0, 0.3), (0.5, 0.4), (1, 0):
            fields = {"num_layers": count, "hybrid_attention_ratio": ratios[0], "hybrid_mlp_ratio": ratios[1]}
            assert hybrid_keys(fields)[PATTERN] == "".join(allocate_layers(count, *ratios))


def test_a_sigmoid_router_that_chooses_one_expert_keeps_its_score():
    keys = {"mcore_gpt": True, "bias": False, "num_moe_experts": 4, "moe_router_score_function": "sigmoid"}
    shapes = (describe(build.CONFIG | keys | {"moe_router_topk": count}, 1).architecture for count in (1, 2))
    assert [shape.first_experts.router.normalize for shape in shapes] == [False, True]
