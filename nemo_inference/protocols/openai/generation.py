"""What completions and chat share: the common fields of a request, and the frame of a reply or a stream."""

import time
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Protocol

import orjson

from nemo_inference.errors import InvalidRequestError
from nemo_inference.frontend.constraints import (
    Constraint,
    JsonSchema,
    choice_constraint,
    grammar_constraint,
    json_value,
    regex_constraint,
)
from nemo_inference.frontend.events import Event, GenerationResult, PromptScoresEvent, Usage, finish_of
from nemo_inference.frontend.frontend import Frontend
from nemo_inference.frontend.generation import Generation
from nemo_inference.frontend.request import DEFAULTABLE, GenerationRequest
from nemo_inference.protocols.openai.leniency import NEVER_IGNORED
from nemo_inference.protocols.openai.schemas import GenerationBody, ResponseFormat
from nemo_inference.protocols.validation import UNSUPPORTED, log_refusal
from nemo_inference.query import Sampling

MAX_LOGPROBS = 1 << 22  # in one reply, alternatives included
DONE = b"data: [DONE]\n\n"
_REQUEST_FIELDS = (  # passed on as they are
    *("n", "min_tokens", "seed", "stop_token_ids", "ignore_eos", "end_strings", "skip_special_tokens", "bad_words"),
    *("prompt_logprobs", "truncation_side", "cache_salt", "model"),
)
_SAMPLING_FIELDS = "repetition_penalty", "frequency_penalty", "presence_penalty", "temperature", "top_p", "min_p"

Json = dict[str, Any]


def common_request(body: GenerationBody) -> "partial[GenerationRequest]":
    """Call it with the route's own fields."""
    if body.stream_options and not body.stream:
        raise InvalidRequestError("stream_options", "it needs stream to be true")
    if body.prompt_logprobs is not None and body.stream:
        raise InvalidRequestError("prompt_logprobs", "it cannot be used together with stream")
    if dropped := sorted(NEVER_IGNORED.intersection(body.model_extra or ())):
        raise log_refusal(InvalidRequestError(dropped[0], UNSUPPORTED))
    return partial(
        GenerationRequest,
        **{name: getattr(body, name) for name in _REQUEST_FIELDS},
        sampling=Sampling(top_k=max(0, body.top_k), **{name: getattr(body, name) for name in _SAMPLING_FIELDS}),
        unset=DEFAULTABLE - {name.replace("max_completion_tokens", "max_tokens") for name in body.model_fields_set},
        logit_bias=[(int(id), value) for id, value in body.logit_bias.items()],
        max_logprobs=MAX_LOGPROBS,
        stop=[body.stop] if isinstance(body.stop, str) else body.stop,
        include_stop=body.include_stop_str_in_output,
        allowed_token_ids=body.allowed_token_ids or (),
        truncate_prompt=body.truncate_prompt_tokens,
        constraint=output_constraint(body),
    )


def output_constraint(body: GenerationBody) -> Constraint | None:
    structured = body.structured_outputs
    schemas: dict[str, JsonSchema | None] = {
        "response_format": _format_schema(body.response_format),
        "structured_outputs.json": structured.json_schema,
        "structured_outputs.json_object": {"type": "object"} if structured.json_object else None,
        "guided_json": body.guided_json,
    }
    patterns = {"structured_outputs.regex": structured.regex, "guided_regex": body.guided_regex}
    choices = {"structured_outputs.choice": structured.choice, "guided_choice": body.guided_choice}
    grammars = {"structured_outputs.grammar": structured.grammar, "guided_grammar": body.guided_grammar}
    strict = bool((named := body.response_format and body.response_format.json_schema) and named.strict)
    asked = [
        *(Constraint(field, json_value(field, it, strict)) for field, it in schemas.items() if it is not None),
        *(regex_constraint(field, pattern) for field, pattern in patterns.items() if pattern is not None),
        *(choice_constraint(field, texts) for field, texts in choices.items() if texts),
        *(grammar_constraint(field, text) for field, text in grammars.items() if text is not None),
    ]
    if len(asked) > 1:
        raise InvalidRequestError(asked[1].field, f"it cannot be used together with {asked[0].field}")
    return asked[0] if asked else None


def _format_schema(format: ResponseFormat | None) -> JsonSchema | None:
    if format is None:
        return None
    if (format.type == "json_schema") != (format.json_schema is not None):
        raise InvalidRequestError("response_format.json_schema", "it goes with the type json_schema, and with no other")
    if format.json_schema:
        return format.json_schema.json_schema
    return {"type": "object"} if format.type == "json_object" else None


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
        self._is_continuous = bool(body.stream_options and body.stream_options.continuous_usage_stats)
        self._with_ids, self._is_chat = body.return_token_ids, kind.startswith("chat")
        id, model = id_prefix + uuid.uuid4().hex, body.model or frontend.name
        self._head = {"id": id, "object": kind, "created": int(time.time()), "model": model}

    def whole(self, result: GenerationResult) -> Json:
        choices = [{"index": n, **self._writer().whole(it), **self._pieces(it)} for n, it in enumerate(result.choices)]
        reply = self._head | {"choices": choices, "usage": _usage(result.usage)}
        for choice, events in zip(choices, result.choices, strict=True):
            holder = reply if self._is_chat else choice  # a chat has one prompt, and vLLM gives it once
            for scores in (it for it in events if isinstance(it, PromptScoresEvent)):
                holder["prompt_logprobs"] = self._prompt_logprobs(scores)
            if self._with_ids and (finish := finish_of(events)):
                holder["prompt_token_ids"] = list(finish.prompt_ids)
        return reply

    def stream(self, generation: Generation) -> Iterator[bytes]:
        """The server-sent events before `DONE`."""
        head = self._head | ({"usage": None} if self._with_usage else {})
        writers = [self._writer() for _ in generation.queries]
        unsent = dict(enumerate(generation.queries)) if self._with_ids else {}  # choices that have had no chunk yet
        for index, events in generation.stream():
            chunks = writers[index].chunks(events)
            if self._with_usage and self._is_continuous:
                head["usage"] = _usage(generation.usage(generation.call.cached_tokens))
            bodies: list[Json] = [head | {"choices": [{"index": index, **chunk}]} for chunk in chunks]
            if bodies and (query := unsent.pop(index, None)):
                (bodies[0] if self._is_chat else bodies[0]["choices"][0])["prompt_token_ids"] = list(query.prompt)
            yield b"".join(map(sse, bodies))
        if self._with_usage:
            yield sse(head | {"choices": [], "usage": _usage(generation.usage(generation.call.cached_tokens))})

    def _prompt_logprobs(self, scores: PromptScoresEvent) -> list[Json | None]:
        """Each position's own token comes first. It has a rank only if it is among the alternatives."""
        positions: list[Json | None] = [None]
        for token in scores.tokens[1:]:
            ranks, text = {id: rank for rank, id in enumerate(token.top, 1)}, self._frontend.tokenizer.visible_bytes
            entries = (
                (str(id), {"logprob": logprob, "rank": ranks.get(id), "decoded_token": alternative_text(text(id))})
                for id, logprob in {token.id: token.logprob, **token.top}.items()
            )
            positions.append(dict(entries))
        return positions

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
    details = {"completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens}}
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.prompt_tokens + usage.output_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    } | (details if usage.reasoning_tokens else {})
