"""Opening a model that takes images: its files, the commands, and several ranks."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from nemo_inference.checkpoints.formats import open_checkpoint, read_config
from nemo_inference.cli.main import app
from nemo_inference.errors import StartupError
from nemo_inference.parallel import Layout
from nemo_inference.tokenization.chat import Conversation
from tests.support.images import TEMPLATE, TILE_TOKENS, noise, user
from tests.support.jobs import serving
from tests.support.models import edit_json
from tests.support.servers import in_process, together


@pytest.fixture
def folder(vision_model, tmp_path):
    return Path(shutil.copytree(vision_model, tmp_path / "copy"))


def test_an_image_of_any_shape_has_as_many_tiles_as_its_tokens_say(vision_model):
    vision, rng = open_checkpoint(vision_model).vision, random.Random(0)
    sides = [1, 2, 3, 4, 39, 40, 41, 80, 81, 120, 121]
    sizes = [(1, 9000), (9000, 1), *(rng.choices([*sides, rng.randint(1, 300)], k=2) for _ in range(150))]
    for size in sizes:
        assert vision.spelling(*size, False).count("<image>") == TILE_TOKENS * len(vision.tiles(noise(0, *size), False))
        assert vision.tiles(noise(0, *size), True).shape == (1, 3, 40, 40)


def test_the_processor_s_template_comes_before_the_tokenizer_s(folder):
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "Look" + TEMPLATE}))
    conversation = Conversation([{"role": "user", "content": "a"}])
    assert open_checkpoint(str(folder)).chat_template.render(conversation).startswith("Look<s>user\na</s>")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"image_token_id": 50}, "not one of the tokenizer's special tokens"),
        ({"text_config": {"model_type": "opt"}}, "'opt' is not supported"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"scale_factor": 4}, r"modality_projection.proj.weight has the shape \[48, 600\]"),
    ],
)
def test_a_config_that_cannot_work_is_refused_by_name(folder, changes, cause):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(StartupError, match=cause):
        open_checkpoint(str(folder)).vision.load(torch.device("cpu"), torch.float32)


def test_a_missing_part_of_the_tower_or_processor_is_named(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors[name := "model.vision_model.post_layernorm.bias"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(StartupError, match=f"the weights lack {name}"):
        open_checkpoint(str(folder)).vision.load(torch.device("cpu"), torch.float32)
    (folder / "processor_config.json").unlink()
    with pytest.raises(StartupError, match="cannot use the image processor"):
        open_checkpoint(str(folder))


def test_a_job_knows_a_model_by_its_tower_too(folder, vision_model):
    def facts(model):
        with in_process(model) as server:
            return server.model.fingerprint()

    before = facts(vision_model)
    assert before.refusal(facts(folder)) is None
    tensors = load_file(folder / "model.safetensors")
    tensors["model.connector.modality_projection.proj.weight"] += 0.01
    save_file(tensors, folder / "model.safetensors")
    assert before.refusal(facts(folder)).endswith("differs in its vision tower's weights")


def test_inspect_describes_it_and_convert_refuses_to_lose_the_tower(vision_model, tmp_path):
    output = CliRunner().invoke(app, ["inspect", vision_model]).stdout
    assert "Hugging Face idefics3" in output
    assert "Images" in output
    assert read_config(vision_model)["hidden_size"] == 48
    with pytest.raises(StartupError, match="cannot write its vision tower"):
        CliRunner().invoke(app, ["convert", vision_model, str(tmp_path / "a.nemo")], catch_exceptions=False)
    assert not list(tmp_path.iterdir())


def test_images_reach_every_part_of_the_first_stage(vision_model, seeing):
    def logprobs(server, seed):
        reply = server.chat(user(*[noise(seed)] * seed, "the fox"), max_tokens=4, temperature=0, logprobs=True)
        return [token["logprob"] for token in reply["choices"][0]["logprobs"]["content"]]

    with serving(vision_model, Layout(tensor=2, pipeline=2)) as job:
        server = job.client()
        answers = [logprobs(server, seed) for seed in range(1, 6)]
        assert together(lambda seed: logprobs(server, seed), range(1, 6)) == answers
    torch.testing.assert_close(answers, [logprobs(seeing, seed) for seed in range(1, 6)], atol=1e-4, rtol=0)
