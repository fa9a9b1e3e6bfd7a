import errno
import json
import os
import re
import tarfile
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from transformers import AutoTokenizer
from typer.testing import CliRunner

from nemo_inference.checkpoints.formats import open_checkpoint
from nemo_inference.checkpoints.huggingface import writer as hf_writer
from nemo_inference.checkpoints.huggingface.hub import SAFETENSORS, folder
from nemo_inference.checkpoints.nemo import writer
from nemo_inference.cli.main import app
from nemo_inference.errors import StartupError
from tests.checkpoints import builders as build
from tests.checkpoints.builders import read_all
from tests.checkpoints.recordings import FIXTURES, NAMES, fixture, unpack
from tests.support.models import (
    FAMILIES,
    SMOL,
    chosen,
    edit_json,
    load_reference,
    reference_logprobs,
    save_tiny,
    sentencepiece_tokenizer,
)

TEXT = " The café, 東京 <extra_id_1>User\n"


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def convert(model, output):
    run("convert", model, output)
    return output


def facts(model):
    """All that decides a reply, but the weights."""
    checkpoint = open_checkpoint(str(model))
    tokenizer = checkpoint.tokenizer
    return (
        (checkpoint.architecture, checkpoint.dtype, checkpoint.eos_ids, checkpoint.nemo_chat_formats),
        (tokenizer.bos_id, tokenizer.named_special_ids, tokenizer.source.chat_template),
        [tokenizer.piece(id) for id in tokenizer.encode(TEXT, add_special_tokens=True)],
    )


def assert_same_bits(first, second):
    assert first.keys() == second.keys()
    for name, tensor in first.items():
        assert tensor.dtype == second[name].dtype
        assert torch.equal(tensor.view(torch.uint8), second[name].view(torch.uint8)), name


def safetensors(model):
    return {name: it for file in model.glob("*.safetensors") for name, it in load_file(file).items()}


@pytest.mark.parametrize("name", NAMES)
def test_each_of_nemo_s_formats_becomes_an_archive_of_the_same_model(tmp_path, monkeypatch, name):
    monkeypatch.setattr(writer, "CHUNK_BYTES", 30_000)
    archive = convert(fixture(name), tmp_path / "new.nemo")
    assert facts(archive) == facts(fixture(name))
    assert_same_bits(*(read_all(open_checkpoint(str(model))) for model in (archive, fixture(name))))


def test_torch_reads_from_our_archive_what_it_reads_from_nemo_s(tmp_path):
    def load(weights):
        entries = dcp.FileSystemReader(weights).read_metadata().state_dict_metadata
        state = {name: torch.empty(entry.size) for name, entry in entries.items() if "_extra_state" not in name}
        with warnings.catch_warnings(action="ignore"):
            dcp.load(state, checkpoint_id=weights, no_dist=True)
        return set(entries), {name: tensor[:490] for name, tensor in state.items()}

    with tarfile.open(convert(fixture("mcore_llama_torch_dist"), tmp_path / "new.nemo")) as archive:
        archive.extractall(tmp_path / "ours", filter="data")
    names, tensors = load(tmp_path / "ours/model_weights")
    expected_names, expected = load(unpack("mcore_llama_torch_dist", tmp_path / "theirs") / "model_weights")
    assert names == expected_names
    assert_same_bits(tensors, expected)


@pytest.mark.parametrize("name", sorted(set(NAMES) - {"legacy_swiglu_tp2", "legacy_gpt_tp2_lightning"}))
def test_transformers_gives_nemo_s_log_probabilities_from_a_converted_folder(tmp_path, name):
    case = json.loads((FIXTURES / f"{name}.expected.json").read_text())[5]
    [text], [ids], [logprobs] = case["request"]["sentences"], case["response"]["token_ids"], case["response"]["logprob"]
    model = convert(fixture(name), tmp_path / "new")
    assert AutoTokenizer.from_pretrained(model).encode(text) == ids[: -case["request"]["tokens_to_generate"]]
    assert chosen(reference_logprobs(load_reference(model), ids), ids).tolist() == pytest.approx(logprobs, abs=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        *FAMILIES.values(),
        {"kind": "gpt2", "dtype": torch.float16, "activation_function": "relu"},
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 99.5, "factor": 2.0}, "dtype": torch.bfloat16},
    ],
    ids=[*FAMILIES, "gpt2", "linear"],
)
def test_each_family_comes_back_from_an_archive_with_the_same_bits(tmp_path, monkeypatch, options):
    monkeypatch.setattr(hf_writer, "SHARD_BYTES", 100_000)
    tokenizer = None if "kind" in options else sentencepiece_tokenizer()
    save_tiny(source := tmp_path / "source", tokenizer=tokenizer, **options)
    edit_json(source / "generation_config.json", eos_token_id=[2, 7])
    expected, weights = facts(source), safetensors(source)
    archive = convert(source, tmp_path / "new.nemo")
    source.rename(tmp_path / "moved")  # the archive must not need it
    back = convert(archive, tmp_path / "back")
    assert facts(archive) == facts(back) == expected
    assert_same_bits(safetensors(back), weights)


def test_a_folder_has_the_keys_that_transformers_4_reads_and_the_sampling_defaults(tmp_path):
    tokenizer = sentencepiece_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<turn>"]})
    source = Path(save_tiny(tmp_path / "source", tokenizer=tokenizer, **FAMILIES["llama 3"]))
    edit_json(source / "generation_config.json", do_sample=True, temperature=0.6)
    back = convert(convert(source, tmp_path / "new.nemo"), tmp_path / "back")
    config, words, generation = (
        json.loads((back / f"{name}config.json").read_text()) for name in ("", "tokenizer_", "generation_")
    )
    assert {"rope_theta": config["rope_theta"], **config["rope_scaling"]} == FAMILIES["llama 3"]["rope_parameters"]
    assert (config["torch_dtype"], generation["do_sample"], generation["temperature"]) == ("float32", True, 0.6)
    assert (words["tokenizer_class"], words["additional_special_tokens"]) == ("PreTrainedTokenizerFast", ["<turn>"])
    assert "extra_special_tokens" not in words
    assert facts(back) == facts(source)


def test_a_bias_that_a_format_demands_is_written_as_zeros(tmp_path):
    source = save_tiny(tmp_path / "source", attention_bias=True)
    back, ids = convert(convert(source, tmp_path / "new.nemo"), tmp_path / "back"), list(range(20))
    torch.testing.assert_close(*(reference_logprobs(load_reference(model), ids) for model in (back, source)))


def test_smollm2_comes_back_from_an_archive_with_the_same_bits(tmp_path):
    archive = convert(SMOL, tmp_path / "smol.nemo")
    back = convert(archive, tmp_path / "back")
    assert facts(archive) == facts(back) == facts(SMOL)
    assert_same_bits(safetensors(back), safetensors(folder(SMOL, SAFETENSORS)))


def test_a_model_that_transformers_lacks_is_refused_with_the_difference(tmp_path):
    with pytest.raises(StartupError, match=r"the nearest, nemotron, differs in mlp.gated$"):
        convert(fixture("legacy_swiglu_tp2"), tmp_path / "new")
    assert not os.listdir(tmp_path)


def test_nothing_is_overwritten_and_a_failure_leaves_nothing(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    model = fixture("legacy_gpt_tp2")
    (kept := tmp_path / "kept.nemo").write_text("mine")
    monkeypatch.setattr(writer._TorchDist, "finish", fail)
    outputs = {
        kept: "already exists",
        tmp_path: "already exists",
        tmp_path / "new.nemo": "No space left",
        tmp_path / "absent/new.nemo": "No such file or directory",
        tmp_path / "new.nemo.gz": ".gz files are not written",
    }
    for output, named in outputs.items():
        with pytest.raises(StartupError, match=named):
            convert(model, output)
    assert (os.listdir(tmp_path), kept.read_text()) == (["kept.nemo"], "mine")


def test_inspect_prints_the_model_the_sizes_that_fit_and_each_rank_s_memory(tmp_path):
    weights = build.random_weights(torch.bfloat16)
    model = build.pack(build.save_ranks(build.start(tmp_path / "model"), weights, 2, 2))
    count = sum(tensor[: build.IDS].numel() for tensor in weights.values())
    text = run("inspect", model, "--tensors")
    assert ".nemo archive, legacy weights saved at TP 2, PP 2" in text
    assert f"{count:,} in {len(weights)} tensors, bfloat16" in text
    assert re.search(r"decoder.layers.3.mlp.linear_fc1.weight +\[48, 16\]", text)
    widened = run("inspect", model, "--dtype", "float32")
    assert "in bfloat16:" in text
    assert "in float32 (half the weights on CPU):" in widened
    rows = re.findall(r"^ +(\d+) +([\d.]+) KiB +(\d+) B", widened, re.MULTILINE)
    assert [(ranks, cache) for ranks, _, cache in rows] == [("1", "512"), ("2", "256"), ("4", "128")]
    assert float(rows[0][1]) == round(4 * count / 1024, 1)
    assert float(rows[0][1]) / 2 < float(rows[1][1]) < float(rows[0][1]) * 0.6
