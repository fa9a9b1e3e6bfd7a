"""--max-model-len, --generation-config, and the commands that need only config.json."""

import logging
import re
import shutil
from functools import partial

import pytest
from typer.testing import CliRunner

from nemo_inference.checkpoints.random_weights import random_checkpoint
from nemo_inference.cli.main import app
from nemo_inference.errors import StartupError
from nemo_inference.frontend.model import LoadedModel
from nemo_inference.frontend.sampling_defaults import read_defaults
from nemo_inference.settings import Settings
from tests.support.models import edit_json, save_tiny
from tests.support.pairs import SMALL
from tests.support.servers import in_process

DEFAULTS = {"temperature": 0.6, "top_k": 3, "top_p": 0.8, "repetition_penalty": 1.5}
PROMPT = list(range(3, 23))


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def inspect(*arguments):
    return CliRunner().invoke(app, ["inspect", *map(str, arguments)], catch_exceptions=False).stdout


def complete(server, **fields):
    return server.complete(PROMPT, seed=0, **fields)["choices"][0]["text"]


def test_a_shorter_context_changes_only_where_generation_ends(tmp_path):
    model, options = save_tiny(tmp_path, "gpt2"), {"tokens_to_generate": 30, "greedy": True, "compute_logprob": True}
    with in_process(model, **SMALL) as server:
        whole = server.generate(PROMPT, **options)
    with in_process(model, max_model_len=30, **SMALL) as server:
        short = server.generate(PROMPT, **options)
        assert server.request("POST", "/v1/completions", {"prompt": PROMPT * 2}).status == 400
    length = len(short["token_ids"][0])
    assert 30 <= length <= 31 < len(whole["token_ids"][0])
    assert short["logprob"][0] == whole["logprob"][0][: length - 1]
    with pytest.raises(StartupError, match="--max-model-len 129 is more than the model's 128 positions"):
        LoadedModel(Settings(model=model, max_model_len=129))


def test_the_model_s_sampling_defaults_fill_only_what_a_request_leaves_out(folder, tiny, caplog):
    caplog.set_level(logging.INFO, "nemo_inference")
    edit_json(folder / "generation_config.json", do_sample=True, max_new_tokens=9, **DEFAULTS)
    with in_process(folder, **SMALL) as server:
        assert complete(server) == complete(tiny)
        off = server.model.fingerprint()
    assert "temperature 0.6, top_k 3" in caplog.text
    assert "--generation-config would apply them" in caplog.text
    with in_process(folder, generation_config=True, **SMALL) as server:
        assert complete(server) == complete(server, top_k=None) == complete(tiny, **DEFAULTS, max_tokens=9)
        given = {"temperature": 1, "top_k": 0, "max_tokens": 20}
        assert complete(server, **given) == complete(tiny, **DEFAULTS | given) != complete(server, max_tokens=20)
        assert server.chat("the", max_completion_tokens=12, ignore_eos=True)["usage"]["completion_tokens"] == 12
        ours, body = partial(server.ok, "PUT", "/generate"), {"sentences": ["the"], "random_seed": 0}
        assert ours(body).json == tiny.ok("PUT", "/generate", body | DEFAULTS | {"tokens_to_generate": 9}).json
        assert ours(body | {"greedy": True}).json == ours(body | {"temperature": 0}).json != ours(body).json
        assert "sampling defaults" in off.refusal(server.model.fingerprint())


def test_a_model_that_does_not_sample_is_greedy_by_default():
    assert read_defaults({"do_sample": False, "temperature": 0.6}, True) == {"temperature": 0}


@pytest.mark.parametrize(("key", "value"), [("num_beams", 4), ("typical_p", 0.5), ("top_p", 2)])
def test_a_sampling_default_that_we_cannot_apply_is_refused_by_name(folder, key, value):
    edit_json(folder / "generation_config.json", **{key: value})
    with pytest.raises(StartupError, match=f"--generation-config cannot apply the model's {key}"):
        LoadedModel(Settings(model=str(folder), generation_config=True))


def test_a_config_alone_is_enough_to_size_a_model_and_to_serve_random_weights(folder):
    whole = inspect(folder)
    for path in folder.iterdir():
        if path.name != "config.json":
            path.unlink()
    alone = inspect(folder)
    assert "from config.json alone" in alone
    assert set(whole.splitlines()[1:]) - set(alone.splitlines()) == set(re.findall("(?m)^(?:Tokenizer|Chat) .*", whole))
    assert re.search(r"Positions +100,", inspect(folder, "--max-model-len", 100))
    with in_process(folder, random_weights=True, max_model_len=100, **SMALL) as server:
        assert (server.frontend.architecture.context_length, server.frontend.description.dtype) == (100, "float32")
        assert server.chat("the", max_tokens=5, ignore_eos=True)["usage"]["completion_tokens"] == 5
    with pytest.raises(StartupError, match="holds no tokenizer"):
        LoadedModel(Settings(model=str(folder)))


def test_random_weights_keep_the_folder_s_tokenizer(folder, tiny):
    (folder / "model.safetensors").write_text("never read")
    assert random_checkpoint(str(folder)).tokenizer.encode("the fox") == tiny.frontend.tokenizer.encode("the fox")
