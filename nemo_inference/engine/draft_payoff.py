"""Whether a draft model pays, and how many tokens it should draft, from the acceptance and the times that were seen.

Times are counted in plain steps. A plain step has as many rows as the step at hand, and no draft token.
"""

from collections import defaultdict, deque
from statistics import median_low

_PROBING_SHARE = 0.01  # of the time, which a draft model that does not pay may spend on finding out if it now would
_PLAIN_EVERY = 64  # steps; a plain step's time drifts with the machine and the length of the text
_LONGEST_STEP = 8  # a longer one was held up by something else
_SHORTEST_STEP = 0.7  # a shorter one shows that the plain step was held up when it was timed
_BINS = 10  # of the draft model's confidence
_HOPED_FOR = 0.6  # a token's time with a draft model, until it is measured
_LEAST_SAVING = 0.1  # that is counted on, or a draft model that barely pays would never be measured again
_READ_PER_STEP = 24  # tokens of a prompt that the draft model reads in the time of one of its own steps
_MOST_RISE = 2  # a time counts as at most so many times the estimate, so that one stall does not end the drafting


class _Ratio:
    """Of two sums in which older terms count less. It begins as if `weight` terms had given `prior`."""

    def __init__(self, prior: float, weight: float, decay: float = 0.95) -> None:
        self._above, self._below, self._decay = prior * weight, weight, decay

    @property
    def value(self) -> float:
        return self._above / self._below

    def add(self, above: float, below: float = 1) -> None:
        self._above, self._below = self._decay * self._above + above, self._decay * self._below + below


class Acceptance:
    """How often a draft token is right, if those before it were."""

    def __init__(self) -> None:
        self._overall = _Ratio(0.7, 8, 0.99)
        self._by_confidence = [_Ratio(0.25 + 0.7 * (n + 0.5) / _BINS, 4, 0.98) for n in range(_BINS)]

    def chance(self, confidence: float | None = None) -> float:
        """`confidence` is the draft model's probability of its token, once that is known."""
        return (self._overall if confidence is None else self._bin(confidence)).value

    def record(self, confidence: float, is_right: bool) -> None:
        self._overall.add(is_right)
        self._bin(confidence).add(is_right)

    def _bin(self, confidence: float) -> _Ratio:
        return self._by_confidence[min(_BINS - 1, int(confidence * _BINS))]


class Payoff:
    def __init__(self) -> None:
        self._plain: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=3))  # seconds, by rows
        self._since_plain: dict[int, int] = {}
        self._token = _Ratio(_HOPED_FOR, 16)  # a sequence's time for a token, while the draft model drafts
        self._drafting = _Ratio(0.1, 1)  # a step of the draft model
        self._verifying = _Ratio(0.02, 4)  # what a draft token adds to a step
        self._credit = 0.0  # what probing may still spend

    @property
    def pays(self) -> bool:
        return self._token.value < 1

    def should_draft(self, rows: int) -> bool:
        is_known = self._since_plain.get(rows, _PLAIN_EVERY) < _PLAIN_EVERY
        return is_known and (self.pays or self._credit >= 0)

    def should_read(self, tokens: int, to_come: int, rows: int) -> bool:
        """Whether the draft model should catch up with so many tokens, for a sequence that will have so many more."""
        saving = max(_LEAST_SAVING, 1 - (self._token.value if self.pays else _HOPED_FOR))
        return tokens * min(1, self._drafting.value) / _READ_PER_STEP <= to_come * saving / rows

    def should_verify(self, chance: float, rows: int) -> bool:
        """For a draft token that is accepted with this chance."""
        return self._gain(chance, rows) > 0

    def should_go_on(self, chances: list[float], rows: int) -> bool:
        """Whether to run the draft model again, for more tokens that are accepted with these chances."""
        return sum(max(0, self._gain(chance, rows)) for chance in chances) > self._drafting.value

    def record_plain(self, rows: int, seconds: float) -> None:
        self._plain[rows].append(seconds)
        self._since_plain[rows] = 0
        self._credit = min(1, self._credit + _PROBING_SHARE)

    def record_reading(self, rows: int, seconds: float) -> None:
        self._spend(self._steps(rows, seconds))

    def record_drafting(self, rows: int, runs: int, seconds: float) -> None:
        self._drafting.add(min(self._steps(rows, seconds), _MOST_RISE * runs * self._drafting.value), runs)

    def record_step(self, rows: int, drafts: int, gained: float, drafting: float, verifying: float | None) -> None:
        """A step with so many draft tokens in all, in which a row gained so many tokens on average, and the
        seconds that drafting them took, and verifying them, if that could be timed."""
        if verifying is not None and self._steps(rows, verifying) < _SHORTEST_STEP:
            self._plain[rows].append(verifying)
        before = min(self._steps(rows, drafting), _LONGEST_STEP)
        during = expected = 1 + drafts * max(0, self._verifying.value)
        if verifying is not None:
            during = min(self._steps(rows, verifying), _LONGEST_STEP)
        self._since_plain[rows] += 1
        self._spend(before + during - gained)
        self._token.add(before + (during := min(during, _MOST_RISE * expected)), gained)
        if drafts:
            self._verifying.add(during - 1, drafts)
        else:
            self._verifying.add(0, 0.5)  # so that an estimate that is too high is tried again

    def _gain(self, chance: float, rows: int) -> float:
        return chance * min(1, self._token.value) / rows - max(0, self._verifying.value)

    def _steps(self, rows: int, seconds: float) -> float:
        return seconds / max(1e-9, median_low(self._plain[rows]))

    def _spend(self, steps: float) -> None:
        if not self.pays:
            self._credit = min(1, self._credit - steps)
