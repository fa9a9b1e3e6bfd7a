import pytest

from nemo_inference.settings import DType
from tests.support.crowds import replies_alone, replies_together, varied_requests
from tests.support.models import SMOL
from tests.support.servers import in_process, together


@pytest.mark.parametrize("dtype", [DType.FLOAT32, DType.BFLOAT16])
def test_64_threads_each_get_the_bytes_that_they_get_alone(tiny_model, dtype):
    requests = varied_requests(64, longest_prompt=600, most_tokens=80)
    with in_process(tiny_model, dtype=dtype, threads=1) as server:
        alone = replies_alone(server, requests)
    assert len(set(alone)) == 64
    for settings in {}, {"kv_cache_tokens": 704}, {"max_batch_size": 5, "threads": 3}:
        with in_process(tiny_model, dtype=dtype, batch_wait_ms=50, **settings) as server:
            assert replies_together(server, requests) == alone
            assert bool(server.engine.schedulers[0].preemptions) == ("kv_cache_tokens" in settings)


def test_the_default_model_is_batch_invariant_also_under_preemption(smol):
    requests = varied_requests(32, longest_prompt=40, most_tokens=16)
    alone = replies_alone(smol, requests)
    assert replies_together(smol, requests) == alone
    with in_process(SMOL, kv_cache_tokens=256, batch_wait_ms=500) as server:
        assert replies_together(server, requests) == alone
        assert server.engine.schedulers[0].preemptions


def test_openai_s_options_are_batch_invariant_under_preemption(tiny, tiny_model):
    options = [
        {"logprobs": True, "top_logprobs": 5, "n": 2},
        {"response_format": {"type": "json_object"}},
        {"guided_regex": "[a-z ]{70}", "logprobs": True},
        {"frequency_penalty": 1, "logit_bias": {"70": 5}, "stop": ["ee", "!"]},
    ]
    bodies = [options[seed % 4] | {"seed": seed, "max_tokens": 60} for seed in range(32)]
    with in_process(tiny_model, kv_cache_tokens=256, batch_wait_ms=50) as server:
        crowded = together(lambda body: server.chat("the fox", **body)["choices"], bodies)
        assert server.engine.schedulers[0].preemptions
    assert crowded == [tiny.chat("the fox", **body)["choices"] for body in bodies]


def test_streams_in_company_equal_plain_replies_alone(tiny):
    bodies = [{"seed": seed, "max_tokens": 20 + seed, "min_p": seed / 200, "top_p": 0.9} for seed in range(32)]
    streams = together(lambda body: tiny.stream("the fox", **body), bodies)
    texts = ["".join(event["choices"][0]["text"] for event in events) for events in streams]
    assert texts == [tiny.complete("the fox", **body)["choices"][0]["text"] for body in bodies]
