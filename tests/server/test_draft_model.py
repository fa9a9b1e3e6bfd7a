"""`--draft-model`, on real kernels."""

import json
import shutil
from dataclasses import replace
from functools import partial

import pytest

from nemo_inference.architecture import LayerSpec, RecurrenceSpec
from nemo_inference.checkpoints.random_weights import SHAPES
from nemo_inference.errors import StartupError
from nemo_inference.frontend.model import LoadedModel
from nemo_inference.runner import loading
from nemo_inference.settings import KernelChoice, Settings
from tests.support.drafts import free_drafts
from tests.support.models import edit_json, save_tiny, sentencepiece_tokenizer
from tests.support.servers import in_process, together

OPTIONS = [
    {"temperature": 0},
    {"temperature": 0.8, "top_p": 0.95},
    {"temperature": 0.8, "n": 2, "frequency_penalty": 0.5, "repetition_penalty": 1.1, "logit_bias": {"5": 2}},
    {"temperature": 0, "echo": True, "stop_token_ids": [7], "min_tokens": 30},
]
BODIES = [
    {"prompt": list(range(3 + n, 50)), "seed": n, "max_tokens": 60, "logprobs": 2} | it for n, it in enumerate(OPTIONS)
]


def test_a_draft_model_changes_no_bit_and_draws_as_the_model_does(tiny, tiny_model):
    def ask(server, body):
        return server.complete(**body, ignore_eos=True)["choices"]

    expected = [ask(tiny, body) for body in BODIES]
    with free_drafts() as timed, in_process(tiny_model, timed, draft_model=tiny_model) as server:
        for body, choices in zip(BODIES, expected, strict=True):
            before = server.stats()["spec_decode_num_accepted_tokens_total"]
            assert ask(server, body) == choices
            assert server.stats()["spec_decode_num_accepted_tokens_total"] - before > 15 * len(choices)
        assert together(partial(ask, server), BODIES) == expected


def test_the_draft_models_weights_and_cache_come_out_of_the_memory_for_the_cache(tiny_model, monkeypatch):
    monkeypatch.setattr(loading, "usable_memory", lambda: 40 << 20)
    alone, drafted = (LoadedModel(Settings(tiny_model, draft_model=it)).runner for it in (None, tiny_model))
    lost = (alone.replicas[0].cache_blocks - drafted.replicas[0].cache_blocks) * alone.stage.model.kernels.block_bytes
    assert drafted.stage.draft_model.bytes > 1 << 20
    assert lost == pytest.approx(drafted.stage.draft_model.bytes / 4, rel=0.05)


def test_a_draft_model_that_cannot_work_is_refused_with_the_cause(tiny_model, tmp_path):
    def refusal(draft, **settings):
        with pytest.raises(StartupError, match="--draft-model") as caught:
            LoadedModel(Settings(tiny_model, draft_model=str(draft), **settings))
        return str(caught.value)

    larger = save_tiny(tmp_path / "larger", tokenizer=sentencepiece_tokenizer())
    assert "another vocabulary" in refusal(larger)
    assert "it has 341 tokens, not 311" in refusal(larger)
    path = shutil.copytree(tiny_model, tmp_path / "swapped") / "tokenizer.json"
    model = json.loads(path.read_text())["model"]
    model["vocab"] |= {"a": model["vocab"]["b"], "b": model["vocab"]["a"]}
    edit_json(path, model=model)
    assert "is 'b', not 'a'" in refusal(path.parent)
    assert "there is no file or folder" in refusal(tmp_path / "missing")
    assert "--no-speculation" in refusal(tiny_model, speculation=False)
    assert "--data-parallel only in `serve`" in refusal(tiny_model, data_parallel=2)
    assert "torch back end" in refusal(tiny_model, kernels=KernelChoice.TORCH)


def test_recurrent_layers_are_refused_in_either_model(monkeypatch):
    dense = SHAPES["tiny"]
    layer = LayerSpec(None, None, recurrence=RecurrenceSpec("gated_delta", 2, 1, 8, 8, 4))
    monkeypatch.setitem(SHAPES, "hybrid", replace(dense, layers=(*dense.layers, layer)))
    for model, draft in ("tiny", "hybrid"), ("hybrid", "tiny"):
        with pytest.raises(StartupError, match="since hybrid has recurrent layers"):
            LoadedModel(Settings(model, draft_model=draft, random_weights=True))
