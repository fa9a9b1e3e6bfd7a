"""What 8 and 16 GPUs would send each other. Nothing is computed, and no NCCL runs."""

import json
from collections import deque

import pytest

from tests.support.jobs import job
from tests.support.large_shapes import LARGE_SHAPES

pytest.importorskip("triton", reason="Triton has wheels for Linux only")


def traces(*arguments):
    with job([{}], *arguments, program="tests.runner.trace_ranks:main") as ranks:
        ranks.ranks[0].join(280)
        assert ranks.codes() == [0], ranks.log()
        return json.loads(ranks.output())


def stuck_calls(calls):
    """Each rank waits in a collective until all its ranks are in the same one. Returns those that never end."""
    queues = list(map(deque, calls))
    while True:
        heads = [queue[0] if queue else None for queue in queues]
        ready = [rank for rank, call in enumerate(heads) if call and all(heads[it] == call for it in call[1])]
        if not ready:
            return [call for call in heads if call]
        for rank in ready:
            queues[rank].popleft()


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("shape", "layers", "tensor", "pipeline", "data"),
    [
        ("llama-3-70b", 2, 8, 1, 1),
        ("nemotron-4-340b", 2, 8, 2, 1),
        ("deepseek-v3", 2, 8, 1, 1),
        slow("deepseek-v3", 4, 8, 2, 1),
        slow("llama-3-70b", 0, 8, 1, 1),
        slow("llama-3-70b", 4, 2, 2, 2),
        slow("llama-3-70b", 2, 16, 1, 1),
        slow("nemotron-4-340b", 0, 8, 2, 1),
    ],
)
def test_every_rank_s_collectives_match_from_loading_to_each_kind_of_step(shape, layers, tensor, pipeline, data):
    ranks = traces(shape, layers, tensor, pipeline, data)
    assert len(ranks) == tensor * pipeline * data
    for phase in ranks[0]:
        assert all(rank[phase] for rank in ranks)
        assert stuck_calls([rank[phase] for rank in ranks]) == [], phase
    assert stuck_calls([ranks[0]["one caller"][1:], *(rank["one caller"] for rank in ranks[1:])])

    full, stream = ranks[0]["a full step"], 2048 * LARGE_SHAPES[shape].hidden_size
    assert not [call for rank in ranks for calls in rank.values() for call in calls if "reduce" in call[0]]
    assert [size for name, *_, size in full if name == "send"] == [4 * stream // tensor] * (pipeline > 1)
    if tensor > 2:
        assert "alltoall_base" not in [name for name, *_ in ranks[0]["one caller"]]
        embedding, *sums = [size for name, *_, size in full if name == "alltoall_base"]
        assert (embedding, max(sums)) == (4 * stream, 2 * stream)
