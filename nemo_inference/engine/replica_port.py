"""A replica's side of the front ends in other processes. To the replica's loop it is what a batch buffer is."""

import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from itertools import count

from nemo_inference.command import CommandPhase
from nemo_inference.engine.counts import Counts
from nemo_inference.engine.messages import Started, StepResults, decode_work, encode_report
from nemo_inference.engine.router import Drained, Order
from nemo_inference.errors import CancelledError, QueryError, StepError
from nemo_inference.query import Output, Query, Ticket
from nemo_inference.step import Step

log = logging.getLogger(__name__)

RulesMaker = Callable[[object], Callable[[Query], Query]]
"""From a recipe, a function that gives a query its stop rules and grammar. It may be slow."""


@dataclass(eq=False)
class Sender:
    """One front end."""

    send: Callable[[bytes], None]
    queries: dict[Ticket, "_Entry"] = field(default_factory=dict)  # by its own tickets


@dataclass(eq=False, slots=True)
class _Entry:
    sender: Sender
    theirs: Ticket
    ours: Ticket
    has_started: bool = False


class ReplicaPort:
    """Front ends' tickets could be equal, so each query has one of the replica's own here."""

    def __init__(self, make_rules: RulesMaker, helpers: Executor) -> None:
        self.counts = Counts()
        self.drains = 0
        self._make_rules, self._helpers = make_rules, helpers
        self._changed = threading.Condition()
        self._entries: dict[Ticket, _Entry] = {}
        self._free_ids: list[int] = []
        self._generations = count()
        self._pending = Drained({}, [])
        self._is_closed = False

    def __len__(self) -> int:
        return len(self._entries)

    def receive(self, sender: Sender, data: bytes) -> None:
        (work, unreadable), groups = decode_work(data), list[list[tuple[_Entry, Query]]]()
        if unreadable:
            error = StepError("the query could not be given to a replica; the server's log has the cause")
            sender.send(encode_report(StepResults([Output(ticket, error=error) for ticket in unreadable])))
        with self._changed:
            for ticket in work.aborted:
                if entry := sender.queries.get(ticket):
                    self._abort(entry)
            for arrival in work.arrived:
                entry, query = self._enter(sender, arrival.ticket), arrival.query
                if arrival.is_like_previous:
                    groups[-1].append((entry, replace(query, images=groups[-1][0][1].images)))
                elif query.recipe or query.images:
                    groups.append([(entry, query)])
                else:
                    self._pending.arrived[entry.ours] = query
            self._changed.notify()
        for group in groups:
            self._helpers.submit(self._prepare, group)

    def disconnect(self, sender: Sender) -> None:
        with self._changed:
            for entry in list(sender.queries.values()):
                self._abort(entry)

    def post(self, order: Order) -> None:
        with self._changed:
            if order.phase is CommandPhase.APPLY and order.command.drains:  # the front ends wait for no query now
                left = [Output(ticket, error=CancelledError("the model has changed")) for ticket in self._entries]
                for output in left:
                    self._withdraw(output.ticket)
                self.deliver(left)
            self._pending = self._pending._replace(order=order)
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()

    def drain(self, wait: bool, replica: int = 0) -> Drained | None:
        with self._changed:
            self._changed.wait_for(lambda: not wait or self._is_closed or self._pending.arrived or self._pending.order)
            drained, self._pending = self._pending, Drained({}, [])
            self.drains += 1
            return None if self._is_closed else drained

    def count_step(self, step: Step) -> None:
        """The front ends learn who is in a step before it runs, since it may be the replica's last."""
        started: dict[Sender, list[Ticket]] = {}
        with self._changed:
            self.counts.batch_size.add(len(step))
            for row in step:
                self.counts.drafts += row.drafts
                if (entry := self._entries.get(row.ticket)) and not entry.has_started:
                    entry.has_started = True
                    started.setdefault(entry.sender, []).append(entry.theirs)
        for sender, tickets in started.items():
            sender.send(encode_report(Started(tickets)))

    def deliver(self, outputs: Sequence[Output], step_seconds: float = 0) -> None:
        results: dict[Sender, list[Output]] = {}
        with self._changed:
            for output in outputs:
                if entry := self._entries.get(output.ticket):
                    output.ticket = entry.theirs
                    results.setdefault(entry.sender, []).append(output)
                    if output.finish or output.error:
                        self._leave(entry)
                else:
                    self.counts.stale_outputs += 1
        for sender, its in results.items():
            sender.send(encode_report(StepResults(its, step_seconds)))

    def reissue(self, tickets: Iterable[Ticket]) -> dict[Ticket, Ticket]:
        with self._changed:
            issued = {old: Ticket(next(self._generations), old.id) for old in tickets if old in self._entries}
            for old, new in issued.items():
                self._entries[new] = entry = self._entries.pop(old)
                entry.ours = new
            self.counts.retries += len(issued)
            return issued

    def _prepare(self, group: list[tuple[_Entry, Query]]) -> None:
        """Queries with one recipe get their rules, which then read the tokens that another replica has made."""
        try:
            with_rules = self._make_rules(recipe) if (recipe := group[0][1].recipe) else None
            queries = [_caught_up(with_rules(query)) if with_rules else query for _, query in group]
        except Exception as error:
            if not isinstance(error, QueryError):
                log.exception("a query's stop rules could not be made")
                error = StepError("a stop rule failed; the server's log has the cause")
            return self.deliver([Output(entry.ours, error=error) for entry, _ in group])
        with self._changed:
            for (entry, _), query in zip(group, queries, strict=True):
                if entry.ours in self._entries:
                    self._pending.arrived[entry.ours] = query
            self._changed.notify()
        return None

    def _enter(self, sender: Sender, theirs: Ticket) -> _Entry:
        ours = Ticket(next(self._generations), self._free_ids.pop() if self._free_ids else len(self._entries))
        self._entries[ours] = sender.queries[theirs] = entry = _Entry(sender, theirs, ours)
        return entry

    def _leave(self, entry: _Entry) -> None:
        del self._entries[entry.ours], entry.sender.queries[entry.theirs]
        self._free_ids.append(entry.ours.id)

    def _withdraw(self, ticket: Ticket) -> None:
        if self._pending.arrived.pop(ticket, None) is None:
            self._pending.aborted.append(ticket)

    def _abort(self, entry: _Entry) -> None:
        self._withdraw(entry.ours)
        self._leave(entry)


def _caught_up(query: Query) -> Query:
    tokens = list(query.prompt)
    for token in query.progress.tokens:
        tokens.append(token)
        for rule in query.stop_rules:
            rule(tokens)
    return query
