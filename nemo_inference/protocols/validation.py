"""Validates request bodies with pydantic, and turns its first error into one that names the field."""

import logging
import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NoReturn, TypeVar

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Discriminator, Field, Tag, ValidationError

from nemo_inference.errors import InvalidRequestError, PromptTooLongError

log = logging.getLogger(__name__)

UNSUPPORTED = "this field is not supported"
MAX_PARTS = 1 << 19  # arrays, objects and keys in a body
MAX_LIST_LENGTH = 1 << 20  # or the model's longest prompt, if that is more
_NOT_MARKS = bytes(set(range(256)) - set(b'"[]{:,'))
_MOST_NESTING = 200  # pydantic's

_JSON_WORDING = {  # what pydantic says when it validates JSON text
    "none_required": "Input should be null",
    "list_type": "Input should be a valid array",
    "dict_type": "Input should be an object",
    "model_type": "Input should be an object",
}


class Body(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="forbid")


def refusal(reason: str) -> BeforeValidator:
    """Refuses a field by name, in a body that ignores unknown fields."""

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


def from_parsed(schema: type[B], value: Mapping[str, object], wording: Mapping[str, str] = _JSON_WORDING) -> B:
    """As `parse`, and by default with the same errors, for values that have been parsed already."""
    try:
        return schema.model_validate(value)
    except ValidationError as error:
        raise first_problem(error, wording=wording) from None


def parse(schema: type[B], data: bytes, longest_list: int = MAX_LIST_LENGTH) -> B:
    """A body is JSON, whatever its content type says."""
    check_parts(data, longest_list)
    try:
        return schema.model_validate_json(data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InvalidRequestError("body", f"it is not UTF-8, at byte {error.start}") from None
    except ValidationError as error:
        raise log_refusal(first_problem(error)) from None


def log_refusal(error: InvalidRequestError) -> InvalidRequestError:
    """A client may hide an error's message, so the log names a field that is not supported."""
    if str(error).endswith(UNSUPPORTED):
        log.info("refusing the unsupported field %.200r", error.field)
    return error


def check_parts(data: bytes, longest_list: float = math.inf) -> None:
    """Counts without parsing, which for millions of parts would take gigabytes and hold the GIL for many seconds."""
    if len(data) <= MAX_PARTS:
        return
    marks = _outside_strings(data)
    if (parts := sum(marks.count(mark) for mark in b"[{:")) > MAX_PARTS:
        raise InvalidRequestError("body", f"it has {parts} arrays, objects and keys; the limit is {MAX_PARTS}")
    if len(marks) > longest_list:
        length = 1 + max(part.partition(b"]")[0].count(b",") for part in marks.split(b"["))
        if length > longest_list:
            raise PromptTooLongError("body", f"it has a list of {length} items; the limit is {longest_list}")


def _outside_strings(data: bytes) -> bytes:
    """The brackets, colons and commas that are in no string."""
    if b"\\" in data:
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(data.translate(None, _NOT_MARKS), np.uint8)
    return bytes(marks[~np.logical_xor.accumulate(marks == ord('"'))].tobytes())


def first_problem(error: ValidationError, within: str = "", wording: Mapping[str, str] = {}) -> InvalidRequestError:
    """The error names the field, and never quotes the input. `within` names what was checked, if not a body."""
    first = error.errors(include_url=False, include_input=False)[0]
    parts = (part for part in first["loc"] if not str(part).startswith(("<", "[key]")))
    field = within + "".join(f"[{part}]" if isinstance(part, int) else f".{part:.80}" for part in parts)
    problem = {**wording, "extra_forbidden": UNSUPPORTED}.get(first["type"], first["msg"])
    if first["type"] == "literal_error":
        problem = f"only {first['ctx']['expected']} is supported"
    if "recursion limit" in problem:
        problem = f"it is nested more than {_MOST_NESTING} levels deep"
    return InvalidRequestError((field if within else field[1:]) or "body", problem.removeprefix("Value error, "))
