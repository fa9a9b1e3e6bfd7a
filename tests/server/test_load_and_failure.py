import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from nemo_inference.errors import FatalError
from nemo_inference.server.nemo import routes as nemo_api
from tests.support.runners import Gate
from tests.support.servers import in_process, read_reply, together

STREAM = {"prompt": [5], "max_tokens": 600, "ignore_eos": True, "stream": True}


def test_1100_callers_share_one_step_and_the_next_is_refused(tiny_model):
    with in_process(tiny_model, Gate, max_batch_size=1100, max_queue=0, batch_wait_ms=60_000) as server:
        body = {"prompt": [5], "max_tokens": 1}
        connections = [server.send("POST", "/v1/completions", body) for _ in range(1100)]
        assert len(server.runner.held()) == 1100
        assert server.request("GET", "/health").status == 200
        refused = server.request("POST", "/v1/completions", body)
        assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
        server.runner.open()
        assert {read_reply(connection).status for connection in connections} == {200}


@pytest.mark.parametrize(
    ("error", "status", "health"), [(RuntimeError("secret"), 500, 200), (FatalError("secret"), 503, 503)]
)
def test_a_failed_step_answers_plain_and_streaming_callers(tiny_model, error, status, health):
    with in_process(tiny_model, Gate, max_batch_size=2, batch_wait_ms=60_000) as server:
        connections = (
            server.send("PUT", "/generate", {"sentences": ["a"]}),
            server.send("POST", "/v1/completions", STREAM),
        )
        server.runner.held()
        server.runner.release()
        server.runner.held()
        server.runner.open(error)
        plain, stream = map(read_reply, connections)
        assert plain.status == status
        assert stream.events[-1] == plain.json
        assert b"secret" not in plain.data
        assert server.request("GET", "/health").status == health


@pytest.mark.parametrize("stream", [True, False])
def test_work_stops_when_its_caller_leaves(tiny_model, stream):
    with in_process(tiny_model, Gate, max_batch_size=1, max_queue=1) as server:
        leaver = server.send("POST", "/v1/completions", STREAM | {"stream": stream})
        [row] = server.runner.held()
        leaver.close()
        waiter = server.send("POST", "/v1/completions", {"prompt": [6], "max_tokens": 1})
        server.runner.release()
        while server.runner.held()[0].ticket == row.ticket:
            server.ok("GET", "/health")  # a turn for the server's threads
            server.runner.release()
        assert len(row.tokens) < 300
        server.runner.open()
        assert read_reply(waiter).status == 200


def test_callers_share_one_allowance_for_all_probs(tiny_model, monkeypatch):
    monkeypatch.setattr(nemo_api, "MAX_FULL_LOGPROBS", 311)  # one position; the server then holds four
    body = {"sentences": [[5]], "tokens_to_generate": 1, "all_probs": True}
    with in_process(tiny_model, Gate, max_batch_size=4, batch_wait_ms=60_000) as server:
        for error, status in (RuntimeError(), 500), (None, 200):  # a failure gives its share back too
            connections = [server.send("PUT", "/generate", body) for _ in range(4)]
            server.runner.held()
            assert server.request("PUT", "/generate", body).status == 429
            server.runner.release(error)
            assert {read_reply(connection).status for connection in connections} == {status}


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
