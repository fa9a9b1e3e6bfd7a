"""Models whose cache is more than every token's keys and values: recurrent states, and sliding windows."""

import random
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from nemo_inference.architecture import AttentionSpec, LayerSpec
from nemo_inference.checkpoints import names
from nemo_inference.checkpoints.formats import open_checkpoint
from nemo_inference.checkpoints.quantization import quantize, stored_forms
from nemo_inference.checkpoints.random_weights import SHAPES
from nemo_inference.cli.main import app
from nemo_inference.errors import StartupError
from nemo_inference.model.cache_groups import cache_groups
from nemo_inference.runner.memory import CacheSize, cache_size
from nemo_inference.settings import Quantize, Settings
from nemo_inference.storage.quantized import plain
from tests.support.backends import fastest_cpu_kernels
from tests.support.crowds import replies_alone, replies_together, varied_requests
from tests.support.families import ALL
from tests.support.models import edit_json, save_tiny, tiny_config
from tests.support.servers import in_process
from tests.support.shapes import Held, all_logits, build, random_architecture, random_checkpoint, random_prompts

OPENING = list(range(10, 110))


@pytest.fixture(scope="module", params=["nemotron_3", "qwen3_5", "gemma4"])
def folder(request, tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("hybrid"), **ALL[request.param])


def test_a_reply_has_the_same_bytes_alone_in_a_crowd_and_after_preemption(folder):
    requests = [it | {"tokens_to_generate": 70, "min_tokens_to_generate": 70} for it in varied_requests(12, 300, 70)]
    with in_process(folder, threads=1, prefix_cache=False) as server:
        alone = replies_alone(server, requests)
    with in_process(folder, kv_cache_tokens=384, batch_wait_ms=50) as server:
        assert replies_together(server, requests) == alone
        assert server.engine.schedulers[0].preemptions


def test_the_next_turn_hits_the_prefix_cache_and_a_scored_rollout_equals_the_sampled_one(folder):
    options = {"max_tokens": 40, "min_tokens": 40, "seed": 1, "logprobs": 0}
    with in_process(folder) as server:
        rollout = server.generate(
            OPENING, tokens_to_generate=40, min_tokens_to_generate=40, compute_logprob=True, random_seed=0
        )
        [ids], [sampled] = rollout["token_ids"], rollout["logprob"]
        warm = server.complete([*ids, 5], **options)
        assert server.generate(ids, tokens_to_generate=1, compute_logprob=True)["logprob"][0][:-1] == sampled
        assert server.stats()["engine"]["speculation"] != server.frontend.architecture.is_recurrent
    with in_process(folder, prefix_cache=False) as server:
        assert server.complete([*ids, 5], **options)["choices"] == warm["choices"]
    assert warm["usage"]["prompt_tokens_details"]["cached_tokens"] == 128


@pytest.mark.parametrize("name", ["nemotron_3", "qwen3_next", "qwen3_5"])
def test_a_hybrid_in_fp8_stays_quantised_though_its_smallest_projections_are_not(name, tmp_path):
    folder = Path(save_tiny(tmp_path, **ALL[name]))
    tensors, twin = load_file(folder / "model.safetensors"), open_checkpoint(str(folder))
    for key in [key for key in tensors if re.search(r"(_proj|_qkvz?|_z)\.weight$", key)]:
        tensors[key + "_scale_inv"] = scales = tensors[key].abs().amax(1, keepdim=True) / 448
        tensors[key] = (tensors[key] / scales).to(torch.float8_e4m3fn)
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8"})
    checkpoint = open_checkpoint(str(folder))
    quantized = {slot.module for slot, _ in stored_forms(checkpoint)}
    assert quantized >= {names.RECURRENT_IN, names.RECURRENT_OUT, names.QKV}
    assert names.RECURRENT_RATES not in quantized
    twin = replace(twin, tensors={key: Held(plain(it.read())) for key, it in checkpoint.tensors.items()})
    ours, expected = (build(fastest_cpu_kernels(), it) for it in (checkpoint, twin))
    torch.testing.assert_close(
        logits := all_logits(ours, [OPENING]), all_logits(expected, [OPENING]), atol=1e-3, rtol=0
    )
    assert torch.equal(logits[0], all_logits(ours, [OPENING], random.Random(0))[0])


@pytest.mark.parametrize("choice", [Quantize.INT8, Quantize.INT4])
@pytest.mark.parametrize("seed", [24, 25])
def test_a_rounded_hybrid_s_bits_depend_on_no_chunk_or_company(choice, seed):
    shape = random_architecture(seed)
    model, prompts = (
        build(fastest_cpu_kernels(), quantize(random_checkpoint(shape), choice)),
        random_prompts(shape, [70, 9]),
    )
    assert all(map(torch.equal, all_logits(model, prompts), all_logits(model, prompts, random.Random(0))))


@pytest.mark.parametrize(
    ("windows", "groups"),
    [
        ([0] * 32, (0,)),
        ([4096] * 32, (4096,)),
        ([10**6] * 32, (0,)),  # a window that no sequence fills
        ([128, 0] * 12, (0, 128)),
        (([512] * 5 + [0]) * 5, (0, *[512] * 5)),
        ([0] * 27 + [9], (*[0] * 7, 9)),
    ],
)
def test_cache_groups_have_one_window_each_and_about_as_many_layers(windows, groups):
    layers = tuple(LayerSpec(AttentionSpec(1, 1, 8, window=window), None) for window in windows)
    found = cache_groups(replace(SHAPES["tiny"], layers=layers))
    assert found.windows == groups
    assert all(groups[found.of_layer[index]] == window % 10**6 for index, window in enumerate(windows))


def test_states_take_up_to_half_of_the_cache_s_memory():
    shape, unit = random_architecture(24), CacheSize(blocks=10, states=100)
    assert cache_size(Settings(), shape, unit, 10_000, 20_000) == (500, 50)
    assert cache_size(Settings(max_batch_size=2), shape, unit, 10_000, 20_000) == (2 * 7, 12)
    with pytest.raises(StartupError, match="the states of 3 sequences need"):
        cache_size(Settings(), shape, unit, 100, 200)


def test_inspect_counts_a_state(tmp_path):
    tiny_config(**ALL["nemotron_h"], dtype=torch.float32).save_pretrained(tmp_path)
    text = CliRunner().invoke(app, ["inspect", str(tmp_path)], env={"COLUMNS": "200"}).output
    assert "Mamba-2, 8 heads in 4 groups, states of 6 x 10 (in 2 of the layers)" in text
    assert f"{2 * 4 * (3 * (80 + 2 * 24) + 8 * 6 * 10) / 1024:.1f} KiB" in text
