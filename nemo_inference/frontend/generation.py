"""A checked request on its way through the engine: its queries go in, and its events come out."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from nemo_inference.engine.buffer import BatchBuffer
from nemo_inference.engine.call import Call, Caller
from nemo_inference.engine.text import TextRules, TextStream
from nemo_inference.frontend.events import (
    Event,
    FinishEvent,
    GenerationResult,
    PromptScoresEvent,
    ScoresEvent,
    TextEvent,
    Token,
    TokensEvent,
    Usage,
)
from nemo_inference.frontend.reasoning import ReplyReader
from nemo_inference.frontend.request import GenerationRequest
from nemo_inference.query import Finish, Output, Query


class Choice:
    """Streamed and unstreamed replies both come from here, so they cannot differ."""

    def __init__(
        self,
        query: Query,
        request: GenerationRequest,
        rules: TextRules,
        echo: Sequence[str],
        reader: ReplyReader | None,
    ) -> None:
        """`echo` has each prompt token's text."""
        self.query = query
        self.token_ids: list[int] = []
        self._request, self._echo, self._reader = request, echo, reader
        self._finish: Finish | None = None
        self._logprob_sum = 0.0
        self._text = TextStream(rules) if request.detokenize else None
        self._in_prompt = bool(echo) or request.prompt_logprobs is not None
        self._scores: deque[tuple[float | None, dict[int, float]]] = deque([(None, {})] if self._in_prompt else [])
        self._unsettled: deque[int] = deque()

    @property
    def reasoning_tokens(self) -> int:
        return self._reader.reasoning_tokens if self._reader else 0

    @property
    def mean_logprob(self) -> float:
        return self._logprob_sum / max(1, len(self.token_ids))

    def add(self, outputs: list[Output]) -> list[Event]:
        events = self._text_events(self._text, outputs) if self._text else self._score_events(outputs)
        if self._finish:
            called = self._finish is Finish.STOP and bool(self._reader and self._reader.has_whole_calls)
            matched = self._text.stop_string if self._text else None
            stop_string = matched if matched in self._request.stop else None  # and not the chat format's own
            events.append(FinishEvent(self._finish, self.query.prompt, self.token_ids, called, stop_string))
        return events

    def _score_events(self, outputs: list[Output]) -> list[Event]:
        self.token_ids += [output.token for output in outputs if output.token is not None]
        self._finish = outputs[-1].finish
        tables = [output.vocabulary_logprobs for output in outputs if output.vocabulary_logprobs is not None]
        return [ScoresEvent([value for output in outputs for value in output.logprobs], tables)]

    def _text_events(self, text: TextStream, outputs: list[Output]) -> list[Event]:
        tokens: list[Token] = []
        events: list[Event] = []
        echoed = 0
        for output in outputs:
            if output.logprobs:
                self._scores += zip(output.logprobs, output.top_logprobs, strict=True)
            if output.token is None:
                continue
            if self._in_prompt:
                events += self._prompt_scores()
                tokens += map(self._token, self.query.prompt, self._echo)
                echoed = len(tokens)
            if self._request.max_tokens == 0:  # the query made a token only because it must
                self._finish = Finish.LENGTH
                break
            tokens += (settled := self._settled(text, output.token, output))
            if self._reader:
                events += self._read(self._reader, settled, text.stopped)
        if not self._reader and (plain := "".join([token.text for token in tokens])):
            events.append(TextEvent(plain))
        return [TokensEvent(tokens, echoed), *events] if tokens else events

    def _prompt_scores(self) -> list[Event]:
        """Leaves the prompt's scores in the queue if they are to be echoed."""
        self._in_prompt = False
        if (count := self._request.prompt_logprobs) is None:
            return []
        scores = zip(self.query.prompt, self._scores, strict=False)
        event = PromptScoresEvent([Token(id, "", logprob, _likeliest(top, count)) for id, (logprob, top) in scores])
        if not self._echo:
            self._scores = deque([*self._scores][len(self.query.prompt) :])
        return [event]

    def _settled(self, text: TextStream, token: int, output: Output) -> list[Token]:
        """The tokens whose text can no longer turn out to be part of a stop string."""
        self.token_ids.append(token)
        if output.logprobs:
            self._logprob_sum += output.logprobs[-1]
        self._unsettled.append(token)
        parts = text.add(token, final=output.is_last)
        self._finish = Finish.STOP if text.stopped else output.finish
        return [self._token(self._unsettled.popleft(), part) for part in parts]

    def _read(self, reader: ReplyReader, tokens: list[Token], is_cut: bool) -> list[Event]:
        last, events = len(tokens) - 1, list[Event]()
        kept = max((n for n, token in enumerate(tokens) if token.text), default=-1) if is_cut else last
        for n, token in enumerate(tokens):
            is_shown = n <= kept and token.id not in self.query.stop_ids  # or else it is not read as a marker
            events += reader.add(token.id if is_shown else -1, token.text, n == last and self._finish is not None)
        return events

    def _token(self, id: int, text: str) -> Token:
        if not self.query.scoring:
            return Token(id, text, None, {})
        logprob, top = self._scores.popleft()
        scoring = self._request.scoring
        return Token(id, text, logprob, _likeliest(top, scoring.top)) if scoring else Token(id, text, None, {})


def _likeliest(top: dict[int, float], count: int) -> dict[int, float]:
    """A query has as many alternatives as the prompt or the output needs, whichever is more."""
    return top if len(top) <= count else dict(islice(top.items(), count))


class Generation:
    """`Frontend.prepare` makes one. Call `submit` and then `stream` or `result`, or run the `queries` yourself."""

    call: Call

    def __init__(self, buffer: BatchBuffer, caller: Caller, request: GenerationRequest, choices: list[Choice]) -> None:
        self._buffer, self._caller, self._choices = buffer, caller, choices
        self._n, self._candidates = request.n, request.candidates
        self.queries = [choice.query for choice in choices]

    def submit(self, streaming: bool = False) -> Call:
        self.call = self._buffer.put(self.queries, streaming, self._caller)
        return self.call

    def stream(self) -> Iterator[tuple[int, list[Event]]]:
        """A choice's index and its new events, which may be none, each time that the engine sends it outputs.

        A protocol's stream yields once for each of these, if only an empty string.
        """
        for index, outputs in self.call:
            yield index, self._choices[index].add(outputs)

    def result(self) -> GenerationResult:
        return self.result_from(self.call.results(), self.call.cached_tokens)

    def run_in_parts(self) -> GenerationResult:
        """In place of `submit` and `result`, for more queries than the buffer may hold. Cache hits are not counted."""
        outputs: list[list[Output]] = []
        for first in range(0, len(self.queries), size := self._buffer.capacity):
            outputs += self._buffer.put(self.queries[first : first + size], caller=self._caller).results()
        return self.result_from(outputs, {})

    def result_from(self, outputs: Sequence[list[Output]], cached_tokens: Mapping[int, int]) -> GenerationResult:
        """From all the outputs of each query, and its prefix cache hits by its index."""
        events = [choice.add(its) for choice, its in zip(self._choices, outputs, strict=True)]
        kept = []
        for group in self._by_prompt():
            ranked = sorted(group, key=lambda it: -self._choices[it].mean_logprob) if self._n < len(group) else group
            kept += [events[index] for index in ranked[: self._n]]
        return GenerationResult(kept, self.usage(cached_tokens))

    def usage(self, cached_tokens: Mapping[int, int]) -> Usage:
        """A prompt counts once, however many choices it has, so blocks that those share are not cache hits."""
        groups = self._by_prompt()
        prompt_tokens = sum(len(self.queries[group[0]].prompt) for group in groups)
        hits = sum(min(cached_tokens.get(index, 0) for index in group) for group in groups)
        output_tokens = sum(len(choice.token_ids) for choice in self._choices)
        return Usage(prompt_tokens, hits, output_tokens, sum(choice.reasoning_tokens for choice in self._choices))

    def _by_prompt(self) -> list[range]:
        return [range(first, first + self._candidates) for first in range(0, len(self._choices), self._candidates)]
