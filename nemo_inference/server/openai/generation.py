"""What completions and chat share: a request becomes queries, and their outputs a reply or a stream."""

import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Protocol

import numpy as np
from flask import Response

from nemo_inference.engine.call import Call
from nemo_inference.engine.grammar import Grammar
from nemo_inference.engine.text import EndStrings, TextRules, TextStream, TokenBytes
from nemo_inference.errors import InvalidRequestError
from nemo_inference.query import Finish, LogitBias, Output, Query, Sampling, Scoring, StopRule
from nemo_inference.server.images import Embed
from nemo_inference.server.nemo.generation import split_end_strings
from nemo_inference.server.openai.choices import Choice, Token
from nemo_inference.server.openai.constraints import Constraint
from nemo_inference.server.openai.schemas import MAX_BIASES, GenerationBody
from nemo_inference.server.service import Service, seeded
from nemo_inference.server.visits import Visit, current
from nemo_inference.server.wire import describe, event, reply
from nemo_inference.tokenization.tokenizer import Tokenizer

MAX_LOGPROBS = 1 << 22  # in one reply, alternatives included

Json = dict[str, Any]


class Writer(Protocol):
    """Writes one choice in a route's own form."""

    def whole(self, tokens: list[Token], finish: Finish | None) -> Json: ...

    def chunks(self, tokens: list[Token], finish: Finish | None) -> list[Json]: ...


@dataclass(frozen=True)
class Generation:
    """A route's reading of its request."""

    id_prefix: str
    object: str
    writer: Callable[[], Writer]
    prompts: Sequence[Sequence[int]]
    max_tokens: int
    candidates: int  # for each prompt; if more than `n`, the likeliest are kept
    scoring: Scoring | None
    constraint: Constraint | None
    images: Embed = tuple  # of the one prompt; slow, so it is called after every check
    echoes: Sequence[Sequence[str]] | None = None
    drops_leading_space: bool = False
    answer_ends: Sequence[str] = ()  # stop strings that the chat format brings


class Plan:
    """A request's queries, and the way from their outputs to its reply. It needs no HTTP request."""

    def __init__(self, service: Service, body: GenerationBody, generation: Generation) -> None:
        _check(service, body, generation)
        self._service, self._generation, self._n = service, generation, body.n
        self._choices = _choices(service, body, generation)
        self.queries = [choice.query for choice in self._choices]
        self._head = {
            "id": generation.id_prefix + uuid.uuid4().hex,
            "object": generation.object,
            "created": int(time.time()),
            "model": body.model or service.name,
        }

    def whole(self, results: Sequence[list[Output]], cached_tokens: Mapping[int, int]) -> Json:
        choices = _whole(self._service, results, self._choices, self._generation, self._n)
        return self._head | {"choices": choices, "usage": _usage(cached_tokens, self._generation, self._choices)}

    def events(self, call: Call, with_usage: bool) -> Iterator[bytes]:
        head, choices = self._head | ({"usage": None} if with_usage else {}), self._choices
        writers = [self._generation.writer() for _ in choices]
        for index, outputs in call:
            if chunks := writers[index].chunks(choices[index].add(outputs), choices[index].finish):
                yield b"".join(event(head | {"choices": [{"index": index, **chunk}]}) for chunk in chunks)
        if with_usage:
            yield event(head | {"choices": [], "usage": _usage(call.cached_tokens, self._generation, choices)})


def respond(service: Service, body: GenerationBody, generation: Generation) -> Response:
    plan = Plan(service, body, generation)
    call = service.submit(plan.queries, body.stream)
    if not body.stream:
        return reply(plan.whole(call.results(), call.cached_tokens))
    events = plan.events(call, bool(body.stream_options and body.stream_options.include_usage))
    first = next(events)  # an error before it can still have its status
    stream = _with_ending(chain([first], events), current())
    return Response(stream, mimetype="text/event-stream", headers={"Cache-Control": "no-cache"})


def _check(service: Service, body: GenerationBody, generation: Generation) -> None:
    if body.stream_options and not body.stream:
        raise InvalidRequestError("stream_options", "it needs stream to be true")
    if body.min_tokens > generation.max_tokens:
        raise InvalidRequestError("min_tokens", f"it is more than the most tokens, {generation.max_tokens}")
    service.check_ids("stop_token_ids", body.stop_token_ids)
    service.check_ids("logit_bias", map(int, body.logit_bias))
    if (count := len(body.logit_bias) * len(generation.prompts) * generation.candidates) > MAX_BIASES:
        raise InvalidRequestError("logit_bias", f"the sequences have {count} entries in all; the limit is {MAX_BIASES}")
    for option in "min_tokens", "ignore_eos", "stop_token_ids":  # a grammar alone decides where its text may end
        if generation.constraint and getattr(body, option):
            raise InvalidRequestError(option, f"it cannot be used together with {generation.constraint.field}")
    if scoring := generation.scoring:
        lengths = [(len(prompt), service.most_tokens(prompt, generation.max_tokens)) for prompt in generation.prompts]
        positions = sum(most if scoring.prompt else most - prompt for prompt, most in lengths)
        if (count := positions * generation.candidates * (1 + scoring.top)) > MAX_LOGPROBS:
            raise InvalidRequestError(
                "logprobs", f"the request could need {count} of them; the limit is {MAX_LOGPROBS}"
            )


def _sampling(body: GenerationBody) -> Sampling:
    bias = {int(id): value for id, value in body.logit_bias.items()}
    return Sampling(
        logit_bias=LogitBias(np.array([*bias], np.int64), np.array([*bias.values()], np.float32)) if bias else None,
        repetition_penalty=body.repetition_penalty,
        frequency_penalty=body.frequency_penalty,
        presence_penalty=body.presence_penalty,
        temperature=body.temperature,
        top_k=max(0, body.top_k),
        top_p=body.top_p,
        min_p=body.min_p,
    )


def _choices(service: Service, body: GenerationBody, generation: Generation) -> list[Choice]:
    constraint = generation.constraint
    grammar = service.grammars.compile(constraint.field, constraint.lark()) if constraint else None
    stop_ids = frozenset(body.stop_token_ids).union(() if body.ignore_eos else service.eos_ids)
    asked = [body.stop] if isinstance(body.stop, str) else body.stop
    stops = [stop for stop in (*asked, *generation.answer_ends) if stop]
    token_bytes = _showing(service.tokenizer, generation.answer_ends)
    rules = TextRules(token_bytes, stops, body.min_tokens, stop_ids, generation.drops_leading_space)
    endings = split_end_strings(service.tokenizer, body.end_strings)
    images = generation.images()

    def query(prompt: Sequence[int], sampling: Sampling, grammar: Grammar | None) -> Query:
        stop_rules: list[StopRule] = [grammar.is_complete] if grammar else []
        stop_rules += [TextStream(rules).has_stopped] if stops else []
        stop_rules += [EndStrings(service.tokenizer.token_bytes, *endings)] if any(endings) else []
        allowed, max_tokens = grammar.allowed if grammar else None, max(1, generation.max_tokens)
        return Query(
            prompt, max_tokens, sampling, generation.scoring, body.min_tokens, stop_ids, stop_rules, allowed, images
        )

    owners = [n for n in range(len(generation.prompts)) for _ in range(generation.candidates)]
    settings = seeded(_sampling(body), body.seed, [generation.prompts[n] for n in owners])
    return [
        Choice(
            query(generation.prompts[n], sampling, grammar.fork() if grammar else None),
            rules,
            generation.echoes[n] if generation.echoes else None,
            scores_only=generation.max_tokens == 0,
        )
        for n, sampling in zip(owners, settings, strict=True)
    ]


def _showing(tokenizer: Tokenizer, markers: Sequence[str]) -> TokenBytes:
    """A special token has no text, but one that is a marker must match as a stop string."""
    if shown := {id: marker.encode() for marker in markers if (id := tokenizer.special_id(marker)) is not None}:
        return lambda id: shown.get(id) or tokenizer.token_bytes(id)
    return tokenizer.token_bytes


def _whole(
    service: Service, outputs: Sequence[list[Output]], choices: list[Choice], generation: Generation, n: int
) -> list[Json]:
    results = [(choice, choice.add(its)) for choice, its in zip(choices, outputs, strict=True)]
    kept = []
    for first in range(0, len(results), generation.candidates):
        candidates = results[first : first + generation.candidates]
        if n < len(candidates):
            candidates.sort(key=lambda result: -result[0].mean_logprob)
        kept += candidates[:n]
    return [
        {"index": index, **generation.writer().whole(tokens, choice.finish)}
        | ({"tokens": _pieces(service.tokenizer, choice, tokens)} if service.for_nemo_clients else {})
        for index, (choice, tokens) in enumerate(kept)
    ]


def _pieces(tokenizer: Tokenizer, choice: Choice, tokens: list[Token]) -> list[str]:
    """The prompt's and the new ones, as `/generate` gives them."""
    new = tokens[len(tokens) - choice.new_tokens :]
    return [tokenizer.piece(id) for id in (*choice.query.prompt, *(token.id for token in new))]


def _with_ending(events: Iterator[bytes], visit: Visit) -> Iterator[bytes]:
    try:
        yield from events
    except GeneratorExit:  # a write has found that the caller left
        visit.code = "cancelled"
        raise
    except Exception as error:  # the status has been sent, so the error is an event
        yield event(describe(error, visit)[1])
    yield b"data: [DONE]\n\n"


def _usage(cached_tokens: Mapping[int, int], generation: Generation, choices: list[Choice]) -> Json:
    prompt, completion = sum(map(len, generation.prompts)), sum(choice.new_tokens for choice in choices)
    # A prompt counts once, however many choices it has, so what they take from each other is not a hit.
    firsts = range(0, len(choices), generation.candidates)
    cached = sum(min(cached_tokens.get(first + n, 0) for n in range(generation.candidates)) for first in firsts)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
    }
