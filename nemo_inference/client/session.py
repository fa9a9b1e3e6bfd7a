"""What a client does on the hub's loop: limits, retries and batches."""

import os
import random
import re
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager

import anyio
import httpx2

from nemo_inference.client import hub, wire
from nemo_inference.client.wire import ClientError, Completion, Json

_RETRIED = 429, 503
_FIRST_WAIT, _LONGEST_WAIT = 0.5, 30
_MOST_EVENT_BYTES = 64 << 20


class _Call:
    """The requests of one batch, or a lone one."""

    def __init__(self) -> None:
        self.answered = 0
        self._turn = anyio.Lock()

    @asynccontextmanager
    async def place(self) -> AsyncIterator[None]:
        """Only one request of a call queues for the process's limit, so calls take turns whatever their size."""
        async with self._turn:
            await (places := hub.places()).acquire()
        try:
            yield
        finally:
            places.release()


class Session:
    def __init__(self, url: str, model: str | None, api_key: str | None, timeout: float | None, retries: int) -> None:
        hub.check_count("retries", retries, 0)
        if timeout is not None and not timeout > 0:
            raise ValueError(f"timeout must be above 0, or None, not {timeout!r}")
        if api_key is not None and not re.fullmatch("[!-~]+", api_key):
            raise ValueError("api_key must be printable ASCII, with no spaces, and not empty")
        self._url, self._model, self._timeout, self._retries = _base_url(url), model, timeout, retries
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._closed = False
        self._connect()

    def _connect(self) -> None:
        self._process, self._asking_for_model = os.getpid(), anyio.Lock()
        unlimited = httpx2.Limits(max_connections=None, max_keepalive_connections=None)  # the hub has the limit
        self._http = httpx2.AsyncClient(
            base_url=self._url, headers=self._headers, timeout=self._timeout, limits=unlimited
        )

    def _leave_parent(self) -> None:
        """After a fork, the connections are still the parent's."""
        if self._process != os.getpid():
            self._connect()

    async def close(self) -> None:
        self._leave_parent()
        self._closed = True
        await self._http.aclose()

    async def generate(self, prompt: object, parameters: Json, call: _Call | None = None) -> Completion:
        body, call = await self._body(prompt, parameters), call or _Call()
        async with self._exchange(wire.path_for(body), wire.encode(body), call) as response:
            await response.aread()
        call.answered += 1
        return wire.to_completion(response.text, whole=True)

    async def stream(self, prompt: object, parameters: Json, deliver: Callable[[Completion], object]) -> None:
        """Never waits for its reader, who may be waiting for a slot for another request."""
        body, finished = await self._body(prompt, parameters) | {"stream": True}, False
        async with self._exchange(wire.path_for(body), wire.encode(body), _Call()) as response:
            async for event in httpx2.EventSource(response, _MOST_EVENT_BYTES):
                if event.data == "[DONE]":
                    finished = True
                elif event.data:
                    deliver(piece := wire.to_completion(event.data, whole=False))
                    finished = finished or piece.finish_reason is not None
        if not finished:
            raise ClientError("the stream ended before its answer did")

    async def batch(
        self, prompts: Sequence[object], parameters: Json, concurrency: int, return_errors: bool
    ) -> list[Completion | ClientError]:
        call, left = _Call(), enumerate(prompts)
        results: dict[int, Completion | ClientError] = {}
        failures: list[ClientError] = []

        async def work() -> None:
            for index, prompt in left:
                await anyio.lowlevel.checkpoint()  # prompts that fail unsent must not keep the loop to themselves
                try:
                    results[index] = await self.generate(prompt, parameters, call)
                except ClientError as error:
                    results[index], error.index = error, index
                    if not return_errors:
                        failures.append(error)
                        group.cancel_scope.cancel()

        async with anyio.create_task_group() as group:
            for _ in range(min(concurrency, len(prompts))):
                group.start_soon(work)
        if failures:
            raise failures[0]
        return [results[index] for index in range(len(prompts))]

    async def _body(self, prompt: object, parameters: Json) -> Json:
        self._leave_parent()
        body = wire.to_body(prompt, parameters)
        if body.get("model") is None and self._model is None:
            async with self._asking_for_model:
                self._model = self._model or await self._only_model()
        return body | {"model": body.get("model") or self._model}

    async def _only_model(self) -> str:
        """The adapters that are listed after it do not count."""
        async with self._exchange("models", None, _Call()) as response:
            match wire.decode(await response.aread()):
                case {"data": [{"id": str(name)}, *others]}:
                    if all(isinstance(it, dict) and it.get("parent") == name for it in others):
                        return name
        raise ClientError("the server does not list exactly one model, so name one with model=")

    @asynccontextmanager
    async def _exchange(self, path: str, content: bytes | None, call: _Call) -> AsyncIterator[httpx2.Response]:
        """A request that waits to be tried again releases its slot meanwhile."""
        refusals, answered = 0, call.answered
        while True:
            async with call.place(), self._send(path, content) as response:
                if response.is_success:
                    yield response
                    return
                await response.aread()
            # A server that answers others of the batch is only full, and this request's turn will come.
            refusals, answered = 1 if call.answered > answered else refusals + 1, call.answered
            asked = wire.retry_after(response.headers.get("Retry-After", ""))
            error = wire.to_error(response.text, response.status_code)
            if response.status_code not in _RETRIED or refusals > self._retries:
                raise error
            if self._timeout and asked > self._timeout:
                error.args = (f"{error} (it asks for a wait of {asked:.0f} s, which is more than the timeout)",)
                raise error
            backoff = min(_LONGEST_WAIT, _FIRST_WAIT * 2 ** min(refusals - 1, 10))
            await anyio.sleep(max(asked, backoff) + random.uniform(0, backoff / 2))

    @asynccontextmanager
    async def _send(self, path: str, content: bytes | None) -> AsyncIterator[httpx2.Response]:
        if self._closed:
            raise ClientError("the client is closed")
        place = f"{self._url.netloc.decode()}{self._url.path}{path}"
        try:
            async with self._http.stream("POST" if content else "GET", path, content=content) as response:
                yield response
        except httpx2.TimeoutException as error:
            raise ClientError(f"{place}: silent for the timeout of {self._timeout} s") from error
        except httpx2.HTTPError as error:
            raise ClientError("the client is closed" if self._closed else f"{place}: {error!r}") from error


def _base_url(url: str) -> httpx2.URL:
    try:
        parsed = httpx2.URL(url)
    except httpx2.InvalidURL as error:
        raise ValueError(f"the URL is malformed: {error}") from None
    if parsed.scheme not in ("http", "https") or not parsed.host or parsed.query or not 0 <= (parsed.port or 0) < 65536:
        raise ValueError("the URL must be http://HOST:PORT or https://HOST:PORT, with a path at most")
    return parsed.copy_with(raw_path=(parsed.raw_path.rstrip(b"/") or b"/v1") + b"/")
