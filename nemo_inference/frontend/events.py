"""What the front end yields for each choice of a request. A protocol reads the events that it needs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nemo_inference.query import Finish


class Token(NamedTuple):
    id: int
    text: str  # its part of the raw text, tool calls included
    logprob: float | None  # None if not asked for, and for a prompt's first token
    top: dict[int, float]


class TokensEvent(NamedTuple):
    """The tokens from which the text and tool call events after it were read."""

    tokens: list[Token]
    echoed: int = 0  # this many of the first are the prompt's


class TextEvent(NamedTuple):
    text: str


class ReasoningEvent(NamedTuple):
    """A piece of the model's thought, without its markers. Where it is not separate, it comes as text."""

    text: str


class ToolCallEvent(NamedTuple):
    """A piece of a call's arguments. Only a call's first event has its name and id."""

    call: int  # counted from 0 within the choice
    name: str | None
    arguments: str
    id: str | None = None


class ScoresEvent(NamedTuple):
    """The log-probabilities of a request that is not detokenized."""

    logprobs: list[float]
    vocabulary_logprobs: list[NDArray[np.float32]]  # each [some positions, vocabulary]


class PromptScoresEvent(NamedTuple):
    """The prompt's tokens, without their texts, for a request with `prompt_logprobs`."""

    tokens: list[Token]


class FinishEvent(NamedTuple):
    """A choice's last event."""

    reason: Finish
    prompt_ids: Sequence[int]
    token_ids: list[int]
    called_tools: bool = False  # it stopped after at least one call, and none is cut short
    stop_string: str | None = None  # the one of the request's that ended the text


Event = TokensEvent | TextEvent | ReasoningEvent | ToolCallEvent | ScoresEvent | PromptScoresEvent | FinishEvent


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    reasoning_tokens: int = 0  # among the output tokens


class GenerationResult(NamedTuple):
    choices: list[list[Event]]  # `n` for each prompt
    usage: Usage


def tokens_of(events: Sequence[Event]) -> list[Token]:
    return [token for event in events if isinstance(event, TokensEvent) for token in event.tokens]


def new_ids_of(events: Sequence[Event]) -> list[int]:
    return [token.id for event in events if isinstance(event, TokensEvent) for token in event.tokens[event.echoed :]]


def text_of(events: Sequence[Event]) -> str:
    return "".join([event.text for event in events if isinstance(event, TextEvent)])


def reasoning_of(events: Sequence[Event]) -> str:
    return "".join([event.text for event in events if isinstance(event, ReasoningEvent)])


def finish_of(events: Sequence[Event]) -> FinishEvent | None:
    return events[-1] if events and isinstance(events[-1], FinishEvent) else None
