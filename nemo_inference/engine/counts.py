"""The engine's metrics and each call's usage. They are plain numbers, because some change with every token."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from operator import add
from typing import Any, Protocol

from nemo_inference.engine.call import QueryState
from nemo_inference.query import Output

_SECONDS = tuple(factor * 10.0**power for power in range(-3, 3) for factor in (1, 2.5, 5))


@dataclass
class Histogram:
    bounds: Sequence[float] = _SECONDS
    counts: list[int] = field(default_factory=list)  # up to each bound, and beyond the last
    sum: float = 0.0

    def __post_init__(self) -> None:
        self.counts = self.counts or [0] * (len(self.bounds) + 1)

    def __add__(self, other: "Histogram") -> "Histogram":
        return Histogram(self.bounds, [*map(add, self.counts, other.counts)], self.sum + other.sum)

    def add(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value


class _SchedulerView(Protocol):
    preemptions: int

    @property
    def running(self) -> int: ...

    @property
    def cache_use(self) -> float: ...


@dataclass
class Counts:
    """Those of a job's processes add up."""

    prompt_tokens: int = 0
    new_tokens: int = 0
    cached_tokens: int = 0
    drafts: int = 0
    accepted_drafts: int = 0
    retries: int = 0
    stale_outputs: int = 0
    preemptions: int = 0
    batch_size: Histogram = field(default_factory=lambda: Histogram([2**power for power in range(13)]))
    window: Histogram = field(default_factory=Histogram)
    queue: Histogram = field(default_factory=Histogram)
    first_token: Histogram = field(default_factory=Histogram)
    between_tokens: Histogram = field(default_factory=Histogram)
    whole_query: Histogram = field(default_factory=Histogram)
    replies: dict[tuple[str, int], int] = field(default_factory=dict)  # to HTTP requests, by route and status
    refusals: dict[str, int] = field(default_factory=dict)  # by error code
    queries: int = 0  # this and the rest say how things are now
    running: int = 0
    encoding: int = 0  # requests whose images are not yet embeddings, and which so have no queries
    replicas: int = 0
    cache_use: float = 0.0  # the sum of the replicas' shares

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(**{name: _plus(value, getattr(other, name)) for name, value in vars(self).items()})

    def totals(self) -> "Counts":
        """What still holds when its process has ended."""
        return replace(self, queries=0, running=0, encoding=0, replicas=0, cache_use=0.0)

    def with_schedulers(self, schedulers: Sequence[_SchedulerView]) -> "Counts":
        parts = (Counts(preemptions=it.preemptions, running=it.running, cache_use=it.cache_use) for it in schedulers)
        return sum(parts, replace(self, replicas=len(schedulers)))

    def record_prefill(self, state: QueryState, now: float) -> None:
        """A prompt counts once, however often it is chunked or recomputed."""
        if not state.has_started:
            state.has_started = True
            state.call.prompt_tokens += len(state.query.prompt)
            self.prompt_tokens += len(state.query.prompt)
            self.queue.add(now - state.arrived_at)

    def record_output(self, state: QueryState, output: Output, now: float) -> None:
        """All of a step's outputs come with the same object as `now`."""
        state.scored += len(output.logprobs)
        if output.token is not None:
            state.tokens.append(output.token)
            state.is_suspect = False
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


def _plus(one: Any, other: Any) -> Any:
    return {key: one.get(key, 0) + other.get(key, 0) for key in one | other} if isinstance(one, dict) else one + other
