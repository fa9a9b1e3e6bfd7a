"""Stream pacing: when a query's outputs are handed to its caller.

An event costs several times what a token costs. So among many streams each gets its tokens a few at a time, though
its first and its last go at once. Any other query gets them all at its end.
"""

from nemo_inference.engine.call import Call, QueryState
from nemo_inference.query import Output

_GAP_PER_STREAM = 0.045 / 256  # seconds that a stream's events may be apart, for each stream that is running
_LONGEST_GAP = 0.2


class StreamPacer:
    def __init__(self) -> None:
        self._unflushed: dict[QueryState, None] = {}  # streams with outputs to send
        self._streams = 0  # that have had a token, and have not ended

    def add(self, state: QueryState, output: Output) -> None:
        state.unsent.append(output)
        if state.call.streaming:
            self._unflushed[state] = None

    def flush(self, state: QueryState, now: float) -> bool:
        """Returns whether the outputs are left for `Call.relay`."""
        self._unflushed.pop(state, None)
        outputs, is_first = state.unsent, state.sent_at is None
        state.unsent, state.sent_at = [], now
        self._streams += state.call.streaming * (is_first - outputs[-1].is_last)
        return state.call.post(state.index, outputs, is_first or outputs[-1].is_last)

    def flush_due(self, now: float, step_seconds: float) -> list[Call]:
        """Flush the streams that cannot wait for another such step. Returns the calls to `relay`."""
        due = now + step_seconds - min(_GAP_PER_STREAM * self._streams, _LONGEST_GAP)
        states = [state for state in self._unflushed if state.sent_at is None or state.sent_at <= due]
        return [state.call for state in states if self.flush(state, now)]
