"""The thread that delivers outputs also writes a stream's middle events."""

from types import SimpleNamespace

from nemo_inference.engine.buffer import BatchBuffer
from nemo_inference.errors import DeadlineError
from nemo_inference.query import Output, Query
from nemo_inference.server.streams import relayed


def test_an_error_that_ends_several_queries_does_not_hold_the_delivering_thread(monkeypatch):
    buffer, written, looks = BatchBuffer(4, 0, 0), [], iter(range(100))
    call = buffer.put([Query([1], 9)] * 3, streaming=True)
    buffer.deliver([Output(call.tickets[0], token=1)])

    def events():
        try:
            yield from (b"token" for _ in call)
        except DeadlineError:
            yield b"error"

    class Connection(SimpleNamespace):
        connected = property(lambda _: next(looks) >= 0)  # raises if the relay goes on for ever

    def while_asleep():
        buffer.end(call, DeadlineError("late"))
        call.relay()

    monkeypatch.setattr(call, "_sleep", while_asleep)
    connection = Connection(may_chunk=True, total_outbufs_len=0, write_chunk=written.append)
    assert (list(relayed(events(), call, connection)), written) == ([b"token"], [b"error"])
