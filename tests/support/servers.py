"""Servers on real loopback sockets, in this process or as the command, and a client for them."""

import json
import queue
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection

from openai import OpenAI

from nemo_inference.frontend.model import LoadedModel
from nemo_inference.jobs.folder import StateFolder
from nemo_inference.protocols.openai.batches.manager import Batches
from nemo_inference.server.access import has_key
from nemo_inference.server.app import create_app
from nemo_inference.server.listener import Listener
from nemo_inference.server.policy import Policy
from nemo_inference.settings import KernelChoice, Settings

PATIENCE = 120  # seconds after which a wait has failed
SERVE = [sys.executable, "-m", "nemo_inference", "serve"]


def strict_json(data):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(data, parse_constant=refuse)


@dataclass
class Reply:
    status: int
    headers: object
    data: bytes

    @property
    def json(self):
        return strict_json(self.data)

    @property
    def events(self):
        """The JSON events of a whole stream."""
        *events, done, rest = self.data.decode().split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        return [strict_json(event.removeprefix("data: ")) for event in events]


class ServerClient:
    def __init__(self, url):
        self.url = url
        self.port = int(url.rpartition(":")[2])

    def send(self, method, path, body=None, **headers):
        """Returns the connection, with the reply unread."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection.request(method, path, data, {"Content-Type": "application/json"} | _named(headers))
        return connection

    def request(self, method, path, body=None, **headers):
        return read_reply(self.send(method, path, body, **headers))

    def stats(self):
        return self.ok("GET", "/stats").json

    def ok(self, method, path, body=None):
        reply = self.request(method, path, body)
        assert reply.status == 200, reply.data
        return reply

    def generate(self, *sentences, **fields):
        return self.ok("PUT", "/generate", {"sentences": sentences, **fields}).json

    def complete(self, prompt, **fields):
        return self.ok("POST", "/v1/completions", {"prompt": prompt, **fields}).json

    def chat(self, *messages, **fields):
        messages = [{"role": "user", "content": m} if isinstance(m, str) else m for m in messages]
        reply = self.ok("POST", "/v1/chat/completions", {"messages": messages, **fields})
        return reply.events if fields.get("stream") else reply.json

    def openai(self, kind=OpenAI):
        return kind(base_url=self.url + "/v1", api_key="unused", max_retries=0, _strict_response_validation=True)

    def stream(self, prompt, **fields):
        return self.ok("POST", "/v1/completions", {"prompt": prompt, "stream": True, **fields}).events


def _named(headers):
    return {name.replace("_", "-"): value for name, value in headers.items()}


def until(condition):
    """For what is announced by no event, but only in a file or a count."""
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


def read_reply(connection):
    response = connection.getresponse()
    reply = Reply(response.status, response.headers, response.read())
    connection.close()
    return reply


@contextmanager
def listening(listener, app):
    listener.start(app, 0)
    try:
        yield listener.url
    finally:
        listener.stop()


def together(function, items):
    """One thread for each item, all released at once."""
    start = threading.Barrier(len(items))

    def run(item):
        start.wait(PATIENCE)
        return function(item)

    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(run, items))


@contextmanager
def in_process(model, wrap_runner=lambda runner: runner, policy=None, host="127.0.0.1", state_dir=None, **settings):
    settings = Settings(model=str(model), **{"kernels": KernelChoice.CPU, "max_queue": 64} | settings)
    loaded, policy, listener = LoadedModel(settings), policy or Policy(), Listener(host, 0)
    replicas = list(map(wrap_runner, loaded.runner.replicas))
    frontend = loaded.start(replicas)
    batches = state_dir and Batches(StateFolder(state_dir), frontend, loaded.fingerprint(), policy.api_key)
    listener.start(create_app(frontend, policy, batches), frontend.engine.buffer.capacity, partial(has_key, policy))
    client = ServerClient(listener.url)
    client.model, client.frontend, client.engine, client.runner = loaded, frontend, frontend.engine, replicas[0]
    try:
        yield client
    finally:
        if loaded.ranks.size > 1:
            assert loaded.stop(patience=PATIENCE)
        else:
            loaded.stop(patience=0)  # a test may have left a step blocked
        listener.stop()
        if batches:
            batches.close()


@contextmanager
def command(*arguments, program=SERVE, port=("--port", "0"), keeps=lambda line: True, **popen):
    """`nemo-inference serve`. The client has the `process`, and the lines of its `log` so far that it `keeps`."""
    process = subprocess.Popen([*program, *port, *map(str, arguments)], stderr=subprocess.PIPE, text=True, **popen)
    log, urls = [], queue.SimpleQueue()

    def read():
        for line in process.stderr:
            if not keeps(line):
                continue
            log.append(line)
            if ready := re.search(r"ready at (\S+)", line):
                urls.put(ready[1])
        urls.put(None)

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    try:
        url = urls.get(timeout=PATIENCE)
        assert url, "".join(log)
        client = ServerClient(url)
        client.process, client.log, client.reader = process, log, reader
        yield client
    finally:
        process.terminate()
        try:
            process.wait(30)
        finally:
            process.kill()
