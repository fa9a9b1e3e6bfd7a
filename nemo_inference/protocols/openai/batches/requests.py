"""The Batch API's formats: its routes' bodies, a line of an input file, and the line that answers it. No torch."""

import secrets
from typing import Annotated, Any, Literal, NamedTuple

import orjson
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field
from pydantic_core import from_json

from nemo_inference.jobs.feeder import Outcome
from nemo_inference.jobs.ledger import Result, Totals
from nemo_inference.jobs.lines import Line, MalformedError, Problem, utf8
from nemo_inference.protocols.errors import explain
from nemo_inference.protocols.ids import new_request_id
from nemo_inference.protocols.openai.leniency import OpenAIBody
from nemo_inference.protocols.validation import Body, check_parts, from_parsed

Json = dict[str, Any]
Url = Literal["/v1/completions", "/v1/chat/completions", "/v1/responses"]

COMPLETIONS: Url = "/v1/completions"
CHAT: Url = "/v1/chat/completions"
RESPONSES: Url = "/v1/responses"


class JobRequest(NamedTuple):
    """`generate` stores a digest of these as JSON arrays, so the fields and their order are a stored format."""

    position: int  # among the job's, from 0
    custom_id: str | None
    url: Url
    body: Json
    is_plain: bool = False  # it came in one of `generate`'s shorter forms, and so does its answer

    def seed(self, job_seed: int) -> int:
        """The seed for a body that has none. The stride is large, so jobs with adjacent seeds share no draws."""
        return job_seed + (self.position << 32)


class _Envelope(Body):
    custom_id: str = Field(min_length=1)
    method: Annotated[Literal["POST"], BeforeValidator(lambda it: it.upper() if isinstance(it, str) else it)] = "POST"
    url: Url
    body: Json


_Seconds = Annotated[int, Field(ge=3600, le=30 * 86_400)]


class Expiry(OpenAIBody):
    anchor: Literal["created_at"]
    seconds: _Seconds


class BatchBody(OpenAIBody):
    input_file_id: str
    endpoint: Url
    completion_window: Literal["24h"] = "24h"
    metadata: (
        Annotated[
            dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]], Field(max_length=16)
        ]
        | None
    ) = None
    output_expires_after: Expiry | None = None


class _Fields(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Upload(_Fields):
    file: str = Field(max_length=1024, json_schema_extra={"format": "binary"})  # here, its name
    purpose: Literal["batch"]
    anchor: Literal["created_at"] = Field("created_at", alias="expires_after[anchor]")
    seconds: _Seconds | None = Field(None, alias="expires_after[seconds]")


class BatchPage(_Fields):
    after: str = ""
    limit: int = Field(20, ge=1, le=100)


class FilePage(BatchPage):
    limit: int = Field(10_000, ge=1, le=10_000)
    order: Literal["asc", "desc"] = "desc"
    purpose: str = ""


def new_seed() -> int:
    return secrets.randbits(32)


def json_value(line: Line) -> Any:
    check_parts(data := utf8(line))
    try:
        return from_json(data)
    except ValueError as error:
        cause = str(error).replace("line 1 ", "")
        raise MalformedError(Problem("invalid_json_line", f"it is not one JSON value ({cause})")) from None


def from_batch_line(position: int, value: object) -> JobRequest:
    if not isinstance(value, dict):
        raise MalformedError(Problem("invalid_json_line", "it must be an object with custom_id, method, url and body"))
    envelope = from_parsed(_Envelope, value, wording={})
    return JobRequest(position, envelope.custom_id, envelope.url, envelope.body)


def answer(outcome: Outcome) -> Json:
    """The `response` of a request's output line."""
    id = new_request_id()
    status, body = explain(outcome, id) if isinstance(outcome, Exception) else (200, outcome)
    return {"status_code": status, "request_id": id, "body": body}


def batch_line(request: JobRequest, response: Json | None, error: Json | None = None) -> Json:
    id = "batch_req_" + secrets.token_hex(16)
    return {"id": id, "custom_id": request.custom_id, "response": response, "error": error}


def result(request: JobRequest, response: Json | None, line: Json) -> Result:
    return Result(request.position, orjson.dumps(line) + b"\n", totals_of(request, response))


def totals_of(request: JobRequest, response: Json | None) -> Totals:
    if response and (usage := response["body"].get("usage")):
        read, written = ("input", "output") if request.url == RESPONSES else ("prompt", "completion")
        cached = usage[f"{read}_tokens_details"]["cached_tokens"]
        reasoning = usage.get(f"{written}_tokens_details", {}).get("reasoning_tokens", 0)
        return Totals(1, 0, usage[f"{read}_tokens"], cached, usage[f"{written}_tokens"], reasoning)
    return Totals(failed=1)
