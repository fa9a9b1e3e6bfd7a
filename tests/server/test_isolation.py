"""One query's fault is no other's."""

import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from nemo_inference.errors import FatalError
from tests.support.crowds import replies_alone, replies_together, varied_requests
from tests.support.runners import Faulty, Gate
from tests.support.servers import in_process, read_reply, together

REQUESTS = varied_requests(12, longest_prompt=200, most_tokens=16)
POISON = {"sentences": [[1, 1, 1]], "tokens_to_generate": 9, "min_tokens_to_generate": 9}


@pytest.mark.parametrize("kind", [RuntimeError, MemoryError])
def test_only_the_query_that_fails_a_step_gets_an_error_and_the_others_keep_their_bits(tiny, tiny_model, kind):
    def fault(step):
        return any(row.query.prompt == [1, 1, 1] and row.stop > 5 for row in step) and kind("secret in /some/path")

    with in_process(tiny_model, partial(Faulty, fault=fault), max_batch_size=13, batch_wait_ms=60_000) as server:
        bad, *others = together(lambda body: server.request("PUT", "/generate", body), [POISON, *REQUESTS])
        assert [reply.data for reply in others] == replies_alone(tiny, REQUESTS)
        assert (bad.status, bad.json["error"]["code"], b"secret" in bad.data) == (500, "step_failed", False)
        assert server.stats()["retries_total"] >= 13
        assert server.ok("GET", "/health")


def test_running_out_of_memory_shrinks_the_step_and_changes_no_bit(tiny, tiny_model, caplog):
    with in_process(tiny_model, batch_wait_ms=50) as server:
        stage = server.runner._stage

        def forward(batch, images, real=stage.forward):
            return real(batch, images) if len(batch.tokens) <= 7 else torch.empty(1 << 60, dtype=torch.uint8)

        stage.forward = forward
        assert replies_together(server, REQUESTS) == replies_alone(tiny, REQUESTS)
    assert "out of memory in a step of " in caplog.text


def test_a_model_that_fails_on_every_query_stops_the_engine(tiny_model):
    with in_process(tiny_model, partial(Faulty, fault=lambda _: RuntimeError())) as server:
        assert server.request("PUT", "/generate", POISON).status == 503
        assert server.engine.failed


def test_a_fatal_error_answers_plain_and_streaming_callers(tiny_model):
    with in_process(tiny_model, Gate, max_batch_size=2, batch_wait_ms=60_000) as server:
        streamed = {"prompt": [5], "ignore_eos": True, "stream": True}
        callers = server.send("PUT", "/generate", POISON), server.send("POST", "/v1/completions", streamed)
        server.runner.held()
        server.runner.release()
        server.runner.held()
        server.runner.open(FatalError("secret"))
        plain, stream = map(read_reply, callers)
        assert (plain.status, stream.events[-1], b"secret" in plain.data) == (503, plain.json, False)
        assert server.request("GET", "/health").status == 503


def test_logits_that_are_not_finite_fail_their_own_query_alone(tiny, tiny_model, tmp_path):
    file = shutil.copytree(tiny_model, tmp_path / "model") / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(file).items()}
    weights["model.embed_tokens.weight"][0] = torch.nan
    save_file(weights, file)
    good = {"sentences": [[5, 6]], "greedy": True, "compute_logprob": True, "tokens_to_generate": 8}
    with in_process(file.parent, max_batch_size=2, batch_wait_ms=1000) as server:
        for _ in range(2):  # the second time, in blocks that hold NaN
            bad, other = together(
                lambda body: server.request("PUT", "/generate", body), [good | {"sentences": [[0] * 30]}, good]
            )
            assert (bad.status, bad.json["error"]["code"]) == (500, "step_failed")
            assert other.data == tiny.ok("PUT", "/generate", good).data
