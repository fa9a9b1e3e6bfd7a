"""OpenAI's `/v1/completions` and `/v1/models`."""

import time
import uuid
from collections.abc import Iterator
from typing import Any, Literal

from flask import Blueprint, Response
from pydantic import Field, model_validator

from nemo_inference.engine.buffer import Call
from nemo_inference.engine.text import TextStream
from nemo_inference.errors import InvalidRequestError, UnknownModelError
from nemo_inference.query import Output, Query, Sampling
from nemo_inference.server.service import Service, seeded
from nemo_inference.server.wire import Body, PromptField, describe, event, parse, reply


class OpenAIBody(Body):
    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, fields: Any) -> Any:
        return (
            {key: value for key, value in fields.items() if value is not None} if isinstance(fields, dict) else fields
        )


class StreamOptions(OpenAIBody):
    include_usage: bool = False


class CompletionBody(OpenAIBody):
    prompt: PromptField
    model: str | None = None
    max_tokens: int = Field(16, ge=1)
    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)  # 0 and -1 are both off
    min_p: float = Field(0.0, ge=0, le=1)
    seed: int | None = None
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions | None = None
    user: str | None = None
    # Clients send these at their defaults, which ask for nothing.
    n: Literal[1] = 1
    best_of: Literal[1] = 1
    echo: Literal[False] = False
    frequency_penalty: float = Field(0, ge=0, le=0)
    presence_penalty: float = Field(0, ge=0, le=0)


class _Completion:
    """Turns one query's outputs into a reply, or into the events of a stream."""

    def __init__(self, service: Service, query: Query) -> None:
        self.head = {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": service.name,
        }
        self._text = TextStream(service.tokenizer.token_bytes)
        self._prompt_tokens = len(query.prompt)
        self._new_tokens = 0

    def choice(self, outputs: list[Output]) -> dict[str, Any]:
        tokens, finish = [output.token for output in outputs if output.token is not None], outputs[-1].finish
        self._new_tokens += len(tokens)
        text = self._text.add(tokens, final=finish is not None)
        return {"index": 0, "text": text, "logprobs": None, "finish_reason": finish}

    def usage(self) -> dict[str, int]:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._new_tokens,
            "total_tokens": self._prompt_tokens + self._new_tokens,
        }

    def events(self, call: Call, include_usage: bool) -> Iterator[bytes]:
        head = self.head | ({"usage": None} if include_usage else {})
        try:
            for _, outputs in call:
                yield event(head | {"choices": [self.choice(outputs)]})
            if include_usage:
                yield event(head | {"choices": [], "usage": self.usage()})
        except Exception as error:  # the status has been sent, so the error is an event
            yield event(describe(error)[1])
        yield b"data: [DONE]\n\n"


def blueprint(service: Service) -> Blueprint:
    routes = Blueprint("openai", __name__, url_prefix="/v1")
    started = int(time.time())

    @routes.get("/models")
    def models() -> Response:
        card = {"id": service.name, "object": "model", "created": started, "owned_by": "nemo-inference"}
        return reply({"object": "list", "data": [card | {"max_model_len": service.longest_prompt}]})

    @routes.post("/completions")
    def completions() -> Response:
        body = parse(CompletionBody)
        query = _query(service, body)
        call, completion = service.submit("prompt", [query], body.stream), _Completion(service, query)
        if not body.stream:
            return reply(
                completion.head | {"choices": [completion.choice(call.results()[0])], "usage": completion.usage()}
            )
        events = completion.events(call, bool(body.stream_options and body.stream_options.include_usage))
        response = Response(events, mimetype="text/event-stream", headers={"Cache-Control": "no-cache"})
        response.call_on_close(call.cancel)
        return response

    return routes


def _query(service: Service, body: CompletionBody) -> Query:
    if body.model not in (None, service.name):
        raise UnknownModelError("model", f"this server has only {service.name}")
    if body.stream_options and not body.stream:
        raise InvalidRequestError("stream_options", "it needs stream to be true")
    prompt = service.encode("prompt", body.prompt, add_special_tokens=True)
    sampling = Sampling(temperature=body.temperature, top_k=max(0, body.top_k), top_p=body.top_p, min_p=body.min_p)
    eos_ids = frozenset() if body.ignore_eos else service.eos_ids
    return Query(prompt, body.max_tokens, seeded(sampling, body.seed, [prompt])[0], eos_ids=eos_ids)
