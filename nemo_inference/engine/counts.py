"""What the buffer counts, under its lock. Plain numbers, because some are touched for every token."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field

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
