import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from nemo_inference.engine.buffer import BatchBuffer
from nemo_inference.engine.call import Caller
from nemo_inference.errors import CancelledError, DeadlineError, QueueFullError
from nemo_inference.query import Finish, Output, Query
from tests.support.servers import PATIENCE

QUERY = Query([1], 5)


def test_an_idle_drain_waits_out_the_window():
    buffer, start = BatchBuffer(4, 0, 0.05), time.monotonic()
    buffer.put([QUERY])
    assert len(buffer.drain(wait=True).arrived) == 1
    assert time.monotonic() - start >= 0.05


def test_a_full_batch_ends_the_window_and_a_busy_drain_never_waits():
    buffer = BatchBuffer(2, 2, wait_window=PATIENCE * 2)
    with ThreadPoolExecutor() as pool:
        drain = pool.submit(buffer.drain, wait=True)
        calls = [buffer.put([QUERY]), buffer.put([QUERY])]
        assert list(drain.result(PATIENCE).arrived) == [call.tickets[0] for call in calls]
        buffer.put([QUERY])
        assert len(pool.submit(buffer.drain, wait=False).result(PATIENCE).arrived) == 1


def test_a_request_that_does_not_fit_is_refused_whole():
    buffer = BatchBuffer(1, 2, 0)
    buffer.put([QUERY] * 2)
    with pytest.raises(QueueFullError):
        buffer.put([QUERY] * 2)
    buffer.put([QUERY])
    assert len(buffer.drain(wait=False).arrived) == 3


def test_cancelling_twice_does_not_touch_the_next_owner_of_the_ticket():
    buffer = BatchBuffer(1, 0, 0)
    first = buffer.put([QUERY])
    first.cancel()
    second = buffer.put([QUERY])
    assert second.tickets == first.tickets  # the first was never drained, so no output can carry its ticket
    first.cancel()
    assert buffer.drain(wait=False) == ({second.tickets[0]: QUERY}, [], None)
    buffer.deliver([last := Output(second.tickets[0], 7, finish=Finish.LENGTH)])
    assert second.results() == [[last]]
    with pytest.raises(CancelledError):
        first.results()


def test_the_engine_ends_a_query_at_its_deadline_though_its_caller_is_not_waiting():
    buffer = BatchBuffer(1, 0, 0)
    call = buffer.put([QUERY], caller=Caller(deadline=time.monotonic() + 0.2))
    buffer.drain(wait=False)
    while not (aborted := buffer.drain(wait=False).aborted):
        assert time.monotonic() < call.caller.deadline + PATIENCE
    assert aborted == call.tickets
    assert time.monotonic() >= call.caller.deadline
    with pytest.raises(DeadlineError):
        call.results()


def test_one_query_s_error_ends_the_rest_of_its_call():
    buffer = BatchBuffer(2, 0, 0)
    call = buffer.put([QUERY] * 2)
    buffer.drain(wait=False)
    buffer.deliver([Output(call.tickets[1], error=DeadlineError("late"))])
    with pytest.raises(DeadlineError):
        call.results()
    assert buffer.drain(wait=False).aborted == call.tickets[:1]


def test_a_crowd_of_streams_gets_first_tokens_at_once_and_then_events_at_most_50_ms_apart(monkeypatch):
    now = 0
    monkeypatch.setattr("nemo_inference.engine.buffer.time", SimpleNamespace(monotonic=lambda: now))
    buffer = BatchBuffer(256, 0, 0)
    calls = [buffer.put([QUERY], streaming=True) for _ in range(256)]
    buffer.drain(wait=False)
    for token in range(8):
        now = token * 0.012
        buffer.deliver([Output(call.tickets[0], token) for call in calls], 0.012)
    now += 0.05
    buffer.deliver([Output(calls[1].tickets[0], 8)])  # the first call was preempted, and still gets what it has
    buffer.close(DeadlineError("late"))
    received = iter(calls[0])
    assert [[output.token for output in next(received)[1]] for _ in range(4)] == [[0], [1, 2, 3], [4, 5, 6], [7]]
    with pytest.raises(DeadlineError):
        next(received)


def test_a_query_goes_to_the_least_loaded_replica_or_waits_for_the_first_with_room():
    buffer = BatchBuffer(2, 4, 0, replicas=2)
    tickets = buffer.put([QUERY] * 6).tickets

    def arrived():
        return [list(buffer.drain(False, replica).arrived) for replica in range(2)]

    assert arrived() == [tickets[1:4:2], tickets[0:4:2]]
    buffer.deliver([Output(ticket, 1, finish=Finish.LENGTH) for ticket in tickets[1:4:2]])
    assert arrived() == [tickets[4:], []]


def test_a_cancelled_query_is_aborted_from_its_own_replica_alone():
    buffer = BatchBuffer(1, 4, 0, replicas=2)
    calls = [buffer.put([QUERY]) for _ in range(4)]
    for replica in range(2):
        buffer.drain(False, replica)
    calls[2].cancel()  # it has no replica yet
    calls[0].cancel()
    assert buffer.drain(False, 0) == ({}, [], None)
    assert buffer.drain(False, 1) == ({calls[3].tickets[0]: QUERY}, calls[0].tickets, None)


def test_another_client_is_given_a_replica_though_all_are_full():
    buffer = BatchBuffer(2, 8, 0, replicas=2)
    buffer.put([QUERY] * 8, caller=Caller("big"))
    [short] = buffer.put([QUERY], caller=Caller("small")).tickets
    arrived = [ticket for replica in range(2) for ticket in buffer.drain(False, replica).arrived]
    assert (len(arrived), short in arrived) == (5, True)


def test_an_output_of_a_step_that_is_being_retried_is_stale():
    buffer = BatchBuffer(2, 0, 0)
    call, gone = buffer.put([QUERY]), buffer.put([QUERY])
    old = list(buffer.drain(wait=False).arrived)
    gone.cancel()
    assert buffer.reissue(old) == {old[0]: call.tickets[0]}
    assert call.tickets[0].generation > old[0].generation
    buffer.deliver([Output(old[0], 1, finish=Finish.STOP), Output(call.tickets[0], 2, finish=Finish.STOP)])
    assert [output.token for output in call.results()[0]] == [2]
    assert (buffer.counts().retries, buffer.counts().stale_outputs) == (1, 1)


def test_a_stream_that_reads_its_last_token_before_the_engine_goes_on_does_not_sleep_again(monkeypatch):
    buffer = BatchBuffer(1, 0, 0)
    call = buffer.put([QUERY], streaming=True)
    buffer.drain(wait=False)
    mails, wake = iter(call), call._wake
    caller = threading.Thread(target=lambda: (next(mails), call.lend(lambda: False)), daemon=True)

    def wake_and_lose_the_processor():
        wake()
        caller.start()
        caller.join(PATIENCE / 10)

    monkeypatch.setattr(call, "_wake", wake_and_lose_the_processor)
    buffer.deliver([Output(call.tickets[0], 7, finish=Finish.LENGTH)])
    assert not caller.is_alive()
