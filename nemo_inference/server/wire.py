"""JSON in and out: checked request bodies, replies, and the one error body."""

import logging
from collections.abc import Callable, Mapping
from functools import wraps
from itertools import islice
from typing import Annotated, Any, NoReturn, TypeVar

import numpy as np
import orjson
from flask import Response, request
from pydantic import BaseModel, BeforeValidator, ConfigDict, Discriminator, Field, Tag, ValidationError
from werkzeug.exceptions import HTTPException

from nemo_inference import errors
from nemo_inference.errors import InvalidRequestError
from nemo_inference.server.visits import Visit, current

log = logging.getLogger(__name__)

MAX_PARTS = 1 << 19  # arrays, objects and keys in a body
_MOST_NESTING = 200  # pydantic's

_STATUSES: dict[type[Exception], tuple[int, str]] = {
    errors.InvalidRequestError: (400, "invalid_request"),
    errors.PromptTooLongError: (400, "context_length_exceeded"),
    errors.UnknownModelError: (404, "model_not_found"),
    errors.NotFoundError: (404, "not_found"),
    errors.ConflictError: (409, "conflict"),
    errors.QueueFullError: (429, "queue_full"),
    errors.ClientFullError: (429, "client_limit"),
    errors.StepError: (500, "step_failed"),
    errors.CancelledError: (503, "cancelled"),
    errors.EngineStoppedError: (503, "engine_stopped"),
    errors.StorageError: (503, "storage_failed"),
    errors.InUseError: (503, "state_in_use"),
    errors.DeadlineError: (504, "deadline_exceeded"),
    errors.DiskFullError: (507, "disk_full"),
}


class Body(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="forbid")


def refusal(reason: str) -> BeforeValidator:
    """For a field that must not be among the unknown ones that a body ignores."""

    def refuse(_: object) -> NoReturn:
        raise ValueError(reason)

    return BeforeValidator(refuse)


def forms(expected: str, choose: Callable[[Any], str | None]) -> Discriminator:
    """For a field with several forms: only the one that `choose` names is checked, so that an error
    speaks of that one. A form's tag is in angle brackets, to tell it from a field in an error's location."""
    return Discriminator(choose, custom_error_type="form", custom_error_message=f"Input should be {expected}")


def text_or_list(value: object) -> str | None:
    return "<text>" if isinstance(value, str) else "<list>" if isinstance(value, list) else None


Text = Annotated[str, Tag("<text>")]
TokenIds = Annotated[list[int], Field(fail_fast=True)]
Timeout = Annotated[float, Field(gt=0, le=10**9)] | None  # in seconds

B = TypeVar("B", bound=BaseModel)
V = TypeVar("V", bound=Callable[..., Response])


def takes(schema: type[B]) -> Callable[[Callable[[B], Response]], Callable[[], Response]]:
    """Gives a view its checked body, and notes the schema for /openapi.json."""

    def decorate(view: Callable[[B], Response]) -> Callable[[], Response]:
        @wraps(view)
        def checked() -> Response:
            current().body = body = parse(schema, request.get_data(cache=False))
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


def read_fields(schema: type[B], fields: Mapping[str, object]) -> B:
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        raise first_problem(error) from None


def parse(schema: type[B], data: bytes) -> B:
    """A body is JSON, whatever its content type says."""
    check_parts(data)
    try:
        return schema.model_validate_json(data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InvalidRequestError("body", f"it is not UTF-8, at byte {error.start}") from None
    except ValidationError as error:
        raise first_problem(error) from None


def check_parts(data: bytes) -> None:
    if len(data) > MAX_PARTS and (parts := _count_parts(data)) > MAX_PARTS:
        raise InvalidRequestError("body", f"it has {parts} arrays, objects and keys; the limit is {MAX_PARTS}")


def _count_parts(data: bytes) -> int:
    """Without parsing: millions of them would hold the GIL, and so every other caller, for many seconds."""
    text = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    outside_strings = text[~np.logical_xor.accumulate(text == ord('"'))]
    return sum(int(np.count_nonzero(outside_strings == mark)) for mark in b"[{:")


def first_problem(error: ValidationError, within: str = "") -> InvalidRequestError:
    """It names the field, and does not quote the input. `within` names what was checked, unless it is a body."""
    first = error.errors(include_url=False, include_input=False)[0]
    parts = (part for part in first["loc"] if not str(part).startswith(("<", "[key]")))
    field = within + "".join(f"[{part}]" if isinstance(part, int) else f".{part:.80}" for part in parts)
    problem = "this field is not supported" if first["type"] == "extra_forbidden" else first["msg"]
    if first["type"] == "literal_error":
        problem = f"only {first['ctx']['expected']} is supported"
    if "recursion limit" in problem:
        problem = f"it is nested more than {_MOST_NESTING} levels deep"
    return InvalidRequestError((field if within else field[1:]) or "body", problem.removeprefix("Value error, "))


def reply(body: object, status: int = 200) -> Response:
    return Response(orjson.dumps(body), status, mimetype="application/json")


def event(body: object) -> bytes:
    return b"data: " + orjson.dumps(body) + b"\n\n"


def describe(error: Exception, visit: Visit) -> tuple[int, dict[str, Any]]:
    status, body = explain(error, visit.id)
    visit.code = body["error"]["code"]
    return status, body


def explain(error: Exception, request_id: str) -> tuple[int, dict[str, Any]]:
    """An error's status and body. An unexpected one goes to the log, and not to the caller."""
    if known := [_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES]:
        (status, code), message = known[0], str(error)
    elif isinstance(error, HTTPException) and error.code:
        status, code, message = error.code, error.name.lower().replace(" ", "_"), str(error.description)
        if status == 413:
            message = f"body: the limit is {request.max_content_length} bytes"
    else:
        log.error("the request %s failed", request_id, exc_info=error)
        status, code, message = 500, "internal_error", "the server failed; its log has the cause"
    kind = "rate_limit_error" if status == 429 else "invalid_request_error" if status < 500 else "server_error"
    field = error.field if isinstance(error, InvalidRequestError) else None
    return status, {"error": {"message": message, "type": kind, "param": field, "code": code}}


def error_reply(error: Exception) -> Response:
    status, body = describe(error, current())
    if request.path == "/api":  # where Megatron-LM's client looks
        body["message"] = body["error"]["message"]
    response = reply(body, status)
    if status == 429:
        response.headers["Retry-After"] = "1"
    if status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    if methods := getattr(error, "valid_methods", None):
        response.headers["Allow"] = ", ".join(methods)
    return response
