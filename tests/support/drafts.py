"""A tiny model is no slower than its draft model, which would therefore back off. This clock hides that."""

from contextlib import contextmanager
from unittest.mock import patch

from nemo_inference.engine import draft_proposer
from tests.support.runners import Wrapper


class _Timed(Wrapper):
    def __init__(self, runner, clock):
        self._runner, self._clock = runner, clock

    def collect(self):
        self._clock[0] += 1
        return self._runner.collect()


@contextmanager
def free_drafts():
    """Gives a wrapper for the runner, whose steps then take a second each, while a draft model takes next to none."""
    clock = [0.0]

    def now():
        clock[0] += 1e-3
        return clock[0]

    with patch.object(draft_proposer, "perf_counter", now):
        yield lambda runner: _Timed(runner, clock)
