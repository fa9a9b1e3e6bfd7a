"""The batch buffer: where callers' threads and the engine's thread meet, under one lock."""

import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import NamedTuple

from nemo_inference.errors import CancelledError, DeadlineError, QueryError, QueueFullError
from nemo_inference.query import Output, Query, Ticket

# Waking a stream takes the GIL and a core from the next step. Where a step has many outputs, each
# stream therefore gets its tokens a few at a time; its first and its last go at once.
_PAUSE_PER_OUTPUT = 0.005
_LONGEST_PAUSE = 0.15


class Call:
    """One caller's queries. Iterating gives a query's index and its new outputs, until all have ended.

    A streaming call is woken as its tokens come, and any other once for each query.
    """

    def __init__(
        self, buffer: "BatchBuffer", streaming: bool, deadline: float | None, has_left: Callable[[], bool]
    ) -> None:
        self._buffer = buffer
        self.streaming = streaming
        self.deadline = deadline
        self.has_left = has_left
        self.tickets: list[Ticket] = []
        self.mailbox: SimpleQueue[tuple[int, list[Output]]] = SimpleQueue()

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
        self._buffer.end(self, CancelledError("the request was cancelled"))

    def _receive(self) -> tuple[int, list[Output]]:
        try:
            return self.mailbox.get(timeout=None if self.deadline is None else max(0, self.deadline - time.monotonic()))
        except Empty:  # the caller keeps its own time, so that it leaves even if a step is stuck
            self._buffer.expire()
            return self._receive()


@dataclass(slots=True)
class _Slot:
    ticket: Ticket
    call: Call
    index: int
    lane: "_Lane | None" = None
    unsent: list[Output] = field(default_factory=list)
    sent_at: float = -math.inf

    def flush(self) -> None:
        self.call.mailbox.put((self.index, self.unsent))
        self.unsent, self.sent_at = [], time.monotonic()


class Drained(NamedTuple):
    arrived: dict[Ticket, Query]
    retired: list[Ticket]  # from earlier drains, and no longer awaited


@dataclass(slots=True)
class _Lane:
    """A replica's share of the buffer."""

    bell: threading.Condition
    load: int = 0  # its unfinished queries
    next: Drained = field(default_factory=lambda: Drained({}, []))
    first_arrival: float = 0.0


class BatchBuffer:
    """With several replicas, a query goes to the one with the fewest, and waits here while all have a full batch."""

    def __init__(self, batch_size: int, queue_size: int, wait_window: float, replicas: int = 1) -> None:
        self.capacity = batch_size * replicas + queue_size
        self.stale_outputs = 0
        self._batch_size = batch_size
        self._wait_window = wait_window
        self._lock = threading.RLock()
        self._generation = 0
        self._free_ids = list(reversed(range(self.capacity)))
        self._slots: dict[int, _Slot] = {}
        self._lanes = [_Lane(threading.Condition(self._lock)) for _ in range(replicas)]
        self._most_load = batch_size if replicas > 1 else self.capacity
        self._unassigned: OrderedDict[Ticket, Query] = OrderedDict()
        self._closed: QueryError | None = None

    @property
    def closed(self) -> bool:
        return self._closed is not None

    def put(
        self,
        queries: Sequence[Query],
        streaming: bool = False,
        timeout: float | None = None,
        has_left: Callable[[], bool] = lambda: False,
    ) -> Call:
        """Accept all of the queries, or none. `has_left` is asked at each drain whether the caller has gone."""
        now = time.monotonic()
        call = Call(self, streaming, None if timeout is None else now + timeout, has_left)
        with self._lock:
            if self._closed:
                raise _copy(self._closed)
            if len(queries) > len(self._free_ids):
                raise QueueFullError(f"the server is full: it holds at most {self.capacity} queries at once")
            for index, query in enumerate(queries):
                ticket = Ticket(self._generation, self._free_ids.pop())
                self._slots[ticket.id] = _Slot(ticket, call, index)
                self._unassigned[ticket] = query
                call.tickets.append(ticket)
            self._assign()
        return call

    def drain(self, wait: bool, replica: int = 0) -> Drained | None:
        """Take what is new, as one batch generation. Returns None once the buffer is closed.

        With `wait`, block until a query comes, and then for the wait window or until a batch is full.
        """
        with self._lock:
            lane = self._lanes[replica]
            if wait:
                lane.bell.wait_for(lambda: self.closed or lane.next.arrived)
                lane.bell.wait_for(
                    lambda: self.closed or len(lane.next.arrived) >= self._batch_size,
                    lane.first_arrival + self._wait_window - time.monotonic(),
                )
            self.expire()
            drained, lane.next = lane.next, Drained({}, [])
            self._generation += 1
            return None if self.closed else drained

    def deliver(self, outputs: Sequence[Output]) -> None:
        with self._lock:
            for output in outputs:
                slot = self._slots.get(output.ticket.id)
                if slot is None or slot.ticket.generation != output.ticket.generation:
                    self.stale_outputs += 1
                else:
                    self._send(slot, output)
            due = time.monotonic() - min(_PAUSE_PER_OUTPUT * len(outputs), _LONGEST_PAUSE)
            for slot in self._slots.values():
                if slot.unsent and slot.call.streaming and slot.sent_at <= due:
                    slot.flush()
            self._assign()

    def end(self, call: Call, error: QueryError) -> None:
        """End those of a call's queries that have not ended."""
        with self._lock:
            for ticket in call.tickets:
                if (slot := self._slots.get(ticket.id)) and slot.call is call:
                    self._retire(slot, error)
            self._assign()

    def end_all(self, error: QueryError, replica: int) -> None:
        with self._lock:
            for slot in [slot for slot in self._slots.values() if slot.lane is self._lanes[replica]]:
                self._retire(slot, error)
            self._assign()

    def expire(self) -> None:
        """End the queries that nobody waits for any more."""
        with self._lock:
            now = time.monotonic()
            for call in {slot.call for slot in self._slots.values()}:
                if call.deadline is not None and call.deadline <= now:
                    self.end(call, DeadlineError("the request ran out of time"))
                elif call.has_left():
                    call.cancel()

    def close(self, error: QueryError) -> None:
        """End every query with this error, and refuse later ones with it."""
        with self._lock:
            self._closed = self._closed or error
            for slot in list(self._slots.values()):
                self._retire(slot, error)
            for lane in self._lanes:
                lane.bell.notify()

    def _assign(self) -> None:
        # Of equals, the last: the first replica shares its process with the callers' threads.
        while self._unassigned and (lane := min(reversed(self._lanes), key=lambda it: it.load)).load < self._most_load:
            ticket, query = self._unassigned.popitem(last=False)
            if not lane.next.arrived:
                lane.first_arrival = time.monotonic()
            lane.next.arrived[ticket] = query
            lane.load += 1
            self._slots[ticket.id].lane = lane
            lane.bell.notify()

    def _retire(self, slot: _Slot, error: QueryError) -> None:
        if not slot.lane:
            del self._unassigned[slot.ticket]
        elif slot.lane.next.arrived.pop(slot.ticket, None) is None:
            slot.lane.next.retired.append(slot.ticket)
        self._send(slot, Output(slot.ticket, error=_copy(error)))

    def _send(self, slot: _Slot, output: Output) -> None:
        """Take an output. A last one is the only way out for a query, and frees its id."""
        slot.unsent.append(output)
        if output.is_last:
            del self._slots[slot.ticket.id]
            self._free_ids.append(slot.ticket.id)
            if slot.lane:
                slot.lane.load -= 1
            slot.flush()


def _copy(error: QueryError) -> QueryError:
    """Raising an error adds to its traceback, so each thread raises its own."""
    return type(error)(*error.args)
