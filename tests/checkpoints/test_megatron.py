"""Megatron-LM's and Megatron-Bridge's checkpoints, against what megatron-core computed from the same weights."""

import json
import os
import shutil
import sys
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from nemo_inference.checkpoints.formats import open_checkpoint
from tests.checkpoints import builders as build
from tests.checkpoints.builders import PickledCall, assert_holds, read_all, refusal
from tests.support.models import chosen, sentencepiece_tokenizer
from tests.support.pairs import SMALL
from tests.support.servers import in_process

FIXTURES = Path(__file__).parents[1] / "fixtures/megatron"
ITERATION = "iter_0000007"
WEIGHTS = build.random_weights()
ARGUMENTS = {key: it for key, it in build.CONFIG.items() if isinstance(it, int)} | {
    "swiglu": True,
    "tokenizer_type": "GPTSentencePieceTokenizer",
    "tokenizer_model": "/gone/tokenizer.model",
}


def copy_of(name, folder):
    (folder / "tokenizer.model").write_bytes(build.sentencepiece_model())
    return shutil.copytree(FIXTURES / name, folder / name, copy_function=shutil.copyfile)


def with_arguments(folder, **changes):
    state = torch.load(path := folder / ITERATION / "common.pt", weights_only=False)
    vars(state["args"]).update(changes)
    torch.save(state, path)
    return folder


def save_files(folder, states, version=3.0, **changes):
    """`states` has a model for each rank's folder."""
    (folder / "tokenizer.model").write_bytes(build.sentencepiece_model())
    for name, model in states.items():
        (place := folder / "release" / name).mkdir(parents=True, exist_ok=True)
        state = {"args": Namespace(**ARGUMENTS | changes), "checkpoint_version": version, "model": model}
        torch.save(state | {"rng_state": [np.random.get_state()]}, place / "model_optim_rng.pt")
    return folder


@pytest.mark.parametrize("name", sorted(path.name for path in FIXTURES.iterdir() if path.is_dir()))
def test_each_format_gives_megatron_s_log_probabilities(tmp_path, name):
    expected = json.loads((FIXTURES / f"{name.split('_')[0]}.expected.json").read_text())
    ids = expected["token_ids"]
    with in_process(copy_of(name, tmp_path), **SMALL) as server:
        reply = server.generate(ids, tokens_to_generate=1, all_probs=True)
    assert chosen(torch.tensor(reply["full_logprob"][0]), ids).tolist() == pytest.approx(expected["logprobs"], abs=1e-4)


def test_a_checkpoint_opens_by_any_of_its_paths_and_the_tracker_picks_the_iteration(tmp_path):
    run = copy_of("gpt_torch", tmp_path)
    rank, later = run / ITERATION / "mp_rank_01_001", run / "iter_0000009"
    later.mkdir()
    for path in run, run / ITERATION, rank, rank / "model_optim_rng.pt":
        checkpoint = open_checkpoint(str(path))
        assert checkpoint.format == "Megatron-LM checkpoint, mcore weights saved at TP 2, PP 2"
        assert (checkpoint.architecture.context_length, checkpoint.nemo_config) == (64, {})
    (tracker := run / "latest_checkpointed_iteration.txt").write_text("8\n")
    assert "names the iteration '8'" in refusal(run)
    tracker.unlink()
    assert f"name one of them: {ITERATION}, {later.name}" in refusal(run)
    shutil.rmtree(rank)
    assert refusal(run / ITERATION) == f"{rank}/model_optim_rng.pt is missing"


def test_a_legacy_model_s_nested_state_is_joined(tmp_path):
    def nested(rank, stage):
        model = {"language_model": {"embedding": {}, "encoder": {}}}
        for name, tensor in build.rank_state(WEIGHTS, rank, 2, stage, 2, prefix="").items():
            part, _, inner = name.removeprefix("language_model.").replace("_layernorm", "_norm").partition(".")
            if part == "word_embeddings":
                model["word_embeddings_for_head"] = {inner: tensor}
            elif part == "embedding":
                model["language_model"][part][inner.removesuffix(".weight")] = {"weight": tensor}
            else:
                model["language_model"][part][inner] = tensor
        return model

    states = {f"mp_rank_{rank:02}_{stage:03}": nested(rank, stage) for rank in (0, 1) for stage in (0, 1)}
    sizes = {"tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 2}
    assert "legacy weights" in assert_holds(save_files(tmp_path, states, **sizes), WEIGHTS).format
    assert "checkpoint_version 1.0" in refusal(save_files(tmp_path, states, 1.0, **sizes))


def test_stages_may_have_different_numbers_of_layers(tmp_path):
    whole = build.rank_state(WEIGHTS, legacy=False, prefix="")
    last = [name for name in whole if "layers.3" in name or "final" in name]
    states = {"mp_rank_00_001": {name.replace(".3.", ".0."): whole.pop(name) for name in last}, "mp_rank_00_000": whole}
    assert_holds(save_files(tmp_path, states, pipeline_model_parallel_size=2), WEIGHTS)


def test_newer_versions_keep_args_in_a_chunk(tmp_path):
    state = build.stacked(WEIGHTS, "") | {"common_state/shard_0_1": ({"args": Namespace(**ARGUMENTS)},)}
    (folder := build.save_torch_dist(tmp_path / "release", state)).joinpath("common.pt").unlink()
    (tmp_path / "tokenizer.model").write_bytes(build.sentencepiece_model())
    assert_holds(folder, WEIGHTS)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"spec": ["mine", "layers"]}, "args.spec"),
        ({"spec": ["mine", "mamba_stack_spec"]}, "args.spec"),
        ({"position_embedding_type": "none"}, "position_embedding_type"),
        ({"multi_latent_attention": True}, "multi_latent_attention"),
        ({"position_embedding_type": "yarn"}, "position_embedding_type"),
        ({"window_attn_skip_freq": 2}, "window_attn_skip_freq"),
        ({"softmax_type": "learnable"}, "softmax_type"),
        ({"attention_output_gate": True}, "attention_output_gate"),
        ({"add_bias_linear": True}, "the weights lack decoder.layers.self_attention.linear_proj.bias"),
        ({"tokenizer_type": "NullTokenizer"}, "'NullTokenizer' is not supported; name a tokenizer with --tokenizer"),
        ({"tokenizer_type": "TikTokenizer", "tiktoken_pattern": "v1"}, "tiktoken_pattern v1"),
    ],
)
def test_an_argument_that_we_lack_is_refused_by_name(tmp_path, changes, named):
    assert named in refusal(with_arguments(copy_of("llama_torch_dist", tmp_path), **changes))


@pytest.mark.parametrize(
    ("keys", "changes", "named"),
    [
        (["model"], {"_target_": "megatron.bridge.models.gemma.Gemma2ModelProvider"}, "Gemma2ModelProvider"),
        (["model"], {"_target_": "megatron.bridge.models.llama.Llama4ModelProvider"}, "Llama4ModelProvider"),
        (["model"], {"transformer_layer_spec": {"_target_": "mine.spec"}}, "mine.spec"),
        (["model"], {"activation_func_clamp_value": 7.0}, "activation_func_clamp_value"),
        ([], {"peft": {"_target_": "megatron.bridge.peft.lora.LoRA"}}, "peft"),
    ],
)
def test_a_bridge_class_or_field_that_we_lack_is_refused_by_name(tmp_path, keys, changes, named):
    run = copy_of("llama_bridge", tmp_path)
    build.edit_yaml(run / ITERATION / "run_config.yaml", *keys, **changes)
    assert named in refusal(run)


def test_bridge_s_other_spellings_give_the_same_model(tmp_path):
    run = copy_of("llama_bridge", tmp_path)
    path, expected = run / ITERATION / "run_config.yaml", open_checkpoint(str(run)).architecture
    provider = {"_target_": "megatron.bridge.models.llama.llama_provider.Llama32ModelProvider1B"}
    generation = {"config_dict": {"eos_token_id": [5, 6], "temperature": 0.6, "typical_p": 1.0}}
    build.edit_yaml(path, "model", **provider, rope_scaling=False, scale_factor=32, generation_config=generation)
    checkpoint = open_checkpoint(str(run))
    assert (checkpoint.architecture, checkpoint.eos_ids) == (expected, {2, 5, 6})
    assert checkpoint.generation_config == {"temperature": 0.6}
    inner = yaml.safe_load(path.read_text())["model"] | {"activation_func": "silu"}
    outer = {"_target_": "megatron.bridge.models.gpt.model_config.BridgeGPTModelConfig", "transformer": inner}
    build.edit_yaml(path, model=outer)
    assert open_checkpoint(str(run)).architecture == expected


def test_a_hugging_face_tokenizer_is_the_saved_copy_or_that_of_the_imported_model(tmp_path):
    run, tokenizer = copy_of("llama_bridge", tmp_path), sentencepiece_tokenizer()
    tokenizer.save_pretrained(source := tmp_path / "source")
    build.edit_yaml(path := run / ITERATION / "run_config.yaml", "model", hf_model_id=str(source))
    build.edit_yaml(path, tokenizer={"tokenizer_type": "NullTokenizer"})
    assert open_checkpoint(str(run)).tokenizer.encode("fox", add_special_tokens=True) == tokenizer.encode("fox")
    source.rename(run / ITERATION / "tokenizer")
    build.edit_yaml(path, tokenizer={"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": "/gone"})
    assert open_checkpoint(str(run)).tokenizer.size == len(tokenizer)


def test_megatron_s_first_sentencepiece_class_ends_a_text_with_a_token_that_it_added(tmp_path):
    run = with_arguments(copy_of("llama_torch_dist", tmp_path), tokenizer_type="SentencePieceTokenizer")
    assert open_checkpoint(str(run)).eos_ids == {build.IDS + 2}
    assert open_checkpoint(str(with_arguments(run, tokenizer_sentencepiece_legacy=False))).eos_ids == {2}


def test_a_save_without_its_config_or_its_last_file_is_named(tmp_path):
    run = copy_of("llama_bridge", tmp_path)
    (run / ITERATION / "run_config.yaml").unlink()
    assert "holds neither args nor run_config.yaml" in refusal(run)
    (run / ITERATION / "metadata.json").unlink()
    assert "metadata.json is missing: the save is unfinished" in refusal(run)


def test_nothing_in_args_is_run_or_imported(tmp_path):
    marker = tmp_path / "marker"
    calls = {"save": PickledCall(os.mkdir, str(marker)), "load": PickledCall(exec, "import tabnanny")}
    assert read_all(open_checkpoint(str(with_arguments(copy_of("llama_torch_dist", tmp_path), **calls))))
    assert not marker.exists()
    assert "tabnanny" not in sys.modules
