"""The fair semaphore, the cache, the thread pool, and the way of embeddings into a step."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from nemo_inference.engine.call import Caller
from nemo_inference.errors import CancelledError
from nemo_inference.images.cache import Cache
from nemo_inference.images.spreading import Spreader
from nemo_inference.images.thread_pool import ThreadPool
from nemo_inference.images.tower import TileEmbeddings
from nemo_inference.images.turns import FairSemaphore
from nemo_inference.kernels.cpu.built import native_module, runnable_paths
from nemo_inference.query import PromptImage, Query, Ticket
from nemo_inference.runner.batch import EMBEDDED_AT, EMBEDDINGS, image_inputs, row_inputs
from nemo_inference.step import Row
from tests.support.servers import PATIENCE, together


def stay():
    pass


def leave():
    raise CancelledError


def test_clients_take_turns_before_the_background_and_one_that_leaves_holds_up_nobody():
    turns, order = FairSemaphore(1), []

    def work(client, waits):
        with turns.take(Caller(client, background=client == "job"), waits.set):
            order.append(client)

    with ThreadPoolExecutor(5) as pool, turns.take(Caller(), stay):
        with pytest.raises(CancelledError), turns.take(Caller("gone"), leave):
            order.append("gone")
        for client in "job", "a", "a", "a", "b":
            pool.submit(work, client, waits := threading.Event())
            assert waits.wait(PATIENCE)
    assert order == ["a", "b", "a", "a", "job"]


def test_the_cache_keeps_what_was_used_last_and_what_a_request_still_holds():
    cache = Cache(size=100)

    def use(file):
        (entry := cache.find("", file, False)).tiles[:] = [TileEmbeddings(np.zeros(10, np.float32), b"")]
        cache.keep(entry)
        return entry

    held = use(b"a")
    for file in b"b", b"c", b"b", b"d":
        use(file)
    assert [len(cache.find("", file, False).tiles) for file in (b"a", b"b", b"c", b"d")] == [1, 1, 0, 1]
    del held
    assert not cache.find("", b"a", False).tiles
    assert not cache.find("", b"b", True).tiles


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.1)])
@pytest.mark.parametrize("path", runnable_paths())
def test_spread_operations_are_right_and_have_the_same_bits_on_any_threads(path, dtype, tolerance):
    torch.manual_seed(0)
    x = torch.randn(1, 270, 701)
    plain = nn.Sequential(nn.Linear(701, 99), nn.Sequential(nn.GELU(), nn.Linear(99, 390, bias=False)))
    plain.requires_grad_(False)[0].weight.mul_(4)

    def layer(module):
        heads = module(x).view(1, 270, 3, -1).transpose(1, 2)
        return functional.scaled_dot_product_attention(heads, heads, heads, scale=0.5)

    def spread(spreader, check=stay):
        spreader.pack([module := deepcopy(plain)], dtype)
        assert not list(module.parameters())
        with spreader.spreading(check):
            return layer(module)

    one, three, four = (Spreader(native_module(), path, threads) for threads in (1, 3, 4))
    first, *others = together(spread, [one, three, four, four])
    torch.testing.assert_close(first, layer(plain), atol=tolerance, rtol=0)
    assert all(torch.equal(first, other) for other in others)
    with pytest.raises(CancelledError):
        spread(three, leave)


def test_a_lone_caller_gets_all_the_threads():
    pool, meeting, threads = ThreadPool(3), threading.Barrier(3, timeout=PATIENCE), set()
    with pool.joined():
        pool.each(range(6), lambda _: (meeting.wait(), threads.add(threading.get_ident())))
    assert len(threads) == 3


def test_rows_that_start_and_stop_anywhere_get_their_own_embeddings():
    rng = random.Random(0)
    for _ in range(200):
        step, expected = [], []
        for id in range(rng.randint(1, 4)):
            values, ends = np.float32(100 * id + 1 + np.arange(24))[:, None], sorted(rng.sample(range(21), 4))
            runs = [range(*ends[:2]), range(*ends[2:])]
            query = Query([0] * 20, 9, images=[PromptImage(run.start, values[run], b"") for run in runs])
            start, stop = sorted(rng.sample(range(25), 2))
            step.append(Row(Ticket(0, id), query, [0] * 24, start, stop, [0], 0, False))
            expected += [values[at, 0] * any(at in run for run in runs) for at in range(start, stop)]
        placed = np.zeros((len(expected), 1))
        if arrays := image_inputs(step, row_inputs(step)):
            placed[arrays[EMBEDDED_AT]] = arrays[EMBEDDINGS]
        assert placed[:, 0].tolist() == expected
