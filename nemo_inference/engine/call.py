"""A caller's end of the batch buffer: who it is, its call, and the state of each of the call's queries."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Protocol

from nemo_inference.engine.wakeups import Sleeper, this_thread
from nemo_inference.errors import CancelledError, DeadlineError, QueryError
from nemo_inference.query import Output, Query, Ticket

_CANCELLED = "the request was cancelled"


@dataclass(frozen=True)
class Caller:
    client: str = ""
    most_queries: float = math.inf  # that this client may have in the buffer at once
    deadline: float | None = None  # by `time.monotonic`
    has_left: Callable[[], bool] = lambda: False  # asked between steps
    tenant: str = ""  # these two as in `Owner`
    background: bool = False
    on_mail: Callable[[], None] = lambda: None  # called under the buffer's lock when outputs reach the mailbox

    def lapse(self, now: float) -> QueryError | None:
        """The error that ends its queries, if its deadline has passed or it has left."""
        if self.deadline is not None and self.deadline <= now:
            return DeadlineError("the request ran out of time (timeout, or --request-timeout)")
        return CancelledError(_CANCELLED) if self.has_left() else None


class _Buffer(Protocol):
    def end(self, call: "Call", error: QueryError) -> None: ...

    def expire(self) -> None: ...

    def mark_unread(self, call: "Call", is_unread: bool) -> None: ...


@dataclass(eq=False)
class Call:
    """One caller's queries. Iterating gives a query's index and its new outputs, until all have ended.

    A streaming call is woken as its tokens come, and any other once for each query.
    """

    buffer: _Buffer
    caller: Caller
    streaming: bool
    tickets: list[Ticket] = field(default_factory=list)
    mailbox: SimpleQueue[tuple[int, list[Output]]] = field(default_factory=SimpleQueue)
    prompt_tokens: int = 0
    new_tokens: int = 0
    cached_tokens: dict[int, int] = field(default_factory=dict)  # prefix cache hits by query, from its first token on
    weight_version: str | None = None  # that all its queries run on; set before their first output
    ended: int = 0  # of its queries, those that have left the buffer
    is_unread: bool = False
    _sleeper: Sleeper | None = None
    _send_next: Callable[[], bool] | None = None
    _relaying: threading.Lock = field(default_factory=threading.Lock)

    def __iter__(self) -> Iterator[tuple[int, list[Output]]]:
        unfinished = len(self.tickets)
        try:
            while unfinished:
                index, outputs = self._receive()
                if error := outputs[-1].error:
                    if len(outputs) > 1:
                        yield index, outputs[:-1]
                    raise error
                unfinished -= outputs[-1].is_last
                yield index, outputs
        finally:
            self.cancel()

    def results(self) -> list[list[Output]]:
        """All the outputs of each query."""
        results: list[list[Output]] = [[] for _ in self.tickets]
        for index, outputs in self:
            results[index] += outputs
        return results

    def cancel(self) -> None:
        if self.ended < len(self.tickets):
            self.buffer.end(self, CancelledError(_CANCELLED))

    def mark_unread(self, is_unread: bool) -> None:
        """While its reply is unread, its queries count against its client even after they have ended."""
        self.buffer.mark_unread(self, is_unread)

    def post(self, index: int, outputs: list[Output], needs_thread: bool) -> bool:
        """Under the buffer's lock. Returns whether the mail is left for `relay`, and the caller is not woken."""
        self.mailbox.put((index, outputs))
        self.ended += outputs[-1].is_last  # after the mail and before the wake-up, or `_sleep` could miss both
        self.caller.on_mail()
        if self._send_next and not needs_thread:
            return True
        self._wake()
        return False

    def lend(self, send_next: Callable[[], bool]) -> None:
        """Sleep, while `relay` calls `send_next` for each mail. That takes one mail, or returns False to wake us."""
        self._sleeper, self._send_next = this_thread(), send_next
        self._sleep()
        with self._relaying:
            self._send_next = None

    def relay(self) -> None:
        """In the thread that delivers outputs, outside the buffer's lock."""
        with self._relaying:
            while self._send_next and not self.mailbox.empty():
                if not self._send_next():
                    self._wake()
                    return

    def _wake(self) -> None:
        if sleeper := self._sleeper:
            self._sleeper = None
            sleeper.wake()

    def _sleep(self) -> None:
        self._sleeper = sleeper = this_thread()
        if self.ended < len(self.tickets) and self.mailbox.empty():
            deadline = self.caller.deadline
            sleeper.sleep(None if deadline is None else max(0, deadline - time.monotonic()))
        self._sleeper = None

    def _receive(self) -> tuple[int, list[Output]]:
        while self.mailbox.empty():
            self._sleep()
            if self.mailbox.empty() and (self.caller.deadline or math.inf) <= time.monotonic():
                self.buffer.expire()  # the caller enforces its own deadline, so that it leaves even if a step is stuck
        return self.mailbox.get()


@dataclass(slots=True, eq=False)
class QueryState:
    """The buffer's record of one unfinished query. Times are by `time.monotonic`."""

    ticket: Ticket
    query: Query
    call: Call
    index: int  # among the call's queries
    arrived_at: float
    replica: int | None = None  # once it is routed
    has_started: bool = False  # on any replica
    is_computed: bool = False  # it has been in a step of the replica that it is on
    is_suspect: bool = False  # as in `Progress`
    tokens: list[int] = field(default_factory=list)
    scored: int = 0
    last_token_at: float | None = None
    unsent: list[Output] = field(default_factory=list)
    sent_at: float | None = None
