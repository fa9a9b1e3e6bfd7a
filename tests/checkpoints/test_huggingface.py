import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from nemo_inference.checkpoints.huggingface.reader import open_checkpoint
from nemo_inference.errors import StartupError
from tests.checkpoints.builders import PickledCall
from tests.support.models import DISTILGPT2, assert_matches_transformers, edit_json
from tests.support.servers import in_process

NORM = "model.norm.weight"


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def refusal(folder):
    with pytest.raises(StartupError) as caught:
        open_checkpoint(str(folder))
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "mamba"}, "'mamba' is not supported"),
        ({"num_hidden_layers": 10**9}, "from 1 to 10,000 layers"),
        ({"is_causal": False}, "is_causal is supported only as true"),
        ({"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "mish"}, "'mish' is not supported"),
        ({"rope_parameters": {"rope_type": "spiral", "rope_theta": 1e4}}, "'spiral' is not supported"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"intermediate_size": 80}, "gate_proj.weight has the shape [84, 48]; config.json implies [80, 48]"),
        ({"num_hidden_layers": 3}, "lack layers.2.input_layernorm.weight"),
        ({"num_hidden_layers": 1}, "hold model.layers.1."),
        ({"hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_a_config_that_we_cannot_honour_is_refused_by_name(folder, changes, named):
    edit_json(folder / "config.json", **changes)
    assert named in refusal(folder)


@pytest.mark.parametrize(
    ("file", "named"),
    [("config.json", "config.json"), ("model.safetensors", "model.safetensors"), ("tokenizer.json", "tokenizer")],
)
@pytest.mark.parametrize("cut_off", [False, True])
def test_a_missing_or_cut_off_file_is_named(folder, file, named, cut_off):
    data = (folder / file).read_bytes()
    (folder / file).unlink()
    if cut_off:
        (folder / file).write_bytes(data[: len(data) // 2])
    assert named in refusal(folder)


def test_integer_weights_are_refused(folder):
    weights = load_file(folder / "model.safetensors")
    save_file(weights | {NORM: weights[NORM].to(torch.int8)}, folder / "model.safetensors")
    assert f"{NORM} is stored as I8" in refusal(folder)


def test_a_path_that_is_no_folder_is_not_taken_for_a_hub_name(folder):
    assert "there is no folder" in refusal(folder / "absent")
    assert "is a file" in refusal(folder / "config.json")


def test_a_config_saved_on_windows_reads_the_same(folder, tiny_model):
    config = folder / "config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert open_checkpoint(str(folder)).architecture == open_checkpoint(tiny_model).architecture


def test_the_tokenizer_may_come_from_elsewhere(folder, tiny_model):
    (folder / "tokenizer.json").unlink()
    tokenizer = open_checkpoint(str(folder), tiny_model).tokenizer
    assert tokenizer.decode(tokenizer.encode("the fox")) == "the fox"


@pytest.mark.parametrize("stored", ["both, different", "both, equal", "only the output layer"])
def test_tied_embeddings_are_read_as_transformers_reads_them(folder, stored):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    weights = {name: weight.clone() for name, weight in load_file(folder / "model.safetensors").items()}
    if stored == "both, equal":
        weights["model.embed_tokens.weight"] = weights["lm_head.weight"].clone()
    elif stored == "only the output layer":
        del weights["model.embed_tokens.weight"]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with in_process(folder) as server:
        assert server.frontend.architecture.tied_embeddings == (stored != "both, different")
        assert_matches_transformers(server, folder)


def test_without_a_tokenizer_config_the_model_s_own_gives_bos_and_eos(folder):
    for name in "tokenizer_config.json", "generation_config.json":
        (folder / name).unlink()
    checkpoint = open_checkpoint(str(folder))
    assert (checkpoint.tokenizer.bos_id, checkpoint.eos_ids) == (1, {2})


def test_a_tokenizer_far_smaller_than_the_model_draws_a_warning(tiny_model, caplog):
    open_checkpoint(DISTILGPT2, tiny_model)
    assert "only 311 of the model's 50257 ids" in caplog.text


def as_pickles(folder, shards=1, **options):
    """In place of the folder's safetensors, with a view of each matrix and a buffer of another dtype."""
    weights = {name: it.t().contiguous().t() for name, it in load_file(folder / "model.safetensors").items()}
    weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(3, dtype=torch.bool)
    (folder / "model.safetensors").unlink()
    files = {name: f"pytorch_model{f'-{n % shards}' * (shards > 1)}.bin" for n, name in enumerate(weights)}
    for file in set(files.values()):
        torch.save({name: it for name, it in weights.items() if files[name] == file}, folder / file, **options)
    if shards > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


@pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "before torch 1.6"])
@pytest.mark.parametrize("shards", [1, 3])
def test_pickled_weights_give_the_same_tensors(folder, tiny_model, is_zip, shards):
    as_pickles(folder, shards, _use_new_zipfile_serialization=is_zip)
    pickled, expected = (open_checkpoint(str(model)).tensors for model in (folder, tiny_model))
    assert pickled.keys() == expected.keys()
    for name, stored in expected.items():
        assert torch.equal(pickled[name].read(), stored.read())
        assert torch.equal(pickled[name].read(slice(5, 30), slice(7, 20)), stored.read(slice(5, 30), slice(7, 20)))
    (file := max(folder.glob("*.bin"))).write_bytes(file.read_bytes()[:-200])
    assert f"{file} is cut off" in refusal(folder)


@pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "before torch 1.6"])
def test_nothing_in_pickled_weights_is_run(folder, is_zip):
    state = {NORM: PickledCall(os.mkdir, str(folder / "marker"))}
    torch.save(state, as_pickles(folder) / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    assert "is not a plain tensor" in refusal(folder)
    assert not (folder / "marker").exists()
