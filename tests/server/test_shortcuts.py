"""The prefix cache, speculation and int8, on real models."""

import difflib
import heapq
import math
import random
from statistics import fmean

import pytest
from safetensors.torch import load_file, save_file

from nemo_inference.errors import NotFiniteError
from nemo_inference.query import Query, Sampling
from nemo_inference.server.policy import Policy
from nemo_inference.settings import DType, Quantize
from tests.support.models import SMOL, save_tiny
from tests.support.servers import in_process, together

TEXT = random.Random(0).choices(range(3, 300), k=200)
PLAIN = {"prefix_cache": False, "speculation": False}


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def looping_bodies():
    """With few tokens to choose from, a random model often repeats itself."""
    rng = random.Random(0)
    options = [
        {"temperature": 0},
        {"temperature": 0.3, "n": 2},
        {"temperature": 0.3, "frequency_penalty": 0.02, "repetition_penalty": 1.01},
        {"temperature": 0, "echo": True},
        {"temperature": 0.3, "stop_token_ids": [7], "min_tokens": 30},
    ]
    common = {"max_tokens": 70, "logprobs": 2, "logit_bias": {"5": 30, "6": 29.7, "7": 29.4}}
    return [
        {"prompt": [*TEXT[: rng.randint(20, 200)], seed + 3], "seed": seed} | common | options[seed % 5]
        for seed in range(15)
    ]


@pytest.mark.parametrize("kind", [{"dtype": DType.FLOAT32}, {"dtype": DType.BFLOAT16}, {"quantize": Quantize.INT8}])
def test_prefix_hits_and_draft_tokens_change_no_bit(tiny_model, kind):
    bodies = looping_bodies()
    with in_process(tiny_model, **kind, **PLAIN) as server:
        expected = [server.complete(**body)["choices"] for body in bodies]
        assert server.stats()["prefix_cache_hits_total"] == server.stats()["spec_decode_num_draft_tokens_total"] == 0
    with in_process(tiny_model, **kind, kv_cache_tokens=512) as server:
        assert together(lambda body: server.complete(**body)["choices"], bodies) == expected
        assert [server.complete(**body)["choices"] for body in bodies] == expected
        stats = server.stats()
    assert stats["prefix_cache_hits_total"] > 500
    assert 100 < stats["spec_decode_num_accepted_tokens_total"] < stats["spec_decode_num_draft_tokens_total"]


def test_usage_counts_what_earlier_requests_with_the_same_key_left(tiny_model):
    def ask(key, **fields):
        body = {"prompt": TEXT[:100], "max_tokens": 1, **fields}
        return cached(server.request("POST", "/v1/completions", body, Authorization=f"Bearer {key}").json)

    with in_process(tiny_model, policy=Policy(("a", "b"))) as server:
        assert [ask("a", n=3), ask("a", n=3), ask("b"), ask("b", echo=True, logprobs=0), ask("b")] == [0, 96, 0, 0, 96]
        assert server.engine.buffer.counts().cached_tokens == 6 * 96


def test_a_prompt_that_is_not_finite_does_not_spoil_those_that_share_its_beginning(tmp_path):
    folder, bad = save_tiny(tmp_path, num_key_value_heads=4), 301  # six tokens to a tile of attention
    weights = load_file(tmp_path / "model.safetensors")
    weights["model.embed_tokens.weight"][bad] = math.nan
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    queries = [Query([*TEXT[:33], last], 3, Sampling(temperature=0)) for last in (bad, 5, 6)]
    with in_process(folder, batch_wait_ms=200) as server:
        spoilt, *calls = [server.engine.buffer.put([query]) for query in queries]
        with pytest.raises(NotFiniteError):
            spoilt.results()
        answers = [[output.token for output in call.results()[0]] for call in calls]
        assert server.stats()["retries_total"]
        assert answers == [[it.token for it in outputs] for outputs in server.engine.buffer.put(queries[1:]).results()]


def test_an_answer_that_repeats_its_prompt_takes_few_steps(smol):
    passage = "Nine otters crossed the frozen canal at dawn, and not one of them looked back at the mill. "
    before = smol.stats()["batch_size"]["count"]
    reply = smol.complete(3 * passage + "Nine", max_tokens=60, temperature=0)
    assert (3 * passage + passage).startswith("Nine" + reply["choices"][0]["text"])
    assert smol.stats()["batch_size"]["count"] - before < 10


def test_int8_costs_at_most_2_percent_in_perplexity(smol):
    """`-s` shows the figures."""

    def perplexity(server):
        choices = server.complete([heapq.__about__, difflib.Differ.__doc__], max_tokens=0, echo=True, logprobs=0)[
            "choices"
        ]
        return math.exp(-fmean(score for choice in choices for score in choice["logprobs"]["token_logprobs"][1:]))

    with in_process(SMOL, quantize=Quantize.INT8) as server:
        rounded, exact = perplexity(server), perplexity(smol)
    print(f"perplexity: {exact:.3f} in bfloat16, {rounded:.3f} in int8")
    assert rounded != exact
    assert rounded < 1.02 * exact
