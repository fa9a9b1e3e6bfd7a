"""The body of a streamed reply."""

from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial

from nemo_inference.engine.call import Call
from nemo_inference.server.connections import Connection


def relayed(events: Generator[bytes, None, None], call: Call, connection: Connection | None) -> Iterator[bytes]:
    """`events` yields once for each of the call's mails. Waking a thread costs more than an event does, so between
    a query's first and last tokens the thread that delivers its outputs writes them, unless the caller falls behind."""
    send_next = partial(_send_next, events, connection) if connection and connection.may_chunk else None
    with closing(events):
        for event in events:
            yield event
            if send_next:
                call.lend(send_next)


def _send_next(events: Iterator[bytes], connection: Connection) -> bool:
    if not connection.connected or connection.total_outbufs_len:
        return False
    if event := next(events, None):
        connection.write_chunk(event)
    return event is not None  # an error ends the events, and leaves the other queries' mail unread
