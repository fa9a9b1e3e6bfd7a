"""Routing: which replica runs each query, and what each replica gets at its next drain."""

import math
import threading
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from nemo_inference.command import Command, CommandPhase, RankAnswer
from nemo_inference.engine.call import QueryState
from nemo_inference.engine.fairness import FairQueue
from nemo_inference.query import Query, Ticket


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
    loads: list[int] = field(default_factory=lambda: [0, 0])  # the replica's unfinished queries: live, and background
    pending: Drained = field(default_factory=lambda: Drained({}, []))
    first_arrival: float = 0.0  # of the pending queries; the wait window starts then

    def load(self, background: bool) -> tuple[int, int]:
        """As a new query sees it: background work is not in a live query's way, and only breaks a tie."""
        return sum(self.loads[: 1 + background]), sum(self.loads)


class Router:
    """A query goes to the least loaded replica. While several replicas all have a full batch, it waits here,
    unless fairness entitles it to preempt a running query. A single replica's scheduler keeps the queue itself."""

    def __init__(self, lock: threading.RLock, replicas: int, batch_size: int) -> None:
        self.inboxes = [ReplicaInbox(threading.Condition(lock)) for _ in range(replicas)]
        self._max_load = batch_size if replicas > 1 else math.inf
        self._queues: list[FairQueue[QueryState]] = [FairQueue(), FairQueue()]  # live, and background

    def add(self, state: QueryState) -> None:
        self._queues[state.query.owner.background].add(state, state.query.owner)

    def remove(self, state: QueryState) -> None:
        self._queues[background := state.query.owner.background].remove(state)
        if state.replica is not None:
            self.inboxes[state.replica].loads[background] -= 1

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
                # A tie goes to the last replica, because the first shares its process with the callers' threads.
                replica, inbox = min(reversed([*enumerate(self.inboxes)]), key=lambda it: it[1].load(background))
                if inbox.load(background)[0] >= self._max_load:
                    if not (swap := queue.fair_swap()):
                        break
                    state, _ = swap
                if not inbox.pending.arrived:
                    inbox.first_arrival = now
                queue.start(state)
                inbox.pending.arrived[state.ticket], state.replica = state.query, replica
                inbox.loads[background] += 1
                inbox.changed.notify()
