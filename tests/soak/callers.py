"""The kinds of caller in a soak. Each makes one request, checks what comes back, and names its outcome."""

import json
import random
import time
from http.client import IncompleteRead

from tests.support.servers import read_reply

ROUTE = "/v1/completions"
BAD = [b"", b'{"prompt": ', b"[" * 5000, b"\xff\xfe", {"prompt": [10**6]}, {"prompt": "a", "n": 10**6}, {"prompt": 3}]


class Callers:
    def __init__(self, server):
        self.may_have_been_cut = lambda start: False
        rng, self._server = random.Random(0), server
        bodies = [
            {
                "prompt": rng.choices(range(500), k=rng.randint(1, rng.choice([10, 200]))),
                "max_tokens": rng.randint(1, 24),
                "n": rng.choice([1, 1, 1, 3]),
                "temperature": rng.choice([0, 1]),
                "logprobs": rng.choice([None, 2]),
                "seed": n,
            }
            | rng.choice([{}, {}, {"guided_regex": "[a-z ]+"}, {"stop": "e"}, {"frequency_penalty": 1}])
            for n in range(300)
        ]
        self._alone = [(body, server.ok("POST", ROUTE, body).json["choices"]) for body in bodies]

    def call(self, number):
        rng = random.Random(number)
        body, choices = rng.choice(self._alone)
        [kind] = rng.choices([self._plain, self._streamed, self._leaving, self._late, self._bad], [45, 30, 10, 5, 10])
        start = time.monotonic()
        try:
            return kind(rng, body | {"user": f"user {rng.randrange(rng.choice([8, 10**9]))}"}, choices)
        except (ConnectionError, IncompleteRead):
            assert self.may_have_been_cut(start)
            return "cut off with a worker"

    def _plain(self, _, body, choices):
        assert self._server.ok("POST", ROUTE, body).json["choices"] == choices
        return "answered"

    def _streamed(self, _, body, choices):
        assert_streams(self._server.ok("POST", ROUTE, body | {"stream": True}).events, choices)
        return "streamed"

    def _leaving(self, rng, body, _):
        endless = {"prompt": body["prompt"], "max_tokens": 8000, "ignore_eos": True, "stream": rng.random() < 0.6}
        connection = self._server.send("POST", ROUTE, endless)
        if endless["stream"] and rng.random() < 0.7:
            with connection.getresponse() as stream:
                assert stream.read(7) == b"data: {"
        connection.close()
        return "left"

    def _late(self, rng, body, choices):
        reply = self._server.request("POST", ROUTE, body | {"timeout": rng.uniform(0.001, 0.5)})
        assert reply.status == 504 or reply.json["choices"] == choices
        return "timed out" if reply.status == 504 else "answered"

    def _bad(self, rng, *_):
        assert read_reply(self._server.send("POST", ROUTE, rng.choice(BAD))).status == 400
        return "refused"


def assert_streams(events, choices):
    parts = [part for event in events for part in event["choices"]]
    for choice in choices:
        mine = [part for part in parts if part["index"] == choice["index"]]
        assert "".join(part["text"] for part in mine) == choice["text"]
        assert mine[-1]["finish_reason"] == choice["finish_reason"]
        scores = [score for part in mine if part["logprobs"] for score in part["logprobs"]["token_logprobs"]]
        assert scores == (choice["logprobs"]["token_logprobs"] if choice["logprobs"] else [])


def hold_streams(server, count):
    """So many streams, all open and all being given tokens. Returns how many sequences ran at once."""
    body = {"prompt": [5], "max_tokens": 8000, "ignore_eos": True, "stream": True}
    connections = [server.send("POST", ROUTE, body) for _ in range(count)]
    streams = [connection.getresponse() for connection in connections]
    for stream in streams * 3:
        assert json.loads(stream.readline().removeprefix(b"data: "))["choices"]
        stream.readline()
    running = server.stats()["num_requests_running"]
    for opened in *streams, *connections:
        opened.close()
    return running
