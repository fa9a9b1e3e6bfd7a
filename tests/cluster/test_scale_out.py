"""One server with two replicas and two HTTP workers, of a hybrid model. The tests take turns to break it."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPConnection
from pathlib import Path

import pytest

from nemo_inference.parallel import Layout
from tests.support.batches import batch_file, bodies, choices, ended, live_choices, submit
from tests.support.families import ALL
from tests.support.jobs import SMALL, as_srun, flags, job
from tests.support.models import save_tiny
from tests.support.processes import processes_of
from tests.support.servers import in_process, read_reply, strict_json, until

ROUTE = "/v1/completions"
LONG = {"prompt": list(range(10, 90)), "max_tokens": 300, "logprobs": 1, "seed": 10**30, "echo": True}
VARIED = [
    LONG | {"ignore_eos": True, "n": 2, "frequency_penalty": 0.5, "logit_bias": {"9": 1}},
    LONG | {"guided_regex": "[a-f]{200}", "n": 2},
    LONG | {"ignore_eos": True, "stop": "never this", "bad_words": ["a"], "n": 2},
]


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("hybrid"), **ALL["nemotron_3"])


@pytest.fixture(scope="module")
def alone(hybrid):
    with in_process(hybrid, threads=1) as server:
        server.answers = [scores(server.ok("POST", ROUTE, body).json["choices"]) for body in VARIED]
        yield server


@pytest.fixture(scope="module")
def running(hybrid):
    options = "--data-parallel", 2, "--rank-timeout", 5, "--max-per-client", 16, "--admin-key", "admin"
    with job([{}], "serve", hybrid, *SMALL, *options) as running:
        running.client()
        yield running


@pytest.fixture
def server(running):
    client = running.client()
    yield client
    until(lambda: running.log().count("starting it again") == running.log().count(" is back"))


def pid(running, name, rank=0):
    return next(pid for pid, its in processes_of(running.ranks[rank].pid).items() if its == f"nemo-{name}")


def scores(choices):
    found = {}
    for choice in choices:
        text, logprobs = found.get(choice["index"], ("", []))
        found[choice["index"]] = text + choice["text"], logprobs + choice["logprobs"]["token_logprobs"]
    return found


def begun(server, body):
    """A stream of which each choice has had an event, and what has been read of it."""
    response, lines = server.send("POST", ROUTE, body | {"stream": True}).getresponse(), []
    while not all(any(b'"index":%d' % index in line for line in lines) for index in range(body["n"])):
        lines.append(response.readline())
    return response, b"".join(lines)


def rest_of(response, start):
    *events, done = (start + response.read()).decode().split("\n\n")[:-1]
    assert done == "data: [DONE]"
    return scores(choice for event in events for choice in strict_json(event.removeprefix("data: "))["choices"])


def freeze(pid):
    """A thread runs on for a moment after the signal, and could still accept a connection."""
    os.kill(pid, signal.SIGSTOP)
    until(lambda: all("State:\tT" in it.read_text() for it in Path(f"/proc/{pid}/task").glob("*/status")))


def at_each_worker(running, server):
    """A connection to each, made while the other is stopped."""
    connections = []
    for other in pid(running, "worker-1"), pid(running, "worker-0"):
        freeze(other)
        connections.append(connection := server.send("GET", "/v1/models"))
        connection.getresponse().read()
        os.kill(other, signal.SIGCONT)
    return connections


def over(connection: HTTPConnection, method, path, body=None):
    connection.request(method, path, body and json.dumps(body), {"Authorization": "Bearer admin"})
    response = connection.getresponse()
    return response.status, json.loads(response.read())


@pytest.mark.parametrize(("victim", "harm"), [("rank-0", signal.SIGKILL), ("rank-1", signal.SIGSTOP)])
def test_streams_go_on_with_the_same_bits_and_the_replica_comes_back(running, server, alone, victim, harm):
    before, target = server.stats()["retries_total"], pid(running, victim)
    with ThreadPoolExecutor() as pool:
        streams = list(pool.map(lambda body: begun(server, body), VARIED))
    os.kill(target, harm)
    assert server.complete([5], max_tokens=1, n=4)["usage"]["completion_tokens"] == 4
    assert [rest_of(*stream) for stream in streams] == alone.answers
    until(lambda: server.stats()["num_replicas_serving"] == 2 and pid(running, victim) != target)
    assert server.stats()["retries_total"] > before


def test_limits_counts_and_stored_responses_are_the_whole_job_s_and_outlive_a_worker(running, server):
    first, second = at_each_worker(running, server)
    _, response = over(first, "POST", "/v1/responses", {"input": "a", "max_output_tokens": 16})
    assert over(second, "GET", f"/v1/responses/{response['id']}") == (200, response)
    assert over(second, "GET", "/v1/responses/none")[0] == 404
    first.request("POST", ROUTE, json.dumps({"prompt": [5], "max_tokens": 600, "ignore_eos": True, "n": 16}))
    until(lambda: server.stats()["num_requests_running"] == 16)
    status, refusal = over(second, "POST", ROUTE, {"prompt": [5]})
    assert (status, refusal["error"]["code"]) == (429, "client_limit")
    made = server.stats()["generation_tokens_total"]
    os.kill(pid(running, "worker-0"), signal.SIGKILL)
    with pytest.raises(ConnectionError):
        first.getresponse()
    until(lambda: "HTTP worker 0 is back" in running.log() and not server.stats()["num_requests_running"])
    assert over(second, "POST", ROUTE, {"prompt": [5]})[0] == 200
    assert server.stats()["generation_tokens_total"] > made
    assert server.ok("GET", f"/v1/responses/{response['id']}").json == response
    assert b'route="/v1/responses/<id>",status="404"} 1.0' in server.ok("GET", "/metrics").data


def test_every_kind_of_query_crosses_to_a_replica_and_back(server, alone):
    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}
    chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 6, "seed": 1, "stream": None}
    nemo = {"sentences": ["a b"], "tokens_to_generate": 3, "random_seed": 1, "end_strings": ["b c"], "top_k": 2}
    for route, body, key in [
        ("/v1/chat/completions", chat | {"tools": [tool], "tool_choice": "required", "max_tokens": 2}, "usage"),
        ("/v1/chat/completions", chat | {"response_format": {"type": "json_object"}, "logprobs": True}, "choices"),
        (ROUTE, {"prompt": "a", "seed": -1, "allowed_token_ids": [7, 8], "prompt_logprobs": 2}, "choices"),
        ("/generate", nemo | {"all_probs": True, "min_tokens_to_generate": 2}, "full_logprob"),
    ]:
        ours, theirs = (it.request("POST", route, body) for it in (server, alone))
        assert (ours.status, ours.json.get(key)) == (200, theirs.json[key]), ours.data


def test_the_batch_api_works_through_any_worker(server, alone):
    batch = ended(api := server.openai(), submit(api, batch_file(asked := bodies(6))))
    assert choices(api, batch) == live_choices(alone, asked, batch.seed)
    assert server.request("GET", "/v1/files/none").json["error"]["code"] == "not_found"


def test_under_srun_the_others_carry_on_until_no_replica_is_left(model):
    line = ["serve", model, *SMALL, *flags(Layout(pipeline=2, data=2)), "--http-workers", 1]
    body = LONG | {"ignore_eos": True, "n": 2}
    with job(as_srun(4, nodes=2), *line) as ranks:
        whole = scores((server := ranks.client()).ok("POST", ROUTE, body).json["choices"])
        stream = begun(server, body)
        ranks.ranks[1].kill()
        assert rest_of(*stream) == whole
        until(lambda: "replica 0 is lost" in ranks.log() and "the others carry on" in ranks.log())
        caller = server.send("POST", ROUTE, body | {"max_tokens": 100_000})
        until(lambda: server.stats()["num_requests_running"] == 2)
        with suppress(ProcessLookupError):
            ranks.ranks[3].kill()
        assert read_reply(caller).status == 503
        assert ranks.codes() == [1, -signal.SIGKILL, 1, -signal.SIGKILL]
        assert "ending the job: replica 1 is lost" in ranks.log()
