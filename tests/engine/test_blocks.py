import random

import numpy as np
import pytest

from nemo_inference.engine.blocks import BlockPool
from nemo_inference.engine.scheduler import Scheduler
from nemo_inference.errors import StepError
from nemo_inference.query import Output, Owner, PromptImage, Query, Scoring, Ticket
from tests.support.runners import HashRunner, continuation

TEXT = random.Random(0).choices(range(50), k=300)


class Rig:
    def __init__(self, blocks=100, step_tokens=512, **more):
        self.scheduler, self.runner = (
            Scheduler(blocks, 1000, 8, step_tokens, **more),
            HashRunner(1, more.get("windows", (0,))),
        )

    def run(self, *queries):
        """The tokens computed, and each query's cached tokens. Every answer must be right."""
        for id, query in enumerate(queries):
            self.scheduler.add(Ticket(0, id), query)
        computed, self.outputs = 0, [[] for _ in queries]
        while not self.scheduler.idle:
            self.runner.submit(step := self.scheduler.plan())
            computed += sum(row.stop - row.start for row in step)
            for output in self.scheduler.apply(self.runner.collect()):
                self.outputs[output.ticket.id].append(output)
            assert self.scheduler.blocks_add_up()
        for query, outputs in zip(queries, self.outputs, strict=True):
            assert [it.token for it in outputs if it.token is not None] == continuation(query.prompt, query.max_tokens)
        return computed, [sum(it.cached_tokens for it in outputs) for outputs in self.outputs]


def test_a_prompt_s_full_blocks_are_computed_once_but_for_its_last_token():
    rig = Rig()
    assert rig.run(Query(TEXT[:100], 1)) == (100, [0])
    assert rig.run(Query(TEXT[:100], 1)) == (4, [96])
    assert rig.run(Query(TEXT[:96], 1)) == (32, [64])
    assert rig.run(Query([*TEXT[:40], 51, *TEXT[41:100]], 1)) == (68, [32])


def test_the_next_turn_of_a_conversation_finds_the_answer_too():
    rig = Rig()
    rig.run(Query(TEXT[:30], 40))
    assert rig.run(Query(TEXT[:30] + continuation(TEXT[:30], 40) + [1], 1)) == (7, [64])


@pytest.mark.parametrize("step_tokens", [20, 50, 512])
def test_prompts_that_arrive_together_compute_their_shared_part_once(step_tokens):
    queries = [Query([*TEXT[:128], n, n], 1) for n in range(8)]
    assert Rig(step_tokens=step_tokens).run(*queries) == (128 + 8 * 2, [0] + [128] * 7)


def test_a_shared_prefix_takes_its_room_once():
    rig = Rig(blocks=4 + 8)
    rig.run(Query(TEXT[:129], 1))
    for n in range(8):
        rig.scheduler.add(Ticket(0, n), Query([*TEXT[:128], n], 5))
    assert len(rig.scheduler.plan()) == 8


def test_a_cached_prompt_is_still_scored_in_full():
    rig = Rig()
    rig.run(Query(TEXT[:100], 1))
    assert rig.run(Query(TEXT[:100], 1, scoring=Scoring(prompt=True))) == (100, [0])
    assert rig.outputs[0][0].logprobs == list(range(100))


def test_a_query_that_fails_leaves_nothing_to_share():
    rig = Rig()
    rig.scheduler.add(Ticket(0, 0), Query(TEXT[:100], 1))
    rig.scheduler.plan()
    rig.scheduler.apply([Output(Ticket(0, 0), error=StepError("not finite"))])
    assert rig.run(Query(TEXT[:100], 1)) == (100, [0])


def test_tenants_share_nothing():
    rig = Rig()
    hits = [rig.run(Query(TEXT[:100], 1, owner=Owner("", 0, tenant)))[1] for tenant in ["1", "2", "", "1"]]
    assert hits == [[0], [0], [0], [96]]


def test_the_same_words_with_another_image_hit_only_before_it():
    rig, embeddings = Rig(), np.zeros((40, 1), np.float32)
    queries = [Query(TEXT[:200], 1, images=[PromptImage(63, embeddings, digest)]) for digest in [b"a", b"b", b"a"]]
    assert [rig.run(query)[1] for query in [*queries, Query(TEXT[:200], 1)]] == [[0], [32], [192], [32]]


def test_the_cache_can_be_turned_off():
    rig = Rig(prefix_cache=False)
    assert [rig.run(Query(TEXT[:100], 1)) for _ in range(2)] == [(100, [0])] * 2


def test_the_prompt_that_was_used_longest_ago_loses_its_end_first():
    rig, (a, b, c) = Rig(blocks=6), (Query([n, *TEXT[:64]], 1) for n in range(3))
    for query in a, b, a, c:
        rig.run(query)
    assert [rig.run(query)[1] for query in (a, b)] == [[64], [32]]


def test_a_sliding_window_gives_back_the_blocks_that_it_no_longer_sees():
    scheduler, runner = Scheduler(100, 1000, 8, 512, windows=(0, 40, 40)), HashRunner(1, (0, 40, 40))
    scheduler.add(Ticket(0, 0), Query(TEXT, 100))
    for _ in range(50):
        runner.submit(scheduler.plan())
        scheduler.apply(runner.collect())
    assert round(100 * scheduler.cache_use) == 11 + 2 * 2


def test_a_prefix_hit_needs_only_the_blocks_in_a_window():
    rig = Rig(blocks=2 * 7 + 4, windows=(0, 40))
    rig.run(Query(TEXT[:200], 2))
    rig.run(Query([51] * 100, 1))  # it takes the blocks that the window left first
    assert rig.run(Query(TEXT[:200], 1)) == (8, [192])


def test_recurrent_layers_resume_at_the_end_of_a_prompt_and_of_its_answer():
    rig = Rig(cache_states=8)
    assert rig.run(Query(TEXT[:100], 70)) == (169, [0])
    assert rig.run(Query(TEXT[:100], 1)) == (4, [96])
    assert rig.run(Query(TEXT[:100] + continuation(TEXT[:100], 70) + [1], 1)) == (11, [160])


def test_recurrent_layers_keep_a_state_where_two_prompts_part():
    rig = Rig(cache_states=8)
    assert [rig.run(Query([*TEXT[:70], *[n] * 60], 1))[1] for n in (51, 52, 53)] == [[0], [0], [64]]


def test_more_callers_than_states_wait_their_turn():
    assert Rig(cache_states=2).run(*(Query([n] * 50, 20) for n in range(7)))[0] == 7 * 69


@pytest.mark.parametrize("seed", range(10))
def test_the_pool_never_reaches_past_the_most_blocks_held_at_once(seed):
    rng, pool, owners, peak = random.Random(seed), BlockPool(40), [], 0
    for _ in range(300):
        if owners and rng.random() < 0.5:
            pool.release(owners.pop(rng.randrange(len(owners))))
        else:
            owners.append(pool.allocate(rng.randint(0, min(5, pool.free))))
        held = [block for blocks in owners for block in blocks]
        peak = max(peak, len(held))
        assert pool.accounts_for(held)
        assert pool.free == 40 - len(held)
        assert all(block < peak for block in held)


def test_the_pool_s_invariant_notices_a_leak_and_a_double_return():
    pool = BlockPool(4)
    blocks = pool.allocate(2)
    assert not pool.accounts_for(blocks[:1])
    pool.release(blocks)
    assert not pool.accounts_for(blocks)
