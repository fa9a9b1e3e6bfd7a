"""A draft model's proposer, with runners that check their paged caches, and a clock that only their steps move."""

import logging
import math
import random
import zlib
from collections import Counter, deque
from types import SimpleNamespace

import pytest

from nemo_inference.engine import draft_proposer
from nemo_inference.engine.scheduler import Scheduler
from nemo_inference.query import Output, Query, Ticket
from tests.support import runners
from tests.support.runners import HashRunner, continuation


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """The text has no repeats either, so the n-gram lookup finds nothing."""
    monkeypatch.setattr(runners, "next_token", lambda tokens: zlib.crc32(bytes(tokens)) % 200)
    monkeypatch.setattr(draft_proposer, "perf_counter", lambda: now.seconds)
    return (now := SimpleNamespace(seconds=0.0))


class HashDraft:
    """It is right in so many cases of a hundred, and less sure where it is wrong."""

    step_tokens, context_length = 64, 4000

    def __init__(self, clock, right=75, cost=0.06, blocks=400, windows=(0,)):
        self.clock, self.right, self.cost, self.cache_blocks, self.windows = clock, right, cost, blocks, windows
        self.tokens, self._runner = 0, HashRunner(1, windows)

    def run(self, step):
        self.tokens += (tokens := sum(row.stop - row.start for row in step))
        self.clock.seconds += self.cost + 0.003 * tokens
        self._runner.submit(step)
        outputs = self._runner.collect()
        for row, output in zip(step, outputs, strict=True):
            if row.samples:
                draw = random.Random(bytes(row.tokens))
                is_right = draw.randrange(100) < self.right
                output.token, output.logprobs = (
                    output.token + (not is_right),
                    [math.log(draw.uniform(0.1, 0.6) + 0.39 * is_right)],
                )
        return outputs


def serve(clock, draft, queries, batch=1, depth=1, stages=1, per_token=0.02, blocks=400, scheduler=None):
    """The seconds that it takes, on a device that runs its steps in turn while the host goes on."""
    scheduler = scheduler or Scheduler(blocks, 4000, batch, 64, stages, draft_budget=12, draft_model=draft)
    runner, answers, ends, start = HashRunner(depth), [[] for _ in queries], deque(), clock.seconds
    for id, query in enumerate(queries):
        scheduler.add(Ticket(0, id), query)
    while not scheduler.idle or ends:
        if step := scheduler.plan():
            tokens = sum(row.stop - row.start for row in step)
            assert tokens <= 12 or not any(row.drafts for row in step)
            runner.submit(step)
            ends.append(max(clock.seconds, *ends, 0) + 1 + per_token * tokens)
        if ends and (not step or len(ends) == depth):
            clock.seconds = max(clock.seconds, ends.popleft())
            for output in scheduler.apply(runner.collect()):
                answers[output.ticket.id].append(output.token)
        assert scheduler.blocks_add_up()
        assert not draft or scheduler.proposer.blocks_add_up()
    assert answers == [continuation(query.prompt, query.max_tokens) for query in queries]
    return clock.seconds - start


def chats(count, prompt=40, tokens=100):
    return [Query(random.Random(n).choices(range(200), k=prompt), tokens) for n in range(count)]


@pytest.mark.parametrize(("batch", "depth", "least"), [(1, 1, 2), (1, 2, 2), (3, 1, 1.6), (3, 2, 1.6)])
def test_a_good_draft_model_saves_most_of_the_time(clock, batch, depth, least):
    plain, drafted = (serve(clock, draft, chats(6), batch, depth) for draft in (None, HashDraft(clock)))
    assert plain / drafted > least


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize(
    ("draft", "per_token", "queries"),
    [
        ({"right": 0}, 0.02, chats(12)),
        ({"right": 10}, 0.02, chats(40, 300, 30)),
        ({"cost": 1}, 0.02, chats(12)),
        ({}, 9, chats(12, 4)),
    ],
    ids=["always wrong", "long prompts", "as slow as the model", "costly to verify"],
)
def test_a_draft_model_that_does_not_pay_costs_at_most_3_percent(clock, draft, per_token, queries, depth):
    plain, drafted = (serve(clock, it, queries, 1, depth, 1, per_token) for it in (None, HashDraft(clock, **draft)))
    assert drafted < 1.03 * plain


def test_a_draft_model_that_begins_to_pay_is_taken_up_again(clock):
    draft = HashDraft(clock, right=0)
    scheduler = Scheduler(400, 4000, 1, 64, draft_budget=12, draft_model=draft)
    bad = serve(clock, draft, chats(5), scheduler=scheduler)
    draft.right = 75
    assert serve(clock, draft, chats(10)[5:], scheduler=scheduler) < 0.7 * bad


@pytest.mark.parametrize("stalls", [1, 3, 8])
def test_stalls_in_the_first_steps_do_not_end_the_drafting(clock, stalls):
    plain, draft = serve(clock, None, chats(4)), HashDraft(clock)
    scheduler = Scheduler(400, 4000, 1, 64, draft_budget=12, draft_model=draft)
    apply, run, left = scheduler.apply, draft.run, [7] * stalls

    def stalling_run(step):
        clock.seconds += bool(left)
        return run(step)

    def stalling_apply(outputs):
        clock.seconds += left.pop() if left and draft.tokens else 0
        return apply(outputs)

    draft.run, scheduler.apply = stalling_run, stalling_apply
    serve(clock, draft, chats(12)[4:], scheduler=scheduler)
    assert not left
    assert serve(clock, draft, chats(4), scheduler=scheduler) < plain / 1.8


def test_the_draft_model_reads_nothing_under_load_nor_a_long_prompt_for_a_short_answer(clock):
    serve(clock, draft := HashDraft(clock), chats(7, prompt=4), batch=7)
    serve(clock, draft, chats(2, 2000, 16))
    assert draft.tokens == 0


def test_the_draft_model_reads_a_shared_prefix_once(clock):
    [first] = chats(1, 320, 20)
    serve(clock, draft := HashDraft(clock), [Query([*first.prompt, n], 20) for n in range(5)])
    assert 320 < draft.tokens < 2 * 320


@pytest.mark.parametrize("seed", range(40))
def test_small_caches_windows_and_pipelines_leave_the_draft_models_cache_right(clock, caplog, seed):
    rng = random.Random(seed)
    windows, (depth, stages) = rng.choice([(0,), (0, 40), (33,)]), rng.choice([(1, 1), (2, 1), (3, 3)])
    draft = HashDraft(clock, rng.choice([60, 95]), blocks=rng.randint(3, 12) * len(windows), windows=windows)
    draft.context_length, opening = rng.choice([90, 4000]), rng.choices(range(200), k=70)
    queries = [Query([*opening[: rng.randint(1, 70)], n], rng.randint(2, 60)) for n in range(12)]
    serve(clock, draft, queries, rng.randint(1, 8), depth, stages, blocks=rng.randint(5, 20))
    assert draft.tokens
    assert not caplog.records


@pytest.mark.parametrize("fault", ["error", "no token"])
def test_a_broken_draft_model_harms_no_answer(clock, caplog, fault):
    draft, runs = HashDraft(clock), Counter()

    def run(step):
        runs[fault] += 1
        if fault == "error":
            raise MemoryError
        return [Output(row.ticket) for row in step]

    draft.run = run
    serve(clock, draft, chats(2))
    assert runs[fault] == 1 if fault == "error" else runs[fault] > 1
    assert [it.levelno for it in caplog.records] == [logging.ERROR] * (fault == "error")
