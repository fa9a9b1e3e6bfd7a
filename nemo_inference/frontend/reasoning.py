"""Sorts a chat reply into its thought, its answer and its tool calls, as its tokens arrive."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cache
from typing import NamedTuple

import regex

from nemo_inference.frontend import formats
from nemo_inference.frontend.constraints import MOST_WHITESPACE
from nemo_inference.frontend.events import Event, ReasoningEvent, TextEvent
from nemo_inference.frontend.formats import GAP, ThoughtFormat, pattern
from nemo_inference.frontend.tool_calls import CallReader, CallRules

_NEWLINES = rf"\n{{0,{MOST_WHITESPACE}}}"
_MARKER_STARTS = frozenset("\n<[")


class Phase(Enum):
    START = "start"  # a thought may begin
    THOUGHT = "thought"
    ANSWER = "answer"


@dataclass(frozen=True)
class ThoughtRules:
    format: ThoughtFormat
    symbols: Mapping[int, str]  # of the markers that are special tokens, by id
    phase: Phase = Phase.START  # in which the prompt leaves the reply
    separate: bool = False
    is_constrained: bool = False  # the answer is then never searched for markup that the format can do without
    trims_answer: bool = True  # of the newlines that follow a separate thought


class Span(NamedTuple):
    text: str
    is_thought: bool


@cache
def _start(format: ThoughtFormat) -> "regex.Pattern[str]":
    return regex.compile(GAP + pattern(format.open))


@cache
def _close(format: ThoughtFormat) -> "regex.Pattern[str]":
    return regex.compile(_NEWLINES + pattern(format.close))


@cache
def _markup(format: ThoughtFormat, with_wrappers: bool) -> "regex.Pattern[str]":
    """Within an answer, only special tokens begin a thought. The same marker as ordinary text is a quotation."""
    wrappers = tuple(filter(None, (format.answer, *format.wrappers))) if with_wrappers else ()
    opening = f"(?P<open>{pattern(format.open, spelled=False)})"
    return regex.compile(f"{opening}|{formats.any_of(wrappers)}" if wrappers else opening)


class ThoughtReader:
    """The engine's token filter and the reply each run one, so they agree on where the thought ends."""

    def __init__(self, rules: ThoughtRules) -> None:
        self.phase = rules.phase
        self.tokens = 0  # of thought, with its markers
        self.held = ""  # the end of the text, which may be the start of a marker
        self._rules = rules
        self._starting = 0  # tokens that may be part of the opening marker
        self._trims = rules.separate and rules.phase is Phase.THOUGHT

    def add(self, token: int, text: str, final: bool = False) -> list[Span]:
        was, spans = self.phase, list[Span]()
        is_plain = token not in self._rules.symbols and _MARKER_STARTS.isdisjoint(text)
        if is_plain and text and not self.held and was is not Phase.START:  # nearly every token
            self._trims, self.tokens = False, self.tokens + (was is Phase.THOUGHT)
            return [Span(text, was is Phase.THOUGHT)]
        self.held += self._rules.symbols.get(token, text)
        while self.held:
            before = len(self.held), self.phase
            spans += self._read(final)
            if (len(self.held), self.phase) == before:
                break
        self._starting += was is Phase.START
        if Phase.THOUGHT in (was, self.phase):
            self.tokens += self._starting if was is Phase.START else 1
        return [span for span in spans if span.text]

    def _read(self, final: bool) -> list[Span]:
        rules, is_thought = self._rules, self.phase is Phase.THOUGHT
        if self._trims:
            self.held = self.held.lstrip("\n")
            self._trims = not self.held
        if self.phase is Phase.START:
            found = _start(rules.format).match(self.held, partial=not final, concurrent=False)
            self.phase = self.phase if found else Phase.ANSWER
            return self._turn(found.end(), Phase.THOUGHT) if found and not found.partial else []
        with_wrappers = rules.separate and (not rules.is_constrained or bool(rules.format.answer))
        markers = _close(rules.format) if is_thought else _markup(rules.format, with_wrappers)
        found = formats.earliest(markers, self.held, final)
        spans = [Span(self._take(found.start() if found else len(self.held)), is_thought)]
        if not found or found.partial:
            return spans
        if is_thought or found["open"]:
            return spans + self._turn(len(found[0]), Phase.ANSWER if is_thought else Phase.THOUGHT)
        self._take(len(found[0]))
        return spans

    def _turn(self, length: int, phase: Phase) -> list[Span]:
        """Passes a marker."""
        marker, self.phase = self._take(length), phase
        self._trims = self._rules.separate and (phase is Phase.THOUGHT or self._rules.trims_answer)
        return [] if self._rules.separate else [Span(marker.translate(formats.SPELLED), True)]

    def _take(self, count: int) -> str:
        taken, self.held = self.held[:count], self.held[count:]
        return taken


class ReplyReader:
    """Nothing within a thought counts as a call."""

    def __init__(self, thought: ThoughtRules, calls: CallRules | None, skip_special_tokens: bool = True) -> None:
        self._specials = formats.HIDDEN if skip_special_tokens else formats.SPELLED
        self._thought, self._separate = ThoughtReader(thought), thought.separate
        self._calls = CallReader(calls, self._specials) if calls else None

    @property
    def reasoning_tokens(self) -> int:
        return self._thought.tokens

    @property
    def has_whole_calls(self) -> bool:
        return bool(self._calls and self._calls.has_whole_calls)

    def add(self, token: int, text: str, final: bool = False) -> list[Event]:
        events: list[Event] = []
        for span in self._thought.add(token, text, final):
            if self._calls and not span.is_thought:
                events += self._calls.add(span.text, final=False)
            elif shown := span.text.translate(self._specials):
                events.append(ReasoningEvent(shown) if span.is_thought and self._separate else TextEvent(shown))
        return [*events, *self._calls.add("", final=True)] if self._calls and final else events
