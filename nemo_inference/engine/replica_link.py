"""A front end's side of a replica that runs in another process. It has no thread, socket or clock of its own."""

import threading
from collections.abc import Callable
from dataclasses import replace

from nemo_inference.engine.buffer import BatchBuffer
from nemo_inference.engine.messages import Arrival, Started, Work, decode_report, encode_work
from nemo_inference.errors import InvalidRequestError
from nemo_inference.query import Output, Query, Ticket

TICK_SECONDS = 0.5
SILENT_TICKS = 4  # after which a replica gets no new work


class ReplicaLink:
    def __init__(self, buffer: BatchBuffer, replica: int) -> None:
        self._buffer, self._replica = buffer, replica
        self._lock = threading.RLock()  # so that drains are sent in their order
        self._send: Callable[[bytes], None] | None = None
        self._silence = 0  # in our own ticks, so that a job may be suspended as a whole
        buffer.avoid(replica)

    def connect(self, send: Callable[[bytes], None]) -> None:
        with self._lock:
            self._send, self._silence = send, 0
            self._buffer.use(self._replica)

    def lose(self) -> None:
        with self._lock:
            self._send = None
            self._buffer.avoid(self._replica, is_lost=True)

    def tick(self) -> None:
        with self._lock:
            self._silence += 1
            if self._send and self._silence > SILENT_TICKS:
                self._buffer.avoid(self._replica)

    def send_work(self) -> None:
        with self._lock:
            drained = self._buffer.drain(False, self._replica)
            if self._send and drained and (drained.arrived or drained.aborted):
                self._send(self._encode(drained.arrived, drained.aborted))

    def receive(self, data: bytes) -> None:
        with self._lock:
            if self._silence > SILENT_TICKS:
                self._buffer.use(self._replica)
            self._silence = 0
        if isinstance(report := decode_report(data), Started):
            self._buffer.count_started(report.tickets)
        else:
            self._buffer.deliver(report.outputs, report.step_seconds)
            self.send_work()

    def _encode(self, arrived: dict[Ticket, Query], aborted: list[Ticket]) -> bytes:
        try:
            return encode_work(Work(_arrivals(arrived), aborted))
        except UnicodeError:
            for ticket in [ticket for ticket, query in arrived.items() if not _is_unicode(ticket, query)]:
                del arrived[ticket]
                error = InvalidRequestError(None, "the request holds text that is not Unicode")
                self._buffer.deliver([Output(ticket, error=error)])
            return encode_work(Work(_arrivals(arrived), aborted))


def _arrivals(arrived: dict[Ticket, Query]) -> list[Arrival]:
    arrivals: list[Arrival] = []
    previous = None
    for ticket, query in arrived.items():
        if not (query.recipe or query.images):
            arrivals.append(Arrival(ticket, query))
        elif previous and query.recipe is previous.recipe and query.images is previous.images:
            arrivals.append(Arrival(ticket, replace(query, stop_rules=(), grammar=None, recipe=None, images=()), True))
        else:
            arrivals.append(Arrival(ticket, replace(query, stop_rules=(), grammar=None)))
        previous = query
    return arrivals


def _is_unicode(ticket: Ticket, query: Query) -> bool:
    try:
        return bool(encode_work(Work(_arrivals({ticket: query}), [])))
    except UnicodeError:
        return False
