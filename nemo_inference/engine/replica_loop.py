"""One replica's work: drain the buffer, run a step, deliver its outputs, and recover from failed steps."""

import logging
import time
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import InvalidStateError
from contextlib import suppress
from typing import Protocol

from nemo_inference.command import CommandPhase
from nemo_inference.engine.router import Drained, Order
from nemo_inference.engine.scheduler import Scheduler
from nemo_inference.errors import FatalError, StepError, UnknownModelError
from nemo_inference.query import Output, Ticket
from nemo_inference.step import Row, Runner, Step

log = logging.getLogger(__name__)

_STEPS_TO_REGROW = 64  # that must succeed before a shrunken budget doubles


class QuerySource(Protocol):
    """A batch buffer, or the port to those of other processes."""

    def drain(self, wait: bool, replica: int = 0) -> Drained | None: ...

    def count_step(self, step: Step) -> None: ...

    def deliver(self, outputs: Sequence[Output], step_seconds: float = 0) -> None: ...

    def reissue(self, tickets: Iterable[Ticket]) -> dict[Ticket, Ticket]: ...


class ReplicaLoop:
    def __init__(self, buffer: QuerySource, replica: int, scheduler: Scheduler, runner: Runner) -> None:
        self._buffer, self._replica, self._scheduler, self._runner = buffer, replica, scheduler, runner
        self._in_flight: deque[Step] = deque()
        self._suspects: list[set[Ticket]] = []  # halves of failed steps; each is retried alone, the last first
        self._max_step_tokens = scheduler.step_tokens
        self._good_steps = 0
        self._busy_since = 0.0  # when the runner turned to its oldest step

    @property
    def idle(self) -> bool:
        return self._scheduler.idle and not self._in_flight and not self._suspects

    def run(self) -> None:
        while self.turn(wait=self.idle):
            pass
        self._abandon_steps()

    def turn(self, wait: bool) -> bool:
        """Returns False once the buffer is closed."""
        if (drained := self._buffer.drain(wait, self._replica)) is None:
            return False
        for ticket in drained.aborted:
            self._scheduler.drop(ticket)
        for ticket, query in drained.arrived.items():
            if query.adapter and query.adapter not in self._runner.adapters:
                self._buffer.deliver([Output(ticket, error=UnknownModelError("model", "the adapter was unloaded"))])
            else:
                self._scheduler.add(ticket, query)
        if drained.order:
            self._obey(drained.order)
        self._step(self._suspects.pop() if self._suspects else None)
        return True

    def _obey(self, order: Order) -> None:
        while self._in_flight:
            self._step(None, submits=False)
        answers = self._runner.command(order.phase, order.command)
        if order.phase is CommandPhase.APPLY and order.command.clears_cache:
            self._scheduler.clear_cache()
        with suppress(InvalidStateError):  # the buffer has closed
            order.answers.set_result(answers)

    def _step(self, suspects: set[Ticket] | None, submits: bool = True) -> None:
        """Submit a step, and collect the oldest in flight, which is the same one if the runner's depth is 1."""
        step, runner, in_flight = self._scheduler.plan(suspects) if submits else [], self._runner, self._in_flight
        steps = [*in_flight, step]
        if not in_flight:
            self._busy_since = time.monotonic()
        try:
            if step:
                self._buffer.count_step(step)
                runner.submit(step)
                in_flight.append(step)
            if not in_flight or (step and not suspects and len(in_flight) < runner.depth):
                return
            oldest = in_flight.popleft()
            outputs = runner.collect()
        except FatalError:
            raise
        except Exception as error:
            self._abandon_steps()
            self._recover([step for step in steps if step], error, is_retry=bool(suspects))
            return
        if self._scheduler.begin_nan_retry(outputs):
            self._abandon_steps()
            self._rewind([row for step in steps for row in step])
            return
        now = time.monotonic()
        self._scheduler.step_times.record(oldest, now - self._busy_since)
        self._buffer.deliver(self._scheduler.apply(outputs), now - self._busy_since)
        self._busy_since = now
        if suspects and (behind := set(filter(self._scheduler.is_recovering, suspects))) and step:
            self._suspects.append(behind)  # among the others, a bad query would again make them all start over
        self._good_steps += 1
        if self._good_steps % _STEPS_TO_REGROW == 0:
            self._scheduler.step_tokens = min(self._max_step_tokens, 2 * self._scheduler.step_tokens)

    def _recover(self, steps: list[Step], error: Exception, is_retry: bool) -> None:
        """Rewind the failed steps. Out of memory, halve the token budget; otherwise bisect to find the bad query."""
        scheduler, rows = self._scheduler, [row for step in steps for row in step]
        tokens = max(sum(row.stop - row.start for row in step) for step in steps)
        shrinks = isinstance(error, MemoryError) and tokens > 1
        if is_retry and len(rows) == 1 and not shrinks:
            scheduler.rewind(rows)
            return self._fail_query(rows[0], error)
        tickets = self._rewind(rows)
        if shrinks:
            scheduler.step_tokens, self._good_steps = tokens // 2, 0
            log.warning("out of memory in a step of %d tokens; steps now have at most %d", tokens, tokens // 2)
            return None
        self._suspects += filter(None, [set(tickets[len(tickets) // 2 :]), set(tickets[: len(tickets) // 2])])
        if not is_retry:
            log.warning("a step failed, and its %d queries are retried apart", len(tickets), exc_info=error)
        return None

    def _rewind(self, rows: list[Row]) -> list[Ticket]:
        """Returns the new tickets of the queries that are still awaited."""
        self._scheduler.rewind(rows)
        issued = self._buffer.reissue(dict.fromkeys(row.ticket for row in rows))
        self._scheduler.reassign_tickets(issued)
        return list(issued.values())

    def _fail_query(self, row: Row, error: Exception) -> None:
        """Fail a query whose retry failed with no other in its step. If a dummy step fails too, the model is broken."""
        try:
            self._runner.submit([self._scheduler.dummy_row(row)])
            self._runner.collect()
        except Exception as cause:
            raise FatalError("the model fails on every query") from cause
        log.error("a query fails the steps that it is in, and gets an error", exc_info=error)
        failure = StepError("the model failed on this query; the server's log has the cause")
        self._buffer.deliver(self._scheduler.apply([Output(row.ticket, error=failure)]))
        if isinstance(error, MemoryError):
            self._scheduler.step_tokens = self._max_step_tokens

    def _abandon_steps(self) -> None:
        """Leave the runner with nothing in flight. Nobody waits for these outputs, or for their errors."""
        while self._in_flight:
            self._in_flight.popleft()
            with suppress(Exception):
                self._runner.collect()
