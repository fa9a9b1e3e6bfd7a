"""One server's HTTP. The driver may share the server's cores, so a stream is only stored while it lasts."""

import json
import re
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from nemo_inference.bench.workloads import Request
from nemo_inference.errors import FatalError, StartupError
from nemo_inference.server.policy import check_key

_STREAMED = {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
_EVENT = re.compile(rb"^data: ?(\{.*)", re.MULTILINE)
_ANY_EVENT = re.compile(rb"data:")
_CHAT_TEXT = re.compile(rb'"(content|reasoning|reasoning_content)": ?"[^"]')  # a role may come before any token
_MOST_BYTES = 16 << 20  # of one reply; the longest workload's has about 100 kB


@dataclass(frozen=True)
class Answer:
    """Its times are seconds since the request was due."""

    first_token: float
    latency: float
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int | None  # if the server tells
    stream: bytes  # kept only for a prompt of text

    @property
    def text(self) -> str:
        events = map(json.loads, _EVENT.findall(self.stream))
        return "".join(choice.get("text") or "" for event in events for choice in event.get("choices") or ())


class Endpoint:
    """It follows no redirect and uses no proxy."""

    def __init__(self, url: str, api_key: str | None = None, timeout: float = 600) -> None:
        try:
            parts = urlsplit(url)
            self._address = parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)
        except ValueError as error:
            raise StartupError(f"a server's URL is malformed: {error}") from None
        if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc or parts.query:
            raise StartupError("a server's URL must be http://HOST:PORT or https://HOST:PORT, with a path at most")
        if api_key is not None:
            check_key(api_key)
        self._root = parts.path.rstrip("/").removesuffix("/v1")
        self.place = parts.netloc + self._root
        self._connect = HTTPSConnection if parts.scheme == "https" else HTTPConnection
        self._timeout = timeout
        self._headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {api_key}"} if api_key else {}
        )

    def get(self, path: str) -> Any:
        with self._exchange(path) as response:
            return json.loads(response.read(_MOST_BYTES))

    def complete(self, request: Request, due: float, given_up: threading.Event) -> Answer:
        path, asked, token = "/v1/completions", dict[str, object](prompt=request.prompt), _ANY_EVENT
        if request.is_chat:
            path, token = "/v1/chat/completions", _CHAT_TEXT
            asked = {"messages": [{"role": "user", "content": request.prompt}]}
        body = {"model": request.model, **asked, "max_tokens": request.tokens, **request.sampling, **_STREAMED}
        stream, first = bytearray(), 0.0
        with self._exchange(path, json.dumps(body).encode()) as response:
            while len(stream) < _MOST_BYTES and not given_up.is_set() and (piece := response.read1()):
                stream += piece
                if not first and token.search(stream):
                    first = time.perf_counter()
            end = time.perf_counter()
            prompt, output, cached = _usage(stream)
            if output != request.tokens:
                raise ValueError(
                    f"an answer has {output} tokens, not {request.tokens}; "
                    f"the server must honour ignore_eos, and have a context of {prompt + request.tokens}"
                )
        kept = bytes(stream) if isinstance(request.prompt, str) else b""
        return Answer((first or end) - due, end - due, prompt, output, cached, kept)

    @contextmanager
    def _exchange(self, path: str, body: bytes | None = None) -> Iterator[HTTPResponse]:
        try:
            with closing(self._connect(*self._address, timeout=self._timeout)) as connection:
                connection.request("POST" if body else "GET", self._root + path, body, self._headers)
                with connection.getresponse() as response:
                    if response.status != 200:
                        raise ValueError(f"status {response.status}: {_excerpt(response.read(1000))}")
                    yield response
        except TimeoutError:
            raise FatalError(f"{self.place}{path}: silent for {self._timeout:g} s (--timeout)") from None
        except json.JSONDecodeError:
            raise FatalError(f"{self.place}{path}: the reply is not JSON") from None
        except HTTPException as error:
            raise FatalError(f"{self.place}{path}: the reply is cut off, or is not HTTP: {error!r:.200}") from None
        except (OSError, ValueError) as error:
            raise FatalError(f"{self.place}{path}: {error}") from None


def _usage(stream: bytearray) -> tuple[int, int, int | None]:
    """A failure in the middle of a stream is its last event too."""
    last = _EVENT.findall(stream, max(0, stream.rfind(b"\ndata:", 0, stream.rfind(b"\ndata:"))))
    event = json.loads(last[-1]) if last else {}
    match event.get("usage"):
        case {"prompt_tokens": int(prompt), "completion_tokens": int(output), **rest}:
            match rest:
                case {"prompt_tokens_details": {"cached_tokens": int(cached)}}:
                    return prompt, output, cached
            return prompt, output, None
    raise ValueError(f"the reply must be a stream that ends with its usage, but ends: {_excerpt(stream[-400:])}")


def _excerpt(data: bytes | bytearray) -> str:
    """On one line, and with nothing that a terminal would obey."""
    return " ".join("".join(c if c.isprintable() else " " for c in data.decode(errors="replace")).split())
