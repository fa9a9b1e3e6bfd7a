"""The kinds of caller in a soak. Each makes one request, checks what comes back, and names its outcome.

They share one thread and keep their connections, so that they leave the cores to the server.
"""

import asyncio
import json
import random
import re
import time
from collections import Counter

import orjson

from tests.support.servers import PATIENCE

ROUTE = "/v1/completions"
BAD = [b"", b'{"prompt": ', b"[" * 5000, b"\xff\xfe", {"prompt": [10**6]}, {"prompt": "a", "n": 10**6}, {"prompt": 3}]
_HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
_LENGTH, _EVENT = re.compile(rb"Content-Length: (\d+)"), re.compile(rb"^data: (.*)\n\n", re.MULTILINE)


class Line:
    """One caller's connection, which is opened when it is needed."""

    def __init__(self, port):
        self._port, self._writer = port, None

    async def send(self, body):
        if not self._writer:
            self._reader, self._writer = await asyncio.open_connection("127.0.0.1", self._port, limit=1 << 22)
        data = body if isinstance(body, bytes) else orjson.dumps(body)
        self._writer.write(_HEAD % len(data) + data)

    async def head(self):
        return await self._reader.readuntil(b"\r\n\r\n")

    async def ask(self, body):
        """The reply's status and bytes. Those of a stream still have their chunks' sizes."""
        await self.send(body)
        length = _LENGTH.search(head := await self.head())
        data = await (self._reader.readexactly(int(length[1])) if length else self._reader.readuntil(b"\r\n0\r\n\r\n"))
        return int(head[9:12]), data

    def close(self):
        if self._writer:
            self._writer.close()
        self._writer = None


def _body(rng, seed):
    """Most are short, since a request's way through the processes is what is tested."""
    fields = {
        "prompt": rng.choices(range(500), k=rng.randint(1, rng.choice([10, 10, 10, 10, 200]))),
        "max_tokens": rng.randint(1, rng.choice([4, 4, 4, 24])),
        "n": rng.choice([1] * 9 + [3]),
        "temperature": rng.choice([0, 1]),
        "logprobs": rng.choice([None, None, 2]),
        "seed": seed,
    }
    return (
        fields
        | rng.choices([{}, {"guided_regex": "[a-z ]+"}, {"stop": "e"}, {"frequency_penalty": 1}], [15, 1, 2, 2])[0]
    )


class Callers:
    def __init__(self, server, may_have_been_cut):
        self._port, self._may_have_been_cut, self._rng = server.port, may_have_been_cut, random.Random(0)
        bodies = [_body(self._rng, seed) for seed in range(300)]
        self._alone = [(body, server.ok("POST", ROUTE, body).json["choices"]) for body in bodies]
        self._kinds = [self._plain] * 20 + [self._streamed] * 14 + [self._leaving, self._late, self._bad] * 2

    def run(self, requests, callers):
        """Counts the outcomes. The first wrong or missing answer raises an error."""
        outcomes, turns = Counter(), iter(range(requests))

        async def caller():
            line = Line(self._port)
            try:
                for _ in turns:
                    outcomes[await self._call(line)] += 1
            finally:
                line.close()

        async def together():
            await asyncio.gather(*(caller() for _ in range(callers)))

        asyncio.run(together())
        return outcomes

    async def _call(self, line):
        rng, start = self._rng, time.monotonic()
        body, choices = rng.choice(self._alone)
        body = body | {"user": f"user {rng.randrange(rng.choice([8, 10**9]))}"}
        try:
            async with asyncio.timeout(PATIENCE):
                return await rng.choice(self._kinds)(line, body, choices)
        except (ConnectionError, asyncio.IncompleteReadError):
            assert self._may_have_been_cut(start), "a connection was cut, and no worker was lost"
            line.close()
            return "cut off with a worker"

    async def _plain(self, line, body, choices):
        status, data = await line.ask(body)
        assert (status, orjson.loads(data).get("choices")) == (200, choices), (body, data, choices)
        return "answered"

    async def _streamed(self, line, body, choices):
        status, data = await line.ask(body | {"stream": True})
        events = _EVENT.findall(data)
        assert (status, events[-1:], b'{"error"' in data) == (200, [b"[DONE]"], False), (body, data)
        parts = [part for event in events[:-1] for part in orjson.loads(event)["choices"]]
        assert all(_joins_up(parts, choice) for choice in choices), (body, data, choices)
        return "streamed"

    async def _leaving(self, line, body, _):
        stream = self._rng.random() < 0.6
        await line.send({"prompt": body["prompt"], "max_tokens": 8000, "ignore_eos": True, "stream": stream})
        if stream and self._rng.random() < 0.7:
            assert (head := await line.head()).startswith(b"HTTP/1.1 200"), head
        line.close()
        return "left"

    async def _late(self, line, body, choices):
        status, data = await line.ask(body | {"timeout": self._rng.uniform(0.001, 0.2)})
        assert status == 504 or orjson.loads(data).get("choices") == choices, (body, data, choices)
        return "timed out" if status == 504 else "answered"

    async def _bad(self, line, *_):
        status, data = await line.ask(self._rng.choice(BAD))
        assert status == 400, data
        return "refused"


def _joins_up(parts, choice):
    mine = [part for part in parts if part["index"] == choice["index"]]
    scores = [score for part in mine if part["logprobs"] for score in part["logprobs"]["token_logprobs"]]
    whole = choice["text"], choice["finish_reason"], choice["logprobs"]["token_logprobs"] if choice["logprobs"] else []
    return ("".join(part["text"] for part in mine), mine[-1]["finish_reason"], scores) == whole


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
