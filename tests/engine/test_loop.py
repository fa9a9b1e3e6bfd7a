import subprocess
import sys
import time

import pytest

from nemo_inference.engine.buffer import BatchBuffer
from nemo_inference.engine.call import Caller
from nemo_inference.engine.loop import Engine
from nemo_inference.engine.scheduler import Scheduler
from nemo_inference.errors import CancelledError, DeadlineError, EngineStoppedError, FatalError, StepError
from nemo_inference.query import Query
from tests.support.runners import Gate, HashRunner, continuation
from tests.support.servers import PATIENCE


@pytest.fixture
def gate():
    return Gate(HashRunner())


@pytest.fixture
def engine(gate):
    engine = Engine(BatchBuffer(2, 4, 0), [(Scheduler(8, 200, 2, 64), gate)])
    yield engine
    engine.stop()
    gate.open()
    assert engine.join(PATIENCE)


def tokens(call):
    return [output.token for output in call.results()[0]]


def test_an_output_for_a_caller_that_timed_out_never_reaches_the_next_owner_of_its_id(engine, gate):
    assert continuation([1], 1) != continuation([2], 1)
    old = engine.buffer.put([Query([1], 1)], caller=Caller(deadline=time.monotonic() + 1))
    gate.held()
    with pytest.raises(DeadlineError):
        old.results()
    new = engine.buffer.put([Query([2], 1)])
    assert new.tickets[0].id == old.tickets[0].id

    gate.release()  # the old output arrives
    assert [row.ticket for row in gate.held()] == new.tickets
    assert new.mailbox.empty()
    assert old.mailbox.empty()
    assert engine.buffer.counts().stale_outputs == 1
    gate.release()
    assert tokens(new) == continuation([2], 1)


def test_a_query_joins_between_steps_and_leaves_at_its_own_last_token(engine, gate):
    long = engine.buffer.put([Query([1], 5)])
    gate.held()
    short = engine.buffer.put([Query([2], 1)])
    gate.release()
    assert len(gate.held()) == 2
    gate.release()
    assert tokens(short) == continuation([2], 1)
    assert [row.ticket for row in gate.held()] == long.tickets
    gate.open()
    assert tokens(long) == continuation([1], 5)


def test_a_cancelled_query_wakes_at_once_and_is_in_no_later_step(engine, gate):
    cancelled = engine.buffer.put([Query([1], 100)])
    gate.held()
    other = engine.buffer.put([Query([2], 1)])
    cancelled.cancel()
    with pytest.raises(CancelledError):
        cancelled.results()
    gate.release()
    assert [row.ticket for row in gate.held()] == other.tickets


def fail_with_three_waiting(engine, gate, error):
    calls = [engine.buffer.put([Query([1], 9)] * 3)]  # two running and one queued
    gate.held()
    calls += [engine.buffer.put([Query([2], 9)], streaming=streaming) for streaming in (False, True)]  # not drained
    gate.open(error)
    return calls


def test_a_step_that_raises_once_costs_nobody_an_answer(engine, gate):
    first, *others = fail_with_three_waiting(engine, gate, RuntimeError())
    assert [tokens(call) for call in (first, *others)] == [continuation([id], 9) for id in (1, 2, 2)]
    assert engine.buffer.counts().retries == 2


def test_a_stop_rule_that_raises_fails_its_own_query_alone(engine, gate):
    bad, good = (engine.buffer.put([Query([1], 9, stop_rules=rules)]) for rules in ([lambda _: 1 / 0], []))
    gate.open()
    with pytest.raises(StepError):
        bad.results()
    assert tokens(good) == continuation([1], 9)


@pytest.mark.parametrize("error", [FatalError("ranks lost"), SystemExit()])
def test_the_engine_s_death_fails_every_caller_now_and_later(engine, gate, error):
    for call in fail_with_three_waiting(engine, gate, error):
        with pytest.raises(EngineStoppedError):
            call.results()
    assert engine.failed
    assert not engine.healthy
    with pytest.raises(EngineStoppedError):
        engine.buffer.put([Query([1], 1)])


def test_the_engine_imports_neither_torch_nor_flask():
    code = "import sys, nemo_inference.engine.loop; print(sorted({'torch', 'flask'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


@pytest.mark.parametrize("error", [None, RuntimeError()])
def test_the_next_step_starts_while_one_runs_and_a_failure_leaves_neither_in_flight(error):
    gate = Gate(HashRunner(depth=2))
    engine = Engine(BatchBuffer(2, 4, 0), [(Scheduler(8, 200, 2, 64), gate)])
    call = engine.buffer.put([Query([1], 9)])
    assert [gate.held()[0].stop, gate.held()[0].stop] == [1, 2]
    gate.open(error)
    assert tokens(call) == continuation([1], 9)
    expected = continuation([2], 3)
    assert tokens(engine.buffer.put([Query([2], 9, stop_ids=frozenset(expected[-1:]))])) == expected
    engine.stop()
    assert engine.join(PATIENCE)
    assert not gate.in_flight
