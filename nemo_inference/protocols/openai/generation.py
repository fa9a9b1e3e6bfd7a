"""What completions and chat share: the common fields of a request, and the frame of a reply or a stream."""

import time
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Protocol

import orjson

from nemo_inference.errors import InvalidRequestError
from nemo_inference.frontend.events import Event, GenerationResult, Usage, finish_of
from nemo_inference.frontend.frontend import Frontend
from nemo_inference.frontend.generation import Generation
from nemo_inference.frontend.request import GenerationRequest
from nemo_inference.protocols.openai.constraints import output_constraint
from nemo_inference.protocols.openai.schemas import GenerationBody
from nemo_inference.query import Sampling

MAX_LOGPROBS = 1 << 22  # in one reply, alternatives included
DONE = b"data: [DONE]\n\n"

Json = dict[str, Any]


def common_request(body: GenerationBody) -> "partial[GenerationRequest]":
    """Call it with the route's own fields."""
    if body.stream_options and not body.stream:
        raise InvalidRequestError("stream_options", "it needs stream to be true")
    sampling = Sampling(
        top_k=max(0, body.top_k),
        repetition_penalty=body.repetition_penalty,
        frequency_penalty=body.frequency_penalty,
        presence_penalty=body.presence_penalty,
        temperature=body.temperature,
        top_p=body.top_p,
        min_p=body.min_p,
    )
    return partial(
        GenerationRequest,
        n=body.n,
        min_tokens=body.min_tokens,
        sampling=sampling,
        logit_bias=[(int(id), value) for id, value in body.logit_bias.items()],
        seed=body.seed,
        max_logprobs=MAX_LOGPROBS,
        stop=[body.stop] if isinstance(body.stop, str) else body.stop,
        stop_token_ids=body.stop_token_ids,
        ignore_eos=body.ignore_eos,
        end_strings=body.end_strings,
        constraint=output_constraint(body),
    )


class ChoiceWriter(Protocol):
    """Writes one choice's events in a route's own form."""

    def whole(self, events: list[Event]) -> Json: ...

    def chunks(self, events: list[Event]) -> list[Json]: ...


class ReplyWriter:
    def __init__(
        self, frontend: Frontend, body: GenerationBody, id_prefix: str, kind: str, writer: Callable[[], ChoiceWriter]
    ) -> None:
        self._frontend, self._writer = frontend, writer
        self._with_usage = bool(body.stream_options and body.stream_options.include_usage)
        id, model = id_prefix + uuid.uuid4().hex, body.model or frontend.name
        self._head = {"id": id, "object": kind, "created": int(time.time()), "model": model}

    def whole(self, result: GenerationResult) -> Json:
        choices = [{"index": n, **self._writer().whole(it), **self._pieces(it)} for n, it in enumerate(result.choices)]
        return self._head | {"choices": choices, "usage": _usage(result.usage)}

    def stream(self, generation: Generation) -> Iterator[bytes]:
        """The server-sent events before `DONE`."""
        head = self._head | ({"usage": None} if self._with_usage else {})
        writers = [self._writer() for _ in generation.queries]
        for index, events in generation.stream():
            if chunks := writers[index].chunks(events):
                yield b"".join(sse(head | {"choices": [{"index": index, **chunk}]}) for chunk in chunks)
        if self._with_usage:
            yield sse(head | {"choices": [], "usage": _usage(generation.usage(generation.call.cached_tokens))})

    def _pieces(self, events: list[Event]) -> Json:
        """NeMo's clients also get the prompt's and the new tokens, spelled as `/generate` spells them."""
        if self._frontend.for_nemo_clients and (finish := finish_of(events)):
            return {"tokens": [self._frontend.tokenizer.piece(id) for id in (*finish.prompt_ids, *finish.token_ids)]}
        return {}


def sse(body: object) -> bytes:
    return b"data: " + orjson.dumps(body) + b"\n\n"


def alternative_text(data: bytes) -> str:
    """How a token that was not chosen is shown. One that is part of a character shows its bytes."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.prompt_tokens + usage.output_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
