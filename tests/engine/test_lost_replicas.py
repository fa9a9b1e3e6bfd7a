"""Several front ends and replicas that trade real messages, on one thread, while processes die and freeze."""

import copy
import logging
import random
from collections import Counter, deque
from dataclasses import replace
from types import SimpleNamespace

import pytest

from nemo_inference.engine.buffer import BatchBuffer
from nemo_inference.engine.call import Caller
from nemo_inference.engine.loads import LoadTable
from nemo_inference.engine.messages import StepResults, encode_report
from nemo_inference.engine.replica_link import SILENT_TICKS, ReplicaLink
from nemo_inference.engine.replica_loop import ReplicaLoop
from nemo_inference.engine.replica_port import ReplicaPort, Sender
from nemo_inference.engine.scheduler import Scheduler
from nemo_inference.errors import CancelledError, ClientFullError, FatalError, QueueFullError, StepError
from nemo_inference.query import Query, Sampling, Scoring
from tests.engine.test_simulation import POISON, received
from tests.support.runners import Faulty, HashRunner, continuation

BATCH, QUEUE, PER_CLIENT = 4, 12, 10


def with_counting_rule(recipe):
    """The query stops at its `recipe`th even token, so a rule that has missed a token stops too late."""

    def give(query):
        evens = []
        return replace(query, stop_rules=[lambda it: evens.append(1 - it[-1] % 2) or sum(evens) == recipe])

    return give


def expected(query):
    tokens = continuation(query.prompt, query.max_tokens)
    evens = [n for n, token in enumerate(tokens, 1) if token % 2 == 0]
    return tokens[: evens[query.recipe - 1]] if query.recipe and len(evens) >= query.recipe else tokens


class SimulatedReplica:
    def __init__(self, job, depth=1, windows=(0,), **more):
        self.port, self.is_frozen = ReplicaPort(with_counting_rule, SimpleNamespace(submit=self._later)), False
        self.scheduler = Scheduler(14 * len(windows), 4000, BATCH, 40, windows=windows, **more)
        self.loop = ReplicaLoop(self.port, 0, self.scheduler, Faulty(HashRunner(depth, windows), job.fault))
        self.chores = []

    def _later(self, function, *arguments):
        self.chores.append(lambda: function(*arguments))


class SimulatedJob:
    def __init__(self, rng, workers, replicas, **shape):
        self.rng, self._shape, self.seen, self.wires = rng, shape, Counter(), {}
        self.table, self.buffers, self.links = LoadTable(replicas, workers), {}, {}
        self.replicas = {index: SimulatedReplica(self, **shape) for index in range(replicas)}
        self._count = replicas
        for worker in range(workers):
            self.start_worker(worker)

    def fault(self, step):
        is_fatal = any(row.query.prompt[0] == POISON and row.stop > len(row.query.prompt) for row in step)
        return FatalError() if is_fatal else None

    def start_worker(self, worker):
        (table := copy.copy(self.table)).column = worker
        self.buffers[worker] = buffer = BatchBuffer(BATCH, QUEUE, 0, self._count, table)
        self.links |= {(worker, index): ReplicaLink(buffer, index) for index in range(self._count)}
        for index in self.replicas:
            self._connect(worker, index)

    def kill_worker(self, worker):
        for index, replica in self.replicas.items():
            replica.port.disconnect(self.wires.pop((worker, index)).sender)
        self.table.clear(worker)
        self.start_worker(worker)

    def start_replica(self, index):
        self.replicas[index] = SimulatedReplica(self, **self._shape)
        for worker in self.buffers:
            self._connect(worker, index)

    def kill_replica(self, index, loses_messages=True):
        del self.replicas[index]
        for worker in self.buffers:
            back = list(self.wires.pop((worker, index)).back)
            for message in back[: self.rng.randint(0, len(back))] if loses_messages else back:
                self.links[worker, index].receive(message)
            self.links[worker, index].lose()

    def _connect(self, worker, index):
        self.wires[worker, index] = wire = SimpleNamespace(out=deque(), back=deque())
        wire.sender = Sender(wire.back.append)
        self.links[worker, index].connect(wire.out.append)

    def tick(self):
        for (worker, index), wire in self.wires.items():
            self.links[worker, index].tick()
            if not self.replicas[index].is_frozen:
                wire.back.append(encode_report(StepResults([])))

    def turn(self):
        """Some messages arrive, and some replicas take a step."""
        for (worker, index), wire in self.wires.items():
            self.links[worker, index].send_work()
            while wire.back and self.rng.random() < 0.8:
                self.links[worker, index].receive(wire.back.popleft())
            while wire.out and not self.replicas[index].is_frozen and self.rng.random() < 0.8:
                self.replicas[index].port.receive(wire.sender, wire.out.popleft())
        for index, replica in list(self.replicas.items()):
            if not replica.is_frozen and self.rng.random() < 0.7:
                if replica.chores:
                    replica.chores.pop(self.rng.randrange(len(replica.chores)))()
                try:
                    replica.loop.turn(wait=False)
                    assert replica.scheduler.blocks_add_up()
                except FatalError:
                    self.seen["poisoned"] += 1
                    self.kill_replica(index, loses_messages=False)

    def settle(self, turns=40):
        for _ in range(turns):
            self.turn()
        return self


def harm(job, calls):
    """No replica is harmed while a query that has already been in a loss is yet to make a token."""
    rng, states = job.rng, [it for buffer in job.buffers.values() for it in buffer._slots.values()]
    is_calm = not any(it.is_suspect or it.query.prompt[0] == POISON for it in states)
    for index in range(job._count):
        if not (replica := job.replicas.get(index)):
            job.start_replica(index) if rng.random() < 0.05 else None
        elif rng.random() < (0.03 if replica.is_frozen else 0.004):
            replica.is_frozen = not replica.is_frozen
        elif is_calm and rng.random() < 0.006:
            job.seen["killed"] += 1
            return job.kill_replica(index)
    if rng.random() < 0.001:
        job.seen["workers"] += 1
        worker = rng.choice(list(job.buffers))
        for call in [call for call in calls if call.buffer is job.buffers[worker]]:
            del calls[call]
        job.kill_worker(worker)
    return job.tick() if rng.random() < 0.2 else None


def simulate(seed, **shape):
    rng = random.Random(seed)
    job = SimulatedJob(rng, rng.randint(2, 3), rng.randint(2, 3), depth=rng.choice([1, 2]), **shape)
    calls, cancelled, opening, made = {}, set(), rng.choices(range(50), k=70), 0

    def query(first=0):
        prompt = [first, *opening[: rng.choice([0, 70])], *rng.choices(range(50), k=rng.randrange(60))]
        more = {
            "scoring": rng.choice([None, Scoring(prompt=True)]),
            "recipe": rng.choice([None, 9]) if not first else None,
        }
        return Query(prompt, rng.randint(3, 30), Sampling(seed=rng.getrandbits(100)), **more)

    while made < 25 or any(map(len, job.buffers.values())):
        if made < 25 and rng.random() < 0.1:
            queries = [query(POISON)] if made == 12 else [query() for _ in range(rng.choice([1, 1, 5]))]
            try:
                calls[
                    rng.choice(list(job.buffers.values())).put(queries, True, Caller(rng.choice("ab"), PER_CLIENT))
                ] = queries
                made += 1
            except QueueFullError:
                job.seen["refused"] += 1
        held = Counter(it.query.owner.client for buffer in job.buffers.values() for it in buffer._slots.values())
        assert max(held.values(), default=0) <= PER_CLIENT
        if calls and rng.random() < 0.01:
            cancelled.add(call := rng.choice(list(calls)))
            call.cancel()
        harm(job, calls)
        job.turn()
    for replica in job.replicas.values():
        replica.is_frozen = False
    job.settle()
    assert not any(len(it.port) or it.scheduler.cache_use for it in job.replicas.values())
    assert not any(job.table._cells.tobytes().strip(b"\0"))
    for call, queries in calls.items():
        for asked, outputs in zip(queries, received(call, len(queries)), strict=True):
            tokens, ending = [it.token for it in outputs if it.token is not None], type(outputs[-1].error)
            assert [it.is_last for it in outputs] == [False] * (len(outputs) - 1) + [True]
            assert tokens == expected(asked)[: len(tokens) if outputs[-1].error else None]
            scored = [position for output in outputs for position in output.logprobs]
            assert scored == list(
                range(len(asked.prompt) + len(tokens) - 1 if asked.scoring and tokens else len(scored))
            )
            is_poison = asked.prompt[0] == POISON
            assert {type(None): not is_poison, StepError: job.seen["poisoned"], CancelledError: call in cancelled}[
                ending
            ]
            job.seen[ending, is_poison] += 1
    assert job.seen["poisoned"] <= 3
    return job.seen + Counter(moved=sum(buffer.counts().retries for buffer in job.buffers.values()))


@pytest.mark.parametrize(
    "shape", [{"draft_budget": 12}, {"windows": (0, 33), "cache_states": 9}], ids=["plain", "hybrid"]
)
@pytest.mark.parametrize("seeds", [range(10), pytest.param(range(10, 200), marks=pytest.mark.slow)], ids=str)
def test_every_query_gets_its_own_tokens_once_whichever_processes_are_lost(caplog, shape, seeds):
    caplog.set_level(logging.CRITICAL, "nemo_inference")
    seen = sum((simulate(seed, **shape) for seed in seeds), Counter())
    assert seen.keys() >= {"killed", "workers", "refused", "moved", (StepError, True), (CancelledError, False)}
    assert seen[StepError, False] <= seen[type(None), False] / 100  # two unrelated losses, before its next token


def test_a_query_that_has_brought_down_two_replicas_gets_an_error_and_those_beside_it_their_answers():
    job = SimulatedJob(random.Random(0), workers=2, replicas=3)
    others = job.buffers[0].put(queries := [Query([n], 60) for n in range(9)])
    poison = job.settle(10).buffers[1].put([Query([POISON], 9)])
    job.settle(500)
    with pytest.raises(StepError, match="two replicas"):
        poison.results()
    assert [[it.token for it in outputs] for outputs in others.results()] == list(map(expected, queries))
    assert len(job.replicas) == 1


def test_a_silent_replica_gets_no_new_work_and_gives_up_what_it_has_not_begun():
    job = SimulatedJob(random.Random(0), workers=2, replicas=2)
    job.replicas[0].is_frozen = True
    early = job.buffers[0].put([Query([1], 2)] * 4)
    assert job.settle().buffers[0].counts().new_tokens == 4
    for _ in range(SILENT_TICKS + 1):
        job.tick()
        job.settle(5)
    late = job.buffers[1].put([Query([1], 2)] * 4)
    job.settle()
    assert (early.new_tokens, late.new_tokens) == (8, 8)


def test_a_query_follows_its_prefix_from_any_worker_unless_that_replica_is_much_busier():
    job, text = SimulatedJob(random.Random(0), workers=2, replicas=3), [n % 50 for n in range(100)]
    job.buffers[0].put([Query([7], 500)])  # so that the tie between the replicas falls otherwise the next time
    first = job.buffers[0].put([Query(text, 1)])
    job.buffers[0].close(CancelledError()) if job.settle() and first.new_tokens else None
    following = job.settle().buffers[1].put([Query([*text, 5], 1)])
    job.settle()
    assert following.cached_tokens == {0: 96}
    job.buffers[1].put([Query([*text, 6], 500)] * 9)
    assert min(job.table.load(replica, False)[0] for replica in range(3)) > 0


def test_a_query_that_a_replica_cannot_read_fails_alone():
    job = SimulatedJob(random.Random(0), workers=1, replicas=1)
    before = job.buffers[0].put([good := Query([1], 9, recipe=3)])
    bad = job.buffers[0].put([Query([1], 9, Sampling(top_k=1.5), recipe=2), Query([1], 9, recipe=2)])
    after = job.buffers[0].put([good])
    job.settle(100)
    assert [type(outputs[-1].error) for outputs in received(bad, 2)] == [StepError] * 2
    assert [[it.token for it in call.results()[0]] for call in (before, after)] == [expected(good)] * 2


def test_the_requests_of_two_workers_never_share_a_turn():
    job = SimulatedJob(random.Random(0), workers=2, replicas=1)
    for buffer in [*job.buffers.values()] * 2:
        buffer.put([Query([1], 9)])
    assert len({it.query.owner for buffer in job.buffers.values() for it in buffer._slots.values()}) == 4


def test_the_limits_bind_the_whole_job():
    job = SimulatedJob(random.Random(0), workers=2, replicas=2)
    job.buffers[0].put([Query([1], 9)] * 6, caller=Caller("a", 8))
    with pytest.raises(ClientFullError):
        job.buffers[1].put([Query([1], 9)] * 3, caller=Caller("a", 8))
    job.buffers[1].put([Query([1], 9)] * (2 * BATCH + QUEUE - 6), caller=Caller("b"))
    with pytest.raises(QueueFullError, match="the server is full"):
        job.buffers[0].put([Query([1], 9)], caller=Caller("c"))
    job.kill_worker(1)
    job.buffers[1].put([Query([1], 9)] * 2, caller=Caller("a", 8))
