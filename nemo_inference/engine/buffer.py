"""The batch buffer: where callers' threads and the engine's thread meet, under one lock."""

import copy
import math
import threading
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import NamedTuple

from nemo_inference.engine.call import Call, Caller
from nemo_inference.engine.counts import Counts
from nemo_inference.engine.fairness import FairQueue
from nemo_inference.errors import ClientFullError, QueryError, QueueFullError
from nemo_inference.query import Output, Owner, Query, Ticket
from nemo_inference.step import Step

# Waking a stream takes the GIL and a core from the next step. Where a step has many outputs, each
# stream therefore gets its tokens a few at a time; its first and its last go at once.
_PAUSE_PER_OUTPUT = 0.005
_LONGEST_PAUSE = 0.15

# Asking each caller whether it has left takes a microsecond, so a long queue is not asked at every drain.
_SHORT_QUEUE = 64
_SWEEP_PAUSE_PER_QUERY = 0.0002

_ANYONE = Caller()


@dataclass(slots=True, eq=False)
class _Slot:
    ticket: Ticket
    query: Query
    call: Call
    index: int
    arrived_at: float
    lane: "_Lane | None" = None
    has_started: bool = False
    token_at: float | None = None
    unsent: list[Output] = field(default_factory=list)
    sent_at: float = -math.inf

    def flush(self) -> None:
        self.call.mailbox.put((self.index, self.unsent))
        self.call.caller.on_mail()
        self.unsent, self.sent_at = [], time.monotonic()


class Drained(NamedTuple):
    arrived: dict[Ticket, Query]
    retired: list[Ticket]  # from earlier drains, and no longer awaited


@dataclass(slots=True)
class _Lane:
    """A replica's share of the buffer."""

    bell: threading.Condition
    loads: list[int] = field(default_factory=lambda: [0, 0])  # its unfinished queries: live, and background
    next: Drained = field(default_factory=lambda: Drained({}, []))
    first_arrival: float = 0.0

    def load(self, background: bool) -> tuple[int, int]:
        """As a newcomer sees it: background work is not in a live query's way, and only breaks a tie."""
        return sum(self.loads[: 1 + background]), sum(self.loads)


class BatchBuffer:
    """With several replicas, a query goes to the one with the fewest. While all have a full batch it waits here,
    unless another's owes it a place."""

    def __init__(self, batch_size: int, queue_size: int, wait_window: float, replicas: int = 1) -> None:
        self.capacity = batch_size * replicas + queue_size
        self._counts = Counts()
        self._batch_size = batch_size
        self._wait_window = wait_window
        self._lock = threading.RLock()
        self._generation = 0
        self._requests = count()
        self.background_capacity = 2 * batch_size * replicas  # full batches, and as many to follow them
        ids = range(self.capacity + self.background_capacity)
        self._free_ids = [list(ids[: self.capacity][::-1]), list(ids[self.capacity :][::-1])]  # live, and background
        self._slots: dict[int, _Slot] = {}
        self._unflushed: dict[_Slot, None] = {}  # streams with outputs to send
        self._swept_at = -math.inf
        self._lanes = [_Lane(threading.Condition(self._lock)) for _ in range(replicas)]
        self._most_load = batch_size if replicas > 1 else len(ids)
        self._queues: list[FairQueue[_Slot]] = [FairQueue(), FairQueue()]  # likewise; those that run have a lane
        self._refusal: QueryError | None = None
        self._closed = False

    def __len__(self) -> int:
        return len(self._slots)

    @property
    def admits(self) -> bool:
        return self._refusal is None

    def counts(self) -> Counts:
        with self._lock:
            return copy.deepcopy(self._counts)

    def check_room(self, queries: int, caller: Caller) -> None:
        with self._lock:
            if self._refusal:
                raise _copy(self._refusal)
            if caller.background:
                if queries > len(self._free_ids[True]):
                    raise QueueFullError(f"at most {self.background_capacity} background queries are held at once")
            elif self._queues[False].held_by(caller.client) + queries > caller.most_queries:
                raise ClientFullError(f"a client may have {caller.most_queries} queries at once (--max-per-client)")
            elif queries > len(self._free_ids[False]):
                raise QueueFullError(f"the server is full: it holds at most {self.capacity} queries at once")

    def put(self, queries: Sequence[Query], streaming: bool = False, caller: Caller = _ANYONE) -> Call:
        """Accept all of the queries, or none."""
        call = Call(self, caller, streaming)
        owner = Owner(caller.client, next(self._requests), caller.tenant, caller.background)
        queries = [replace(query, owner=owner) for query in queries]
        with self._lock:
            self.check_room(len(queries), caller)
            for index, query in enumerate(queries):
                ticket = Ticket(self._generation, self._free_ids[owner.background].pop())
                self._slots[ticket.id] = slot = _Slot(ticket, query, call, index, time.monotonic())
                self._queues[owner.background].add(slot, owner)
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
                lane.bell.wait_for(lambda: self._closed or lane.next.arrived)
                lane.bell.wait_for(
                    lambda: not self.admits or len(lane.next.arrived) >= self._batch_size,
                    lane.first_arrival + self._wait_window - time.monotonic(),
                )
            if wait and lane.next.arrived:
                self._counts.window.add(time.monotonic() - lane.first_arrival)
            if time.monotonic() >= self._swept_at + (len(self._slots) - _SHORT_QUEUE) * _SWEEP_PAUSE_PER_QUERY:
                self.expire()
            drained, lane.next = lane.next, Drained({}, [])
            self._generation += 1
            return None if self._closed else drained

    def count_step(self, step: Step) -> None:
        with self._lock:
            self._counts.batch_size.add(len(step))
            for row in step:
                self._counts.drafts += row.drafts
                if row.start < len(row.query.prompt) and (slot := self._awaiting(row.ticket)) and not slot.has_started:
                    slot.has_started = True
                    slot.call.prompt_tokens += len(row.query.prompt)
                    self._counts.prompt_tokens += len(row.query.prompt)
                    self._counts.queue.add(time.monotonic() - slot.arrived_at)

    def deliver(self, outputs: Sequence[Output]) -> None:
        with self._lock:
            now = time.monotonic()
            for output in outputs:
                if slot := self._awaiting(output.ticket):
                    self._count_output(slot, output, now)
                    self._send(slot, output)
                else:
                    self._counts.stale_outputs += 1
            due = now - min(_PAUSE_PER_OUTPUT * len(outputs), _LONGEST_PAUSE)
            for slot in [slot for slot in self._unflushed if slot.sent_at <= due]:
                del self._unflushed[slot]
                slot.flush()
            self._assign()

    def reissue(self, tickets: Iterable[Ticket]) -> dict[Ticket, Ticket]:
        """For a retry: tickets of a new generation, for the queries that are still awaited."""
        with self._lock:
            issued = {}
            for slot in filter(None, list(map(self._awaiting, tickets))):
                issued[slot.ticket] = new = Ticket(self._generation, slot.ticket.id)
                slot.ticket = slot.call.tickets[slot.index] = new
            self._generation += 1
            self._counts.retries += len(issued)
            return issued

    def end(self, call: Call, error: QueryError) -> None:
        """End those of a call's queries that have not ended."""
        with self._lock:
            for ticket in call.tickets:
                if (slot := self._slots.get(ticket.id)) and slot.call is call:
                    self._retire(slot, error)
            self._assign()

    def expire(self) -> None:
        """End the queries that nobody waits for any more."""
        with self._lock:
            self._swept_at = now = time.monotonic()
            for call in dict.fromkeys(slot.call for slot in self._slots.values()):
                if error := call.caller.lapse(now):
                    self.end(call, error)

    def refuse(self, error: QueryError) -> None:
        """Refuse later queries with this error. Those that are here go on."""
        with self._lock:
            self._refusal = self._refusal or error
            for lane in self._lanes:
                lane.bell.notify()

    def close(self, error: QueryError) -> None:
        """End every query with this error, and refuse later ones."""
        with self._lock:
            self._closed = True
            self.refuse(error)
            for slot in list(self._slots.values()):
                self._retire(slot, error)

    def _awaiting(self, ticket: Ticket) -> _Slot | None:
        slot = self._slots.get(ticket.id)
        return slot if slot and slot.ticket == ticket else None

    def _assign(self) -> None:
        for queue in self._queues:
            self._assign_from(queue)

    def _assign_from(self, queue: FairQueue[_Slot]) -> None:
        while slot := queue.next():
            background = slot.query.owner.background
            # Of equals, the last: the first replica shares its process with the callers' threads.
            lane = min(reversed(self._lanes), key=lambda it: it.load(background))
            if lane.load(background)[0] >= self._most_load:
                if not (debt := queue.debt()):
                    return
                slot = debt[0]
            if not lane.next.arrived:
                lane.first_arrival = time.monotonic()
            queue.start(slot)
            lane.next.arrived[slot.ticket], slot.lane = slot.query, lane
            lane.loads[background] += 1
            lane.bell.notify()

    def _count_output(self, slot: _Slot, output: Output, now: float) -> None:
        counts = self._counts
        if output.token is not None:
            counts.new_tokens += 1
            slot.call.new_tokens += 1
            if slot.token_at is None:
                counts.first_token.add(now - slot.arrived_at)
                counts.cached_tokens += output.cached_tokens
                slot.call.cached_tokens[slot.index] = output.cached_tokens
            else:
                counts.accepted_drafts += slot.token_at is now  # it came with the token before it
                counts.between_tokens.add(now - slot.token_at)
            slot.token_at = now
        if output.finish:
            counts.whole_query.add(now - slot.arrived_at)

    def _retire(self, slot: _Slot, error: QueryError) -> None:
        if slot.lane and slot.lane.next.arrived.pop(slot.ticket, None) is None:
            slot.lane.next.retired.append(slot.ticket)
        self._send(slot, Output(slot.ticket, error=_copy(error)))

    def _send(self, slot: _Slot, output: Output) -> None:
        """Take an output. A last one is the only way out for a query, and frees its id."""
        slot.unsent.append(output)
        if output.is_last:
            del self._slots[slot.ticket.id]
            self._free_ids[background := slot.query.owner.background].append(slot.ticket.id)
            self._queues[background].remove(slot)
            if slot.lane:
                slot.lane.loads[background] -= 1
            self._unflushed.pop(slot, None)
            slot.flush()
        elif slot.call.streaming:
            self._unflushed[slot] = None


def _copy(error: QueryError) -> QueryError:
    """Raising an error adds to its traceback, so each thread raises its own."""
    return type(error)(*error.args)
