"""Mixtral in NeMo's formats, against transformers on the same weights."""

import re
import shutil
import tarfile
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

from nemo_inference.checkpoints.formats import open_checkpoint
from nemo_inference.checkpoints.huggingface.writer import write_huggingface
from nemo_inference.checkpoints.nemo.config import describe
from nemo_inference.checkpoints.nemo.writer import write_nemo
from nemo_inference.compat.keys import EXPERT, PIPELINE, TENSOR, layout_of
from nemo_inference.errors import StartupError
from nemo_inference.parallel import Layout
from tests.checkpoints import builders as build
from tests.checkpoints.builders import read_all, refusal
from tests.support.models import assert_matches_transformers, save_tiny
from tests.support.pairs import SMALL
from tests.support.servers import in_process

MEGATRON = Path(__file__).parents[1] / "fixtures/megatron/mixtral_torch_dist"
SIZES = {"num_layers": 2, "hidden_size": 48, "ffn_hidden_size": 84, "num_query_groups": 2, "rotary_base": 1e6}
SIZES |= {"num_moe_experts": 4, "moe_router_topk": 2, "share_embeddings_and_output_weights": False}
KEYS = SIZES | {"mcore_gpt": True, "bias": False, "normalization": "rmsnorm", "position_embedding_type": "rope"}
KEYS |= {"max_position_embeddings": 700, "expert_model_parallel_size": 4}


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return Path(save_tiny(tmp_path_factory.mktemp("mixtral"), "mixtral", num_local_experts=4))


def layers_of(mixtral):
    """Each layer's tensors as NeMo's converter names them, with the experts' stacked; and the other tensors."""
    weights = load_file(mixtral / "model.safetensors")

    def layer(n):
        def get(name):
            return weights[f"model.layers.{n}.{name}.weight"]

        def experts(*matrices):
            each = ([get(f"block_sparse_moe.experts.{expert}.{it}") for it in matrices] for expert in range(4))
            return torch.stack(list(map(torch.cat, each)))

        qkv = torch.cat([get(f"self_attn.{part}_proj").view(2, -1, 48) for part in "qkv"], 1).view(-1, 48)
        return {
            "self_attention.linear_qkv.layer_norm_weight": get("input_layernorm"),
            "self_attention.linear_qkv.weight": qkv,
            "self_attention.linear_proj.weight": get("self_attn.o_proj"),
            "pre_mlp_layernorm.weight": get("post_attention_layernorm"),
            "mlp.router.weight": get("block_sparse_moe.gate"),
            "mlp.experts.experts.linear_fc1.weight": experts("w1", "w3"),
            "mlp.experts.experts.linear_fc2.weight": experts("w2"),
        }

    outer = {"embedding.word_embeddings": "model.embed_tokens", "decoder.final_layernorm": "model.norm"}
    outer["output_layer"] = "lm_head"
    return [layer(0), layer(1)], {f"{ours}.weight": weights[f"{theirs}.weight"] for ours, theirs in outer.items()}


def stacks_of(mixtral, prefix):
    layers, state = layers_of(mixtral)
    state |= {f"decoder.layers.{name}": torch.stack([layer[name] for layer in layers]) for name in layers[0]}
    return {prefix + name: tensor for name, tensor in state.items()}


def start(mixtral, folder, **changes):
    return build.start(folder, **KEYS | changes, tokenizer={"library": "huggingface", "type": str(mixtral)})


def assert_is(mixtral, model):
    ours, expected = open_checkpoint(str(model)), open_checkpoint(str(mixtral))
    assert ours.architecture == expected.architecture
    torch.testing.assert_close(read_all(ours), read_all(expected), rtol=0, atol=0)


def test_a_nemo_mixtral_matches_transformers(mixtral, tmp_path):
    build.save_torch_dist(start(mixtral, tmp_path) / "model_weights", stacks_of(mixtral, "model."))
    with in_process(tmp_path, **SMALL) as server:
        assert_matches_transformers(server, mixtral)
    assert "does not hold the config's 8 experts" in refusal(start(mixtral, tmp_path, num_moe_experts=8))


@pytest.mark.parametrize("pattern", [r"local_experts.{}.\1", r"\g<1>{}"], ids=["sequential", "grouped"])
def test_a_rank_s_file_has_a_tensor_for_each_expert(mixtral, tmp_path, pattern):
    layers, state = layers_of(mixtral)
    for n, layer in enumerate(layers):
        for name, tensor in layer.items():
            for expert, part in enumerate(tensor if "experts" in name else [tensor]):
                state[f"decoder.layers.{n}." + re.sub(r"experts\.(linear.*)", pattern.format(expert), name)] = part
    torch.save({f"model.{name}": it for name, it in state.items()}, start(mixtral, tmp_path) / "model_weights.ckpt")
    assert_is(mixtral, tmp_path)


def test_nemo_2_s_mixtral_class_is_read(mixtral, tmp_path):
    folder, package = build.copy_of("nemo2_llama31", tmp_path), "nemo.collections.llm.gpt.model.mixtral."
    shutil.rmtree(folder / "weights")
    build.save_torch_dist(folder / "weights", stacks_of(mixtral, "module."))
    build.edit_yaml(path := folder / "context/model.yaml", _target_=package + "MixtralModel")
    build.edit_yaml(path, "tokenizer", pretrained_model_name=str(mixtral))
    others = {"scale_factor": None, "seq_length": 700, "kv_channels": 12, "num_attention_heads": 4}
    build.edit_yaml(path, "config", _target_=package + "MixtralConfig8x7B", **SIZES, **others, layernorm_epsilon=1e-5)
    assert_is(mixtral, folder)


def test_mixtral_comes_back_from_an_archive_with_the_same_bits(mixtral, tmp_path):
    write_nemo(open_checkpoint(str(mixtral)), archive := tmp_path / "new.nemo")
    write_huggingface(open_checkpoint(str(archive)), back := tmp_path / "back")
    assert_is(mixtral, archive)
    torch.testing.assert_close(*(load_file(it / "model.safetensors") for it in (back, mixtral)), rtol=0, atol=0)


def test_an_archive_names_and_stacks_experts_as_megatron_does(tmp_path):
    def experts(folder):
        with warnings.catch_warnings(action="ignore"):
            entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
        mine = (name for name in entries if "experts" in name or "router" in name)
        return {name.removeprefix("model."): getattr(entries[name], "size", None) for name in mine}

    (tokenizer := tmp_path / "tokenizer.model").write_bytes(build.sentencepiece_model())
    write_nemo(open_checkpoint(str(MEGATRON), str(tokenizer)), tmp_path / "new.nemo")
    with tarfile.open(tmp_path / "new.nemo") as archive:
        archive.extractall(tmp_path, filter="data")
    assert experts(tmp_path / "model_weights") == experts(MEGATRON / "iter_0000007")


def test_a_softmax_before_the_choice_leaves_the_weights_as_they_are():
    router = describe(build.CONFIG | KEYS | {"moe_router_pre_softmax": True}, 1).architecture.layers[0].experts.router
    assert not router.normalize


@pytest.mark.parametrize(
    ("key", "value"),
    {
        "moe_router_load_balancing_type": "sinkhorn",
        "moe_router_score_function": "sqrtsoftplus",
        "moe_router_enable_expert_bias": True,
        "moe_shared_expert_gate": True,
        "moe_layer_freq": [0, 1],
        "moe_router_num_groups": 2,
        "bias": True,
    }.items(),
)
def test_a_routing_option_that_we_lack_is_refused_by_name(key, value):
    with pytest.raises(StartupError, match=f"^the config's {key}"):
        describe(build.CONFIG | KEYS | {key: value}, 1)


def test_nemo_s_expert_parallel_ranks_join_its_tensor_parallel_ones():
    assert layout_of({TENSOR: 2, PIPELINE: 1}, {}, 8, 1, experts=4) == Layout(8)
    assert layout_of({}, {PIPELINE: 4}, 2, 2, experts=4) == Layout(4)
    with pytest.raises(StartupError, match=f"{TENSOR}=2, {EXPERT}=2: "):
        layout_of({TENSOR: 2}, {}, 2, 1, experts=2)
