import random

import pytest

from nemo_inference.engine.scheduler import Scheduler
from nemo_inference.query import Finish, Query, Scoring, Ticket
from nemo_inference.step import BLOCK_TOKENS
from tests.support.runners import HashRunner, continuation


def run_step(scheduler, runner):
    step = scheduler.plan()
    runner.submit(step)
    return step, scheduler.apply(runner.collect())


def expected_answer(query, longest_prompt):
    tokens = continuation(query.prompt, min(query.max_tokens, longest_prompt + 1 - len(query.prompt)))
    for count, token in enumerate(tokens, 1):
        if token in query.stop_ids:
            return tokens[:count], Finish.STOP
    return tokens, Finish.LENGTH


def simulate(seed, depth, stages):
    """Random arrivals and cancellations under random limits. Returns the number of preemptions."""
    rng = random.Random(seed)
    batch_size, step_tokens = rng.randint(1, 8), rng.choice([3, 8, 50, 512])
    limits = rng.randint(1, 10), rng.choice([60, 150]), batch_size, step_tokens, stages
    scheduler = Scheduler(*limits, draft_budget=rng.choice([0, 12]))
    runner = HashRunner(depth)
    queries, received, live, dropped, waited = {}, {}, [], set(), 0
    while len(queries) < 25 or not scheduler.idle:
        while len(queries) < 25 and (scheduler.idle or rng.random() < 0.2):
            ticket = Ticket(len(queries), 0)
            prompt = [rng.randrange(50) for _ in range(rng.randint(1, rng.choice([20, scheduler.longest_prompt])))]
            scoring, stop_ids = (
                rng.choice([None, Scoring(), Scoring(prompt=True)]),
                frozenset(rng.sample(range(50), rng.randint(0, 1))),
            )
            queries[ticket], received[ticket] = (
                Query(prompt, rng.randint(1, 60), scoring=scoring, stop_ids=stop_ids),
                [],
            )
            scheduler.add(ticket, queries[ticket])
            live.append(ticket)
        if step := scheduler.plan():
            runner.submit(step)
        # The oldest soon moves again, so nobody starves.
        is_moving = live[0] in [output.ticket for outputs in runner.in_flight for output in outputs]
        waited = 0 if is_moving else waited + 1
        assert waited < (depth if step_tokens > batch_size else 60 * batch_size)
        outputs = scheduler.apply(runner.collect()) if len(runner.in_flight) == depth or not step else []
        assert stages == 1 or not any(row.awaits_token for row in step)  # the first stage never sees the last's
        assert len(step) <= batch_size
        assert sum(row.stop - row.start for row in step) <= step_tokens
        assert all(row.samples <= row.logits <= row.stop - row.start for row in step)
        for output in outputs:
            assert output.ticket in live
            received[output.ticket].append(output)
            if output.is_last:
                live.remove(output.ticket)
        if live and rng.random() < 0.01:
            dropped.add(victim := live.pop(rng.randrange(len(live))))
            scheduler.drop(victim)
        assert scheduler.blocks_add_up()

    assert not live
    for ticket in queries.keys() - dropped:
        query, outputs = queries[ticket], received[ticket]
        tokens = [output.token for output in outputs if output.token is not None]
        assert (tokens, outputs[-1].finish) == expected_answer(query, scheduler.longest_prompt)
        positions = list(range(len(query.prompt) + len(tokens) - 1))
        scored = positions[0 if query.scoring.prompt else -len(tokens) :] if query.scoring else []
        assert [position for output in outputs for position in output.logprobs] == scored
    return scheduler.preemptions


@pytest.mark.parametrize("seeds", [range(start, start + 20) for start in range(0, 100, 20)], ids=str)
@pytest.mark.parametrize(("depth", "stages"), [(1, 1), (2, 1), (2, 2), (4, 4)])
def test_every_query_ends_once_with_its_own_tokens_and_no_block_leaks(seeds, depth, stages):
    assert sum(simulate(seed, depth, stages) for seed in seeds) > 20


@pytest.mark.parametrize("stages", [2, 3, 4])
def test_every_stage_has_an_equal_step_in_flight(stages):
    scheduler, runner, sizes = Scheduler(100, 1000, 12, 100, stages), HashRunner(stages), []
    for id in range(12):
        scheduler.add(Ticket(0, id), Query([id], 50))
    for _ in range(20):
        if step := scheduler.plan():
            runner.submit(step)
        sizes.append(len(step))
        if len(runner.in_flight) == stages or not step:
            scheduler.apply(runner.collect())
    assert sizes[2:] == [12 // stages] * 18  # the short prompts shared one step


def test_a_step_is_planned_before_the_last_has_given_its_token_but_never_past_max_tokens():
    scheduler = Scheduler(100, 1000, 4, 100)
    scheduler.add(Ticket(0, 0), Query([1, 2, 3], 2))
    steps = [scheduler.plan() for _ in range(3)]
    assert [[(row.start, row.stop, row.awaits_token) for row in step] for step in steps] == [
        [(0, 3, False)],
        [(3, 4, True)],
        [],
    ]


def test_a_long_prompt_is_chunked_beside_a_query_that_keeps_decoding():
    scheduler, runner = Scheduler(100, 1000, 4, 100), HashRunner()
    scheduler.add(Ticket(0, 0), Query([1], 9))
    scheduler.add(Ticket(0, 1), Query([2] * 250, 9))
    steps = [run_step(scheduler, runner)[0] for _ in range(4)]
    assert [[row.stop - row.start for row in step] for step in steps] == [[1, 99], [1, 99], [1, 52], [1, 1]]
    assert [step[1].logits for step in steps] == [0, 0, 1, 1]


def test_a_full_cache_preempts_the_youngest():
    scheduler, runner = Scheduler(2, 1000, 4, 100), HashRunner()
    for id in 0, 1:
        scheduler.add(Ticket(0, id), Query([id] * BLOCK_TOKENS, 2))
    steps = [run_step(scheduler, runner)[0] for _ in range(3)]
    spans = [[(row.ticket.id, row.start, row.stop) for row in step] for step in steps]
    assert spans == [[(0, 0, 32), (1, 0, 32)], [(0, 32, 33)], [(1, 0, 33)]]
