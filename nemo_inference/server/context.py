"""The request context: one HTTP request's id, client, held resources and log line, until its last byte is sent."""

import logging
import math
import re
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

from flask import Flask, Response, g, request

from nemo_inference.engine.call import Call, Caller
from nemo_inference.frontend.generation import Generation
from nemo_inference.frontend.semaphore import WeightedSemaphore
from nemo_inference.protocols.ids import new_request_id, tenant_of
from nemo_inference.server.connections import CONNECTION, REQUEST_ID, Connection
from nemo_inference.server.policy import Policy

log = logging.getLogger(__name__)

_MONITORS = "health", "livez", "metrics", "stats"


@dataclass
class RequestContext:
    id: str
    method: str
    route: str  # the pattern, because the path is the caller's own text
    address: str
    policy: Policy
    connection: Connection | None = None  # unless another WSGI server runs the app
    started: float = field(default_factory=time.monotonic)
    key: int | None = None
    body: object = None
    call: Call | None = None
    status: int = 0
    code: str | None = None  # of its error, which in a stream may follow status 200
    held: ExitStack = field(default_factory=ExitStack)  # until its last byte

    def caller(self) -> Caller:
        policy = self.policy
        user, timeouts = getattr(self.body, "user", None), [policy.request_timeout, getattr(self.body, "timeout", None)]
        timeout = min(filter(None, timeouts), default=None)
        return Caller(
            f"key {self.key}" if self.key else f"user {user}" if user and isinstance(user, str) else self.address,
            policy.max_per_client or math.inf,
            timeout and self.started + timeout,
            request.environ.get("waitress.client_disconnected", lambda: False),
            tenant=tenant_of(self.key),
        )

    def submit(self, generation: Generation, streaming: bool = False) -> Generation:
        """Its queries are cancelled when the request ends."""
        self.call = generation.submit(streaming)
        self.held.callback(self.call.cancel)
        if self.connection:
            self.connection.call = self.call
        return generation


def current() -> RequestContext:
    context: RequestContext = g.context
    return context


def track(app: Flask, policy: Policy, on_end: Callable[[RequestContext], None] | None) -> None:
    """Without `on_end` nothing is logged either, because another process does both."""

    @app.before_request
    def begin() -> None:
        given = re.fullmatch(r"[\w.:=/+-]{1,128}", request.headers.get(REQUEST_ID, ""), re.ASCII)
        route = request.url_rule.rule if request.url_rule else "-"
        id = given[0] if given else new_request_id()
        g.context = RequestContext(
            id, request.method, route, request.remote_addr or "-", policy, request.environ.get(CONNECTION)
        )

    @app.after_request
    def answer(response: Response) -> Response:
        context = current()
        context.status, context.body, response.headers[REQUEST_ID] = response.status_code, None, context.id
        if context.call and context.call.weight_version:
            response.headers["X-Weight-Version"] = context.call.weight_version
        if request.blueprint == "anthropic":  # where that API's clients look
            response.headers["Request-Id"] = context.id
        is_poll = request.endpoint in _MONITORS and context.status == 200

        @response.call_on_close
        def end() -> None:
            context.held.close()
            if not on_end:
                return
            on_end(context)
            _log_line(context, logging.DEBUG if is_poll else logging.INFO)

        return response


def limit_threads(app: Flask, most: int) -> None:
    """Requests that are being read, or written to slow readers, have no place in the queue, but do have a thread."""
    threads = WeightedSemaphore(most, "requests")

    @app.before_request
    def take_one() -> None:
        if request.endpoint not in _MONITORS:
            current().held.enter_context(threads.hold(1))


def _log_line(context: RequestContext, level: int) -> None:
    if not log.isEnabledFor(level):
        return
    head = {"method": context.method[:10], "route": context.route, "status": context.status}
    rest: dict[str, object] = {"id": context.id, "from": context.address}
    rest |= {"key": context.key} if context.key else {}
    rest |= {"error": context.code} if context.code else {}
    rest |= {"tokens_in": call.prompt_tokens, "tokens_out": call.new_tokens} if (call := context.call) else {}
    seconds = round(time.monotonic() - context.started, 3)
    words = " ".join([*map(str, head.values()), *(f"{name}={value}" for name, value in rest.items())])
    log.log(level, "%s seconds=%.3f", words, seconds, extra={"fields": head | rest | {"seconds": seconds}})
