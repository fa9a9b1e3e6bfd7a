"""A checked request on its way through the engine: its queries go in, and its events come out."""

from collections.abc import Iterator, Mapping, Sequence

from nemo_inference.engine.buffer import BatchBuffer
from nemo_inference.engine.call import Call, Caller
from nemo_inference.frontend.choices import Choice
from nemo_inference.frontend.events import Event, GenerationResult, Usage
from nemo_inference.frontend.request import GenerationRequest
from nemo_inference.query import Output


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
        """A choice's index and its new events, which may be none, each time that the engine sends it outputs."""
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
        return Usage(
            prompt_tokens=sum(len(self.queries[group[0]].prompt) for group in groups),
            cached_tokens=sum(min(cached_tokens.get(index, 0) for index in group) for group in groups),
            output_tokens=sum(len(choice.token_ids) for choice in self._choices),
        )

    def _by_prompt(self) -> list[range]:
        return [range(first, first + self._candidates) for first in range(0, len(self._choices), self._candidates)]
