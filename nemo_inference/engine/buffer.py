"""The batch buffer: where callers' threads and the engine's threads meet.

It holds each unfinished query by id, and owns the wait window and the batch generations. Its one lock also guards
its parts (admission, routing, stream pacing and counts), which have no locks or clocks of their own.
"""

import copy
import math
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import InvalidStateError
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count

from nemo_inference.command import ModelState
from nemo_inference.engine.admission import Admission
from nemo_inference.engine.call import Call, Caller, QueryState
from nemo_inference.engine.counts import Counts
from nemo_inference.engine.loads import LoadTable
from nemo_inference.engine.pacing import StreamPacer
from nemo_inference.engine.router import Drained, Order, Router
from nemo_inference.engine.wakeups import let_others_go_first
from nemo_inference.errors import QueryError, StepError, UnavailableError
from nemo_inference.query import Output, Owner, Progress, Query, Ticket
from nemo_inference.step import Step

# Asking each caller whether it has left takes a microsecond, so a long queue is not asked at every drain.
_SHORT_QUEUE = 64
_SWEEP_PAUSE_PER_QUERY = 0.0002

# Requests that have been read, and wait for their threads, are part of the burst that the wait window is for.
_BURST_SECONDS = 0.02

_ANYONE = Caller()


class BatchBuffer:
    def __init__(
        self, batch_size: int, queue_size: int, wait_window: float, replicas: int = 1, loads: LoadTable | None = None
    ) -> None:
        """`loads` is the job's, if it has other buffers."""
        loads = loads or LoadTable(replicas)
        self.capacity = batch_size * replicas + queue_size
        self.background_capacity = 2 * batch_size * replicas  # full batches, and as many to follow them
        self._batch_size, self._wait_window = batch_size, wait_window
        self._lock = threading.RLock()
        self._admission = Admission(self.capacity, self.background_capacity, loads)
        self._router = Router(self._lock, replicas, batch_size, loads)
        self._pacer = StreamPacer()
        self._counts = Counts()
        self._slots: dict[int, QueryState] = {}  # by id
        self._generation = 0
        self._requests = count(loads.column, loads.front_ends)  # no two front ends have a number in common
        self._swept_at = -math.inf
        self._closed = False
        self.model_state = ModelState()
        self._held: dict[QueryState, None] | None = None  # during a pause, the queries that came since it began
        self._query_ended = threading.Condition(self._lock)
        self._orders: Sequence[Order] = ()

    def __len__(self) -> int:
        return len(self._slots)

    @property
    def admits(self) -> bool:
        return self._admission.refusal is None

    @property
    def has_replica(self) -> bool:
        return any(inbox.is_usable for inbox in self._router.inboxes)

    def counts(self) -> Counts:
        with self._lock:
            return replace(copy.deepcopy(self._counts), queries=len(self._slots))

    def count_reply(self, route: str, status: int, refusal: str | None) -> None:
        with self._lock:
            replies, refusals = self._counts.replies, self._counts.refusals
            replies[route, status] = replies.get((route, status), 0) + 1
            if refusal:
                refusals[refusal] = refusals.get(refusal, 0) + 1

    @contextmanager
    def counting_encoding(self) -> Iterator[None]:
        with self._lock:
            self._counts.encoding += 1
        try:
            yield
        finally:
            with self._lock:
                self._counts.encoding -= 1

    def check_room(self, queries: int, caller: Caller) -> None:
        with self._lock:
            self._admission.check(queries, caller)

    def put(self, queries: Sequence[Query], streaming: bool = False, caller: Caller = _ANYONE) -> Call:
        """Accept all of the queries, or none."""
        call = Call(self, caller, streaming)
        owner = Owner(caller.client, next(self._requests), caller.tenant, caller.background, streaming)
        queries = [replace(query, owner=owner) for query in queries]
        with self._lock:
            if self.admits and self.model_state.refusal and self._held is None:
                raise UnavailableError(self.model_state.refusal)
            call.weight_version = self.model_state.weight_version
            for index, (query, id) in enumerate(
                zip(queries, self._admission.take_ids(len(queries), caller), strict=True)
            ):
                ticket = Ticket(self._generation, id)
                self._slots[ticket.id] = state = QueryState(ticket, query, call, index, time.monotonic())
                if self._held is None:
                    self._router.add(state)
                else:
                    self._held[state] = None
                call.tickets.append(ticket)
            self._router.dispatch(time.monotonic())
        return call

    def await_work(self, replica: int) -> bool:
        """Block until a query comes, and then for the wait window or until a batch is full. False once it is closed."""
        inbox = self._router.inboxes[replica]
        with self._lock:
            inbox.changed.wait_for(lambda: self._closed or inbox.pending.arrived or inbox.pending.order)
            inbox.changed.wait_for(
                lambda: not self.admits or inbox.pending.order or len(inbox.pending.arrived) >= self._batch_size,
                inbox.first_arrival + self._wait_window - time.monotonic(),
            )
        let_others_go_first(_BURST_SECONDS * bool(self._wait_window))
        with self._lock:
            if inbox.pending.arrived:
                self._counts.window.add(time.monotonic() - inbox.first_arrival)
            return not self._closed

    def drain(self, wait: bool, replica: int = 0) -> Drained | None:
        """Take what is new for a replica, as one batch generation. Returns None once the buffer is closed."""
        if wait:
            self.await_work(replica)
        with self._lock:
            inbox = self._router.inboxes[replica]
            if time.monotonic() >= self._swept_at + (len(self._slots) - _SHORT_QUEUE) * _SWEEP_PAUSE_PER_QUERY:
                self.expire()
            drained, inbox.pending = inbox.pending, Drained({}, [])
            self._generation += 1
            return None if self._closed else drained

    def count_step(self, step: Step) -> None:
        with self._lock:
            self._counts.batch_size.add(len(step))
            for row in step:
                self._counts.drafts += row.drafts
                if row.start < len(row.query.prompt) and (state := self._find(row.ticket)):
                    self._counts.record_prefill(state, time.monotonic())

    def count_started(self, tickets: Iterable[Ticket]) -> None:
        """In place of `count_step`, for a replica in another process."""
        with self._lock:
            for state in filter(None, map(self._find, tickets)):
                self._counts.record_prefill(state, time.monotonic())
                state.is_computed = True

    def deliver(self, outputs: Sequence[Output], step_seconds: float = 0) -> None:
        """An output whose ticket is no longer its id's current one is stale, and is dropped."""
        with self._lock:
            now = time.monotonic()
            for output in outputs:
                if state := self._find(output.ticket):
                    self._counts.record_output(state, output, now)
                    self._send(state, output)
                else:
                    self._counts.stale_outputs += 1
            relayed = self._pacer.flush_due(now, step_seconds)
            self._router.dispatch(now)
        for call in relayed:
            call.relay()

    def mark_unread(self, call: Call, is_unread: bool) -> None:
        with self._lock:
            self._admission.charge(call.caller.client, call.ended * (is_unread - call.is_unread))
            call.is_unread = is_unread

    def reissue(self, tickets: Iterable[Ticket]) -> dict[Ticket, Ticket]:
        """For a retry: tickets of a new generation, for the queries that are still awaited."""
        with self._lock:
            issued = {}
            for state in filter(None, list(map(self._find, tickets))):
                issued[state.ticket] = new = Ticket(self._generation, state.ticket.id)
                state.ticket = state.call.tickets[state.index] = new
            self._generation += 1
            self._counts.retries += len(issued)
            return issued

    def use(self, replica: int) -> None:
        with self._lock:
            self._router.inboxes[replica].is_usable = True
            self._router.dispatch(time.monotonic())

    def avoid(self, replica: int, is_lost: bool = False) -> None:
        """Give a replica no new work until `use`, and move the queries that it has not begun, or all if it is lost."""
        with self._lock:
            self._router.inboxes[replica].is_usable = False
            self._generation += 1
            there = [it for it in self._slots.values() if it.replica == replica]
            for state in reversed([it for it in there if is_lost or (self.has_replica and not it.is_computed)]):
                if state.is_computed and state.is_suspect:
                    self._abort(state, StepError("two replicas failed while they ran this query"))
                else:
                    self._move(state)
            self._router.dispatch(time.monotonic())

    def end(self, call: Call, error: QueryError) -> None:
        """End those of a call's queries that have not ended."""
        with self._lock:
            for ticket in call.tickets:
                if (state := self._slots.get(ticket.id)) and state.call is call:
                    self._abort(state, error)
            self._router.dispatch(time.monotonic())

    def expire(self) -> None:
        """End the queries whose caller has left or has run out of time."""
        with self._lock:
            self._swept_at = now = time.monotonic()
            for call in dict.fromkeys(state.call for state in self._slots.values()):
                if error := call.caller.lapse(now):
                    self.end(call, error)

    def post(self, orders: Sequence[Order]) -> None:
        """One for each replica's next drain. Those that are unanswered when the buffer closes get its error."""
        with self._lock:
            if self._closed and self._admission.refusal:
                raise self._admission.refusal.copy()
            self._orders = orders
            for inbox, order in zip(self._router.inboxes, orders, strict=True):
                inbox.pending = inbox.pending._replace(order=order)
                inbox.changed.notify()

    def pause(self) -> None:
        """Hold later queries back until `resume`, and wait for the earlier ones to end."""
        with self._lock:
            self._held = held = dict[QueryState, None]()
            self._query_ended.wait_for(lambda: len(self._slots) == len(held))

    def resume(self, model_state: ModelState) -> None:
        with self._lock:
            self.model_state = model_state
            for state in list(self._held or ()):
                state.call.weight_version = model_state.weight_version
                if model_state.refusal:
                    self._abort(state, UnavailableError(model_state.refusal))
                else:
                    self._router.add(state)
            self._held = None
            self._router.dispatch(time.monotonic())

    def refuse(self, error: QueryError) -> None:
        """Refuse later queries with this error. Those that are here go on."""
        with self._lock:
            self._admission.refusal = self._admission.refusal or error
            for inbox in self._router.inboxes:
                inbox.changed.notify()

    def close(self, error: QueryError) -> None:
        """End every query with this error, and refuse later ones."""
        with self._lock:
            self._closed = True
            self.refuse(error)
            for state in list(self._slots.values()):
                self._abort(state, error)
            for order in self._orders:
                with suppress(InvalidStateError):
                    order.answers.set_exception(error.copy())

    def _find(self, ticket: Ticket) -> QueryState | None:
        state = self._slots.get(ticket.id)
        return state if state and state.ticket == ticket else None

    def _move(self, state: QueryState) -> None:
        """Its new ticket makes stale whatever the old replica may yet send."""
        self._router.take_back(state)
        self._counts.retries += state.is_computed
        state.is_suspect, state.is_computed = state.is_suspect or state.is_computed, False
        state.query = replace(state.query, progress=Progress([*state.tokens], state.scored, state.is_suspect))
        state.ticket = state.call.tickets[state.index] = Ticket(self._generation, state.ticket.id)

    def _abort(self, state: QueryState, error: QueryError) -> None:
        self._router.abort(state)
        self._send(state, Output(state.ticket, error=error.copy()))

    def _send(self, state: QueryState, output: Output) -> None:
        """A last output is a query's only way out of the buffer: it frees the id and wakes the caller."""
        self._pacer.add(state, output)
        if output.is_last:
            del self._slots[state.ticket.id]
            self._admission.free_id(state.ticket.id, state.query.owner)
            if self._held is not None and state in self._held:
                del self._held[state]
            else:
                self._router.remove(state)
            if self._held is not None:
                self._query_ended.notify()
            self._admission.charge(state.query.owner.client, state.call.is_unread)
            self._pacer.flush(state, time.monotonic())
