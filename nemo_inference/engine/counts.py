"""The engine's metrics and each call's usage. They are plain numbers, because some change with every token."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field

from nemo_inference.engine.call import QueryState
from nemo_inference.query import Output

_SECONDS = [factor * 10.0**power for power in range(-3, 3) for factor in (1, 2.5, 5)]


class Histogram:
    def __init__(self, bounds: Sequence[float] = _SECONDS) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)  # up to each bound, and beyond the last
        self.sum = 0.0

    def add(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value


@dataclass
class Counts:
    prompt_tokens: int = 0
    new_tokens: int = 0
    cached_tokens: int = 0
    drafts: int = 0
    accepted_drafts: int = 0
    retries: int = 0
    stale_outputs: int = 0
    batch_size: Histogram = field(default_factory=lambda: Histogram([2**power for power in range(13)]))
    window: Histogram = field(default_factory=Histogram)
    queue: Histogram = field(default_factory=Histogram)
    first_token: Histogram = field(default_factory=Histogram)
    between_tokens: Histogram = field(default_factory=Histogram)
    whole_query: Histogram = field(default_factory=Histogram)

    def record_prefill(self, state: QueryState, now: float) -> None:
        """A prompt counts once, however often it is chunked or recomputed."""
        if not state.has_started:
            state.has_started = True
            state.call.prompt_tokens += len(state.query.prompt)
            self.prompt_tokens += len(state.query.prompt)
            self.queue.add(now - state.arrived_at)

    def record_output(self, state: QueryState, output: Output, now: float) -> None:
        """All of a step's outputs come with the same object as `now`."""
        if output.token is not None:
            self.new_tokens += 1
            state.call.new_tokens += 1
            if state.last_token_at is None:
                self.first_token.add(now - state.arrived_at)
                self.cached_tokens += output.cached_tokens
                state.call.cached_tokens[state.index] = output.cached_tokens
            else:
                self.accepted_drafts += state.last_token_at is now  # it came in one step with the token before it
                self.between_tokens.add(now - state.last_token_at)
            state.last_token_at = now
        if output.finish:
            self.whole_query.add(now - state.arrived_at)
