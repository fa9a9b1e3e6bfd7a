"""Overload and fairness."""

import json
import socket
import threading
import time
from http.client import IncompleteRead
from socket import SO_RCVBUF, SOL_SOCKET

import pytest

from nemo_inference.protocols.nemo import generation as nemo_api
from nemo_inference.server import connections, unread
from nemo_inference.server.listener import Listener
from nemo_inference.server.policy import Policy
from tests.support.runners import Gate
from tests.support.servers import PATIENCE, ServerClient, in_process, read_reply, until

SHORT = {"prompt": [6], "max_tokens": 1}
LONG = {"prompt": [5], "max_tokens": 600, "ignore_eos": True}


def post(server, body, **headers):
    return server.send("POST", "/v1/completions", body, **headers)


def await_queries(server, count):
    until(lambda: len(server.engine.buffer) == count)


def test_1100_callers_share_one_step_the_next_is_refused_and_the_monitors_answer(tiny_model):
    with in_process(tiny_model, Gate, max_batch_size=1100, max_queue=0, batch_wait_ms=60_000) as server:
        callers = [post(server, SHORT) for _ in range(1100)]
        assert len(server.runner.held()) == 1100
        flood = [post(server, SHORT | {"stream": n % 2 == 0}) for n in range(300)]
        assert [server.request("GET", path).status for path in ("/health", "/metrics")] == [200, 200]
        assert {(reply.status, reply.headers["Retry-After"]) for reply in map(read_reply, flood)} == {(429, "1")}
        until(lambda: server.stats()["refusals_total"] == {"queue_full": 300})
        server.runner.open()
        assert {read_reply(caller).status for caller in callers} == {200}


@pytest.mark.parametrize(
    ("keys", "mine", "theirs"),
    [
        (("one", "two"), ({"user": "a"}, {"Authorization": "Bearer one"}), ({}, {"Authorization": "Bearer two"})),
        ((), ({"user": "a"}, {}), ({"user": "b"}, {})),
        ((), ({}, {}), ({"user": "127.0.0.1"}, {})),
    ],
    ids=["key", "user", "address"],
)
def test_a_client_s_limit_binds_it_alone(tiny_model, keys, mine, theirs):
    with in_process(tiny_model, Gate, Policy(api_key=keys, max_per_client=3)) as server:
        first = post(server, SHORT | mine[0] | {"n": 2}, **mine[1])
        await_queries(server, 2)
        again = mine[0] | ({"user": "b"} if keys else {})  # a key counts, whatever its user
        refused, never = (read_reply(post(server, SHORT | again | {"n": n}, **mine[1])) for n in (2, 4))
        assert (refused.status, refused.json["error"]["code"], never.status) == (429, "client_limit", 400)
        assert "--max-per-client" in never.json["error"]["message"]
        other = post(server, SHORT | theirs[0] | {"n": 3}, **theirs[1])
        await_queries(server, 5)
        server.runner.open()
        assert [read_reply(caller).status for caller in (first, other)] == [200, 200]


@pytest.mark.parametrize("user", ["big", "small"])
def test_a_short_request_passes_a_list_of_a_thousand_prompts(tiny, tiny_model, user):
    with in_process(tiny_model, Gate, max_batch_size=8, max_queue=1000) as server:
        big = post(server, LONG | {"prompt": [[5] * 90] * 1000, "user": "big"})
        server.runner.held()
        assert server.stats()["num_requests_running"] == 8
        short = post(server, SHORT | {"user": user, "seed": 1})
        await_queries(server, 1001)
        server.runner.release()
        assert [6] in [row.tokens for row in server.runner.held()]
        server.runner.release()
        assert read_reply(short).json["choices"] == tiny.complete(seed=1, **SHORT)["choices"]
        big.close()
        server.runner.open()


@pytest.mark.parametrize(("server_wide", "asked"), [(0.2, None), (0.2, 1000), (1000, 0.2), (None, 0.2)])
def test_a_timeout_covers_the_queue_and_a_step_that_is_stuck(tiny_model, server_wide, asked):
    with in_process(tiny_model, Gate, Policy(request_timeout=server_wide), max_batch_size=1) as server:
        callers = [
            post(server, LONG | {"timeout": asked}),
            post(server, LONG | {"timeout": asked, "stream": True}),
            server.send("PUT", "/generate", {"sentences": ["a"], "timeout": asked}),
            server.send("PUT", "/api", {"prompts": ["a"], "timeout": asked}),
        ]
        assert [read_reply(caller).status for caller in callers] == [504] * 4
        assert not len(server.engine.buffer)
        server.runner.open()


def test_a_list_is_tokenised_no_further_once_its_time_has_run_out(tiny, monkeypatch):
    texts = []
    monkeypatch.setattr(tiny.frontend.tokenizer, "encode", lambda text, _: texts.append(text) or time.sleep(0.2) or [5])
    assert read_reply(post(tiny, {"prompt": ["a"] * 5, "timeout": 0.2})).status == 504
    assert len(texts) <= 1


def test_a_stream_that_runs_out_of_time_keeps_its_tokens_and_ends_with_the_error(tiny_model):
    with in_process(tiny_model, Gate) as server:
        server.runner.release()
        first, last = server.stream(timeout=1, **LONG)
        assert (len(first["choices"]), last["error"]["code"]) == (1, "deadline_exceeded")
        server.runner.open()


@pytest.mark.parametrize("stream", [True, False])
def test_work_stops_when_its_caller_leaves_the_batch_or_the_queue(tiny_model, stream):
    with in_process(tiny_model, Gate, max_batch_size=1) as server:
        running = post(server, LONG | {"stream": stream})
        [row] = server.runner.held()
        queued = post(server, LONG | {"stream": stream})
        await_queries(server, 2)
        calls = [slot.call for slot in server.engine.buffer._slots.values()]
        for caller in running, queued:
            caller.close()
        until(lambda: all(call.caller.has_left() for call in calls))
        server.runner.open()
        await_queries(server, 0)
        assert (len(row.tokens), server.stats()["batch_size"]["count"]) == (2, 1)


def test_work_stops_when_a_caller_with_pipelined_requests_leaves(tiny_model):
    body = json.dumps(LONG)
    with in_process(tiny_model, Gate) as server:
        with socket.create_connection(("127.0.0.1", server.port)) as caller:
            caller.sendall(f"POST /v1/completions HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode() * 3)
            server.runner.held()
            [slot] = server.engine.buffer._slots.values()
            assert not slot.call.caller.has_left()
        until(slot.call.caller.has_left)
        server.runner.open()
        await_queries(server, 0)
        assert slot.call.new_tokens == 1


def test_a_caller_that_reads_nothing_holds_up_nobody_and_is_dropped(tiny_model, monkeypatch):
    monkeypatch.setattr(connections, "IDLE_SECONDS", 1)
    with in_process(tiny_model) as server:
        stalled = server.send("PUT", "/generate", {"sentences": [[5] * 690] * 8, "all_probs": True})
        assert stalled.getresponse().status == 200  # 30 MB are to follow
        assert server.complete(**SHORT)
        until(lambda: 'route="/generate"' in server.ok("GET", "/metrics").data.decode())


def stall(server, key):
    """A stream of 7 MB, of which only the head is read."""
    body = {"prompt": [[5] * 690] * 3, "max_tokens": 1, "echo": True, "logprobs": 20, "stream": True, "n": 7}
    caller = post(server, body, Authorization=f"Bearer {key}")
    caller.sock.setsockopt(SOL_SOCKET, SO_RCVBUF, 1 << 17)  # below loopback's segment size, TCP would crawl
    response = caller.getresponse()
    assert response.status == 200
    until(lambda: not len(server.engine.buffer))
    return response


def test_unread_replies_count_against_their_client_and_the_oldest_is_dropped_for_its_bytes(tiny_model, monkeypatch):
    def status(key):
        return read_reply(post(server, SHORT, Authorization=f"Bearer {key}")).status

    shed, hang_up = [], connections.Connection.shed
    monkeypatch.setattr(unread, "MAX_UNREAD_BYTES", 1)
    monkeypatch.setattr(connections.Connection, "shed", lambda self: shed.append(hang_up(self)))
    with in_process(tiny_model, policy=Policy(api_key=("one", "two"), max_per_client=42)) as server:
        first = stall(server, "one")
        until(lambda: server.engine.buffer._admission.held("key 1") == 21)
        assert read_reply(post(server, SHORT | {"n": 22}, Authorization="Bearer one")).status == 429
        assert (status("one"), status("two")) == (200, 200)
        second = stall(server, "one")
        until(lambda: shed)
        with pytest.raises((IncompleteRead, ConnectionError)):
            first.read()
        assert second.read().endswith(b"data: [DONE]\n\n")
        until(lambda: not server.engine.buffer._admission.held("key 1"))


def test_a_streamed_reply_keeps_its_connection(tiny):
    connection = post(tiny, LONG | {"stream": True, "max_tokens": 9})
    opened = connection.sock
    assert connection.getresponse().read().endswith(b"data: [DONE]\n\n")
    connection.request("GET", "/health")
    assert (connection.getresponse().status, connection.sock) == (200, opened)


def test_an_overlong_list_is_refused_before_it_is_parsed(tiny):
    reply = read_reply(post(tiny, b'{"stop": [",]"], "prompt": [' + b"1," * 2_000_000 + b"never parsed"))
    assert (reply.status, reply.json["error"]["message"]) == (
        400,
        "body: it has a list of 2000001 items; the limit is 1048576",
    )


def test_idle_connections_make_way_for_callers_and_are_closed_in_time(tiny_model, monkeypatch):
    monkeypatch.setattr(connections, "MAX_IDLE_CONNECTIONS", 5)
    monkeypatch.setattr(connections, "IDLE_SECONDS", 2)
    with in_process(tiny_model, Gate, max_batch_size=1, max_queue=0) as server:
        working, start = post(server, SHORT), time.monotonic()
        server.runner.held()
        idle = [socket.create_connection(("127.0.0.1", server.port), PATIENCE) for _ in range(300)]
        assert server.ok("GET", "/health")
        assert [connection.recv(1) for connection in idle] == [b""] * 300
        assert time.monotonic() - start > 2
        server.runner.open()
        assert read_reply(working).status == 200


def test_callers_share_one_limit_for_all_probs(tiny_model, monkeypatch):
    monkeypatch.setattr(nemo_api, "MAX_FULL_LOGPROBS", 311)  # one position; the server then holds four
    body = {"sentences": [[5]], "tokens_to_generate": 1, "all_probs": True}
    with in_process(tiny_model, Gate, max_batch_size=4, batch_wait_ms=60_000) as server:
        for _ in range(5):  # a failure gives its share back too
            until(lambda: server.request("PUT", "/generate", body | {"timeout": 0.01}).status == 504)
        until(lambda: 'status="504"} 5.0' in server.ok("GET", "/metrics").data.decode())
        callers = [server.send("PUT", "/generate", body) for _ in range(4)]
        await_queries(server, 4)
        assert server.request("PUT", "/generate", body).status == 429
        server.runner.open()
        assert {read_reply(caller).status for caller in callers} == {200}


def test_one_caller_after_another_keeps_to_a_few_threads():
    threads = set()

    def app(_, start_response):
        threads.add(threading.get_ident())
        start_response("200 OK", [])
        return []

    listener = Listener("127.0.0.1", 0)
    listener.start(app, 100)
    for _ in range(100):
        ServerClient(listener.url).ok("GET", "/")
    listener.stop()
    assert len(threads) < 50
