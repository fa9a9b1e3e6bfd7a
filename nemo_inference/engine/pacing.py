"""Stream pacing: when a query's outputs are handed to its caller's thread.

Waking a thread takes the GIL and a core from the next step. So when steps have many outputs, each stream gets
its tokens a few at a time, though its first and its last go at once. Any other query gets them all at its end.
"""

from nemo_inference.engine.call import QueryState
from nemo_inference.query import Output

_INTERVAL_PER_OUTPUT = 0.005  # seconds between a stream's flushes, for each output of the step
_LONGEST_INTERVAL = 0.15


class StreamPacer:
    def __init__(self) -> None:
        self._unflushed: dict[QueryState, None] = {}  # streams with outputs to send

    def add(self, state: QueryState, output: Output) -> None:
        state.unsent.append(output)
        if state.call.streaming:
            self._unflushed[state] = None

    def flush(self, state: QueryState, now: float) -> None:
        self._unflushed.pop(state, None)
        state.call.mailbox.put((state.index, state.unsent))
        state.call.caller.on_mail()
        state.unsent, state.sent_at = [], now

    def flush_due(self, step_outputs: int, now: float) -> None:
        due = now - min(_INTERVAL_PER_OUTPUT * step_outputs, _LONGEST_INTERVAL)
        for state in [state for state in self._unflushed if state.sent_at <= due]:
            self.flush(state, now)
