"""Routing: which replica runs each query, and what each replica gets at its next drain."""

import math
import threading
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from nemo_inference.command import Command, CommandPhase, RankAnswer
from nemo_inference.engine.call import QueryState
from nemo_inference.engine.fairness import FairQueue
from nemo_inference.engine.loads import LoadTable, prefix_hashes
from nemo_inference.query import Query, Ticket

# A query follows its prefix to a replica that has up to this many, or this part, more queries than the least loaded.
_AFFINITY_QUERIES = 4
_AFFINITY_SHARE = 1 / 4


class Order(NamedTuple):
    """One phase of a command, for one replica."""

    phase: CommandPhase
    command: Command
    answers: Future[list[RankAnswer]]


class Drained(NamedTuple):
    arrived: dict[Ticket, Query]
    aborted: list[Ticket]  # queries of earlier drains that nobody waits for any more
    order: Order | None = None


@dataclass(slots=True)
class ReplicaInbox:
    changed: threading.Condition  # on the buffer's lock
    is_usable: bool = True
    pending: Drained = field(default_factory=lambda: Drained({}, []))
    first_arrival: float = 0.0  # of the pending queries; the wait window starts then


class Router:
    """A query goes to the replica that holds its prefix, unless that is much busier than the least loaded.

    While several replicas all have a full batch, a query waits here, unless fairness entitles it to preempt a running
    one. With one replica, or among several front ends, the schedulers keep the queue, since only they see all of it.
    """

    def __init__(self, lock: threading.RLock, replicas: int, batch_size: int, loads: LoadTable) -> None:
        self.inboxes = [ReplicaInbox(threading.Condition(lock)) for _ in range(replicas)]
        self._loads, self._batch_size = loads, batch_size
        self._max_load = batch_size if replicas > 1 and loads.front_ends == 1 else math.inf
        self._queues: list[FairQueue[QueryState]] = [FairQueue(), FairQueue()]  # live, and background

    def add(self, state: QueryState) -> None:
        self._queues[state.query.owner.background].add(state, state.query.owner)

    def remove(self, state: QueryState) -> None:
        self._queues[background := state.query.owner.background].remove(state)
        if state.replica is not None:
            self._loads.add_load(state.replica, background, -1)

    def take_back(self, state: QueryState) -> None:
        """From its replica. It is the next to be given another."""
        assert state.replica is not None
        self.abort(state)
        self._queues[background := state.query.owner.background].put_back(state)
        self._loads.add_load(state.replica, background, -1)
        state.replica = None

    def abort(self, state: QueryState) -> None:
        """Tell the query's replica to drop it, or take it back if the replica has not drained it yet."""
        if state.replica is not None:
            pending = self.inboxes[state.replica].pending
            if pending.arrived.pop(state.ticket, None) is None:
                pending.aborted.append(state.ticket)

    def dispatch(self, now: float) -> None:
        for queue in self._queues:
            while state := queue.next():
                background = state.query.owner.background
                # A tie goes to the last replica, because the first may share its process with the callers' threads.
                usable = (replica for replica, inbox in reversed([*enumerate(self.inboxes)]) if inbox.is_usable)
                if not (loads := {replica: self._loads.load(replica, background) for replica in usable}):
                    return
                replica = min(loads, key=loads.__getitem__)
                if loads[replica][0] >= self._max_load:
                    if not (swap := queue.fair_swap()):
                        break
                    state, _ = swap
                queue.start(state)
                self._give(state, self._by_prefix(state.query, replica, loads) if len(loads) > 1 else replica, now)

    def _by_prefix(self, query: Query, least: int, loads: dict[int, tuple[int, int]]) -> int:
        holder, lowest = self._loads.holder(hashes := prefix_hashes(query)), loads[least][0]
        most = lowest + max(_AFFINITY_QUERIES, _AFFINITY_SHARE * lowest)
        most = min(most, self._batch_size - 1) if lowest < self._batch_size else min(most, self._max_load - 1)
        replica = holder if holder is not None and holder in loads and loads[holder][0] <= most else least
        self._loads.note_holder(hashes, replica)
        return replica

    def _give(self, state: QueryState, replica: int, now: float) -> None:
        if not (inbox := self.inboxes[replica]).pending.arrived:
            inbox.first_arrival = now
        inbox.pending.arrived[state.ticket], state.replica = state.query, replica
        self._loads.add_load(replica, state.query.owner.background, 1)
        if len(inbox.pending.arrived) in (1, self._batch_size):  # the two ends of the wait window
            inbox.changed.notify()
