"""The buffer, the schedulers and their loops together, on one thread, with a clock of our own."""

import logging
import random
from collections import Counter
from types import SimpleNamespace

import pytest

from nemo_inference.engine.buffer import BatchBuffer
from nemo_inference.engine.call import Caller
from nemo_inference.engine.replica_loop import ReplicaLoop
from nemo_inference.engine.scheduler import Scheduler
from nemo_inference.errors import CancelledError, DeadlineError, NotFiniteError, QueueFullError, StepError
from nemo_inference.query import Output, Query, Scoring
from tests.support.runners import Faulty, HashRunner, continuation

POISON = 99


class World:
    def __init__(self, monkeypatch, rng, batch, blocks=400, tokens=64, replicas=1, depth=1, stages=1, faults=0, **more):
        self.rng, self.now, self.steps, self.faults = rng, 0, [], faults
        self._has_failed, self._prompts = set(), 0
        monkeypatch.setattr("nemo_inference.engine.buffer.time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr("nemo_inference.engine.replica_loop.time", SimpleNamespace(monotonic=lambda: self.now))
        self.buffer = BatchBuffer(batch, 60, 0, replicas)
        self.schedulers = [Scheduler(blocks, 4000, batch, tokens, stages, **more) for _ in range(replicas)]
        runners = [Faulty(HashRunner(depth, more.get("windows", (0,))), self._fault) for _ in range(replicas)]
        self.loops = [ReplicaLoop(self.buffer, n, self.schedulers[n], runners[n]) for n in range(replicas)]

    def _fault(self, step):
        self.steps.append(step)
        size, queries = sum(row.stop - row.start for row in step), {id(row.query) for row in step}
        if any(row.query.prompt[0] == POISON and row.stop > len(row.query.prompt) for row in step):
            return RuntimeError()
        if size > 1 and self.rng.random() < self.faults:
            return MemoryError()
        if step[0].query.owner.client and not queries & self._has_failed and self.rng.random() < self.faults:
            self._has_failed |= queries  # a second mishap, when alone, would be taken for the query's own fault
            return RuntimeError() if len(step) > 1 else None
        return None

    def turn(self):
        self.now += 1
        assert self.now < 100_000
        self.rng.choice(self.loops).turn(wait=False)
        assert all(scheduler.blocks_add_up() for scheduler in self.schedulers)

    def put(self, client, count, prompt=1, tokens=1, background=False):
        self._prompts += count
        queries = [Query([(self._prompts - n) % POISON] * prompt, tokens) for n in range(count)]
        return self.buffer.put(queries, caller=Caller(client, background=background))


def received(call, count):
    outputs = [[] for _ in range(count)]
    while not call.mailbox.empty():
        index, some = call.mailbox.get()
        outputs[index] += some
    return outputs


def corrupt_prefix_hits(scheduler, rng):
    """Now and then a sequence's logits are not finite, through the fault of a block from the prefix cache."""
    begin_nan_retry = scheduler.begin_nan_retry

    def corrupting(outputs):
        with_hits = {ticket for ticket, sequence in scheduler._sequences.items() if sequence.prefix_hits}
        corrupt = [it.ticket for it in outputs if it.ticket in with_hits and rng.random() < 0.02]
        return begin_nan_retry([Output(ticket, error=NotFiniteError()) for ticket in corrupt])

    scheduler.begin_nan_retry = corrupting


def simulate(monkeypatch, seed, windows=(0,), states=False):
    rng = random.Random(seed)
    depth, stages = rng.choice([(1, 1), (2, 1), (3, 3)])
    limits = rng.randint(1, 8), rng.randint(3, 12) * len(windows), rng.choice([8, 20, 200]), rng.randint(1, 3)
    more = {"cache_states": rng.randint(2, 12)} if states else {"draft_budget": rng.choice([0, 12])}
    world = World(monkeypatch, rng, *limits, depth, stages, faults=0.03, windows=windows, **more)
    for scheduler in world.schedulers:
        corrupt_prefix_hits(scheduler, rng)
    calls, cancelled, openings = {}, set(), [[], *(rng.choices(range(50), k=70) for _ in range(2))]

    def query():
        text = rng.choice(openings)[: rng.randint(25, 70)] + rng.choices(
            range(50), k=rng.randrange(rng.choice([9, 60]))
        )
        prompt = [POISON if rng.random() < 0.05 else 0, *text[: world.schedulers[0].longest_prompt - 36]]
        return Query(prompt, rng.randint(2, 35), scoring=rng.choice([None, Scoring(prompt=True)]))

    while len(calls) < 25 or len(world.buffer) or not all(loop.idle for loop in world.loops):
        if len(calls) < 25 and rng.random() < 0.15:
            queries = [query() for _ in range(rng.choice([1, 1, 2, 9]))]
            deadline = rng.choice([None] * 5 + [world.now + rng.randrange(80)])
            caller = Caller(rng.choice("abc"), 20, deadline, background=rng.random() < 0.2)
            try:
                calls[world.buffer.put(queries, rng.random() < 0.5, caller)] = queries
            except QueueFullError:
                assert len(world.buffer) + len(queries) > (
                    world.buffer.background_capacity if caller.background else 20
                )
        if calls and rng.random() < 0.01:
            cancelled.add(call := rng.choice(list(calls)))
            call.cancel()
        world.turn()

    assert all(scheduler.cache_use == 0 for scheduler in world.schedulers)
    counts = world.buffer.counts()
    seen = Counter(preemptions=sum(it.preemptions for it in world.schedulers), retries=counts.retries)
    seen.update(hits=counts.cached_tokens, right=counts.accepted_drafts, wrong=counts.drafts - counts.accepted_drafts)
    for call, queries in calls.items():
        for query, outputs in zip(queries, received(call, len(queries)), strict=True):
            assert [output.is_last for output in outputs] == [False] * (len(outputs) - 1) + [True]
            tokens, ending = [o.token for o in outputs if o.token is not None], type(outputs[-1].error)
            assert tokens == continuation(query.prompt, len(tokens) if outputs[-1].error else query.max_tokens)
            scored = [position for output in outputs for position in output.logprobs]
            assert scored == list(range(len(scored)))
            assert not query.scoring or not tokens or len(scored) == len(query.prompt) + len(tokens) - 1
            assert {
                type(None): query.prompt[0] != POISON,
                StepError: query.prompt[0] == POISON,
                CancelledError: call in cancelled,
                DeadlineError: call.caller.deadline is not None,
            }[ending]
            seen[ending] += 1
    return seen


@pytest.mark.parametrize("first", range(0, 100, 20))
def test_every_query_ends_once_with_its_own_tokens_and_all_blocks_come_back(monkeypatch, caplog, first):
    caplog.set_level(logging.CRITICAL, "nemo_inference")
    seen = sum((simulate(monkeypatch, seed) for seed in range(first, first + 20)), Counter())
    endings = {type(None), StepError, CancelledError, DeadlineError}
    assert seen.keys() == {"preemptions", "retries", "hits", "right", "wrong", *endings}


@pytest.mark.parametrize(
    ("windows", "states"), [((0, 40, 40), False), ((7,), False), ((0,), True), ((0, 33), True)], ids=str
)
def test_it_is_the_same_with_sliding_windows_and_recurrent_states(monkeypatch, caplog, windows, states):
    caplog.set_level(logging.CRITICAL, "nemo_inference")
    seen = sum((simulate(monkeypatch, seed, windows, states) for seed in range(12)), Counter())
    assert seen.keys() >= {"preemptions", "retries", "hits", StepError}


def shares(steps, measure):
    counts = Counter()
    for row in (row for step in steps for row in step):
        counts[row.query.owner] += measure(row)
    return list(counts.values())


def test_a_batch_s_rows_are_shared_among_clients_and_then_among_a_client_s_requests(monkeypatch):
    world = World(monkeypatch, random.Random(0), batch=12)
    for client, expected in ("a", [12]), ("b", [6, 6]), ("b", [6, 3, 3]), ("c", [4, 2, 2, 4]):
        world.put(client, 15, tokens=500)
        for _ in range(5):
            world.turn()
        assert shares(world.steps[-1:], lambda _: 1) == expected


def test_prompt_tokens_are_shared_in_the_same_way(monkeypatch):
    world = World(monkeypatch, random.Random(0), batch=12)
    for client, count in ("a", 3), ("b", 1), ("b", 1):
        world.put(client, count, prompt=2000)
    for _ in range(20):
        world.turn()
    assert shares(world.steps, lambda row: row.stop - row.start) == [640, 320, 320]


@pytest.mark.parametrize("batch", [1, 4])
@pytest.mark.parametrize("rival", [lambda n: "big", lambda n: "other", str], ids=["itself", "one", "ever new"])
def test_a_long_prompt_that_needs_the_whole_cache_does_not_starve_in_a_flood_of_short_ones(monkeypatch, batch, rival):
    world, big = World(monkeypatch, random.Random(0), batch, blocks=10), None
    for n in range(400):
        if n == 20:
            big = world.put("big", 2, prompt=310, tokens=5)
        if len(world.buffer) < 30:
            world.put(rival(n), 2, prompt=20, tokens=3)
        world.turn()
    assert big.new_tokens == 10


def test_small_requests_pass_a_prompt_that_waits_for_blocks_and_it_starts_no_later_for_them(monkeypatch):
    starts = []
    for crowd in False, True:
        world = World(monkeypatch, random.Random(0), batch=8, blocks=32, tokens=1024)
        world.put("a", 1, prompt=130, tokens=100)
        world.turn()
        large, small = world.put("a", 1, prompt=930), []
        while not large.new_tokens:
            if crowd and world.now % 10 == 0:
                small.append(world.put("a", 1, prompt=3, tokens=35))
            world.turn()
            assert large.new_tokens or all(call.new_tokens for call in small)
        starts.append(world.now)
    assert starts[0] == starts[1] > 100


@pytest.mark.parametrize(("streaming", "scored", "chunk"), [(False, False, 511), (True, False, 64), (True, True, 32)])
def test_a_slow_model_takes_a_long_prompt_in_small_chunks_while_a_stream_waits(monkeypatch, streaming, scored, chunk):
    world = World(monkeypatch, random.Random(0), batch=8, tokens=512)
    world.buffer.put([Query([1], 50)], streaming)
    world.turn()
    world.buffer.put([Query([2] * 1500, 1, scoring=Scoring(prompt=scored))])
    world.turn()
    world.schedulers[0].step_times.record(world.steps[-1], 0.7)
    world.turn()
    assert [row.stop - row.start for row in world.steps[-1]] == [1, chunk]
    world.schedulers[0].step_times.record(world.steps[-1] * 2, 0.0001)
    world.turn()
    assert [row.stop - row.start for row in world.steps[-1]] > [1, min(chunk, 400)]


@pytest.mark.parametrize(("depth", "stages"), [(1, 1), (2, 1), (2, 2)])
def test_a_sequence_that_gives_up_only_its_place_is_not_computed_again(monkeypatch, depth, stages):
    world = World(monkeypatch, random.Random(0), batch=4, depth=depth, stages=stages)
    big, shorts = world.put("big", 4, prompt=100, tokens=100), []
    while big.new_tokens < 400:
        if world.now % 20 == 19:
            assert all(short.new_tokens for short in shorts)
            shorts.append(world.put("small", 1))
        world.turn()
    assert len(shorts) > 3
    assert shares(world.steps, lambda row: row.stop - row.start)[0] == 4 * 199


def test_a_step_that_has_shrunk_grows_back(monkeypatch):
    world = World(monkeypatch, random.Random(0), batch=2, faults=1)
    world.put("", 1, prompt=64, tokens=500)
    for _ in range(3):
        world.turn()
    assert world.schedulers[0].step_tokens == 8
    world.faults = 0
    for _ in range(300):
        world.turn()
    assert world.schedulers[0].step_tokens == 64


def tokens_of(step, background):
    return sum(row.stop - row.start for row in step if row.query.owner.background == background)


@pytest.mark.parametrize("replicas", [1, 2])
def test_background_work_gives_up_its_places_and_its_tokens(monkeypatch, replicas):
    world = World(monkeypatch, random.Random(0), batch=8, tokens=128, replicas=replicas)
    job = world.put("a", world.buffer.background_capacity, prompt=100, tokens=20, background=True)
    with pytest.raises(QueueFullError):
        world.put("a", 1, background=True)
    for _ in range(9):
        world.turn()
    assert {tokens_of(step, True) for step in world.steps} == {32}
    world.steps.clear()
    live = world.put("a", world.buffer.capacity, prompt=40, tokens=3)
    while live.new_tokens < 3 * world.buffer.capacity:
        world.turn()
    beside = [step for step in world.steps if tokens_of(step, False)]
    assert max(sum(not row.query.owner.background for row in step) for step in beside) == 8
    assert all(tokens_of(step, True) <= max(0, 4 - tokens_of(step, False)) for step in beside)
    assert replicas > 1 or beside == world.steps
    while len(world.buffer):
        world.turn()
    assert job.new_tokens == 20 * world.buffer.background_capacity


def test_background_work_on_one_replica_keeps_no_live_query_waiting(monkeypatch):
    world = World(monkeypatch, random.Random(0), batch=4, replicas=2)
    jobs = [world.put("a", 1, tokens=500, background=True) for _ in range(8)]
    for job in jobs[::2]:
        job.cancel()
    live = [world.put("b", 1, tokens=500) for _ in range(12)]
    for _ in range(20):
        world.turn()
    assert [bool(call.new_tokens) for call in live] == [True] * 8 + [False] * 4


def test_background_steps_stay_small_while_a_live_query_is_in_another_stage(monkeypatch):
    world = World(monkeypatch, random.Random(0), batch=8, tokens=512, depth=4, stages=4)
    world.put("a", 1, tokens=50)
    world.put("b", 6, prompt=1000, background=True)
    for _ in range(20):
        world.turn()
    assert max(tokens_of(step, True) for step in world.steps) == 16


def test_a_preempted_prompt_s_own_blocks_are_not_reported_as_cached(monkeypatch):
    world = World(monkeypatch, random.Random(0), batch=4, blocks=20)
    job = world.put("a", 1, prompt=600, background=True)
    for _ in range(12):
        world.turn()
    world.put("b", 1, prompt=60)
    while len(world.buffer):
        world.turn()
    assert (world.schedulers[0].preemptions, job.cached_tokens) == (1, {0: 0})


@pytest.mark.parametrize("callers", [1, 3])
def test_two_steps_in_flight_speculate_as_well_as_one_and_leave_no_row_out(monkeypatch, callers):
    counts = []
    for depth, draft_budget in (1, 0), (1, 12), (2, 12):
        world = World(monkeypatch, random.Random(0), batch=4, depth=depth, draft_budget=draft_budget)
        world.put("a", callers, prompt=8, tokens=200)
        while len(world.buffer):
            world.turn()
        counts.append(len(world.steps))
        assert (rows := list(map(len, world.steps))) == sorted(rows, reverse=True)
    plain, one, two = counts
    assert max(one, two) < 0.9 * plain
