"""Flask's side of JSON: validated bodies for views, and replies and errors as responses."""

import logging
from collections.abc import Callable
from functools import wraps
from itertools import islice
from typing import Any, TypeVar

import orjson
from flask import Response, current_app, request
from werkzeug.exceptions import HTTPException

from nemo_inference.protocols.anthropic.writer import anthropic_error
from nemo_inference.protocols.errors import error_body, explain
from nemo_inference.protocols.validation import B, parse
from nemo_inference.server.context import RequestContext, current

log = logging.getLogger(__name__)

LONGEST_LIST = "LONGEST_LIST"  # in the app's config: the most items of a list in a body
MESSAGES_PATH = "/v1/messages"

V = TypeVar("V", bound=Callable[..., Response])


def takes(schema: type[B]) -> Callable[[Callable[[B], Response]], Callable[[], Response]]:
    """Gives a view its checked body, and notes the schema for /openapi.json."""

    def decorate(view: Callable[[B], Response]) -> Callable[[], Response]:
        @wraps(view)
        def checked() -> Response:
            current().body = body = parse(schema, request.get_data(cache=False), current_app.config[LONGEST_LIST])
            if unknown := [key[:40] for key in islice(body.model_extra or (), 8)]:
                log.warning("%s ignores the unknown keys %s", request.path, unknown)
            return view(body)

        vars(checked)["schema"] = schema
        return checked

    return decorate


def described(**notes: object) -> Callable[[V], V]:
    """Notes for /openapi.json: the schema of a view's `query` or `form`, or the type that it `answers` with."""

    def decorate(view: V) -> V:
        vars(view).update(notes)
        return view

    return decorate


def reply(body: object, status: int = 200) -> Response:
    return Response(orjson.dumps(body), status, mimetype="application/json")


def record_error(error: Exception, context: RequestContext) -> tuple[int, dict[str, Any]]:
    """The error's status and body. Its code is noted for the log and the metrics."""
    if isinstance(error, HTTPException) and error.code:
        message = f"body: the limit is {request.max_content_length} bytes" if error.code == 413 else error.description
        status, body = error_body(error.code, error.name.lower().replace(" ", "_"), str(message))
    else:
        status, body = explain(error, context.id)
    context.code = body["error"]["code"]
    return status, body


def error_reply(error: Exception) -> Response:
    status, body = record_error(error, current())
    if request.path == "/api":  # where Megatron-LM's client looks
        body["message"] = body["error"]["message"]
    if request.path.startswith(MESSAGES_PATH):
        body = anthropic_error(status, body) | {"request_id": current().id}
    response = reply(body, status)
    if status == 429:
        response.headers["Retry-After"] = "1"
    if status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    if methods := getattr(error, "valid_methods", None):
        response.headers["Allow"] = ", ".join(methods)
    return response
