import random

import pytest

from nemo_inference.checkpoints.random_weights import SHAPES, llama_shape
from tests.support.shapes import changed

SMOL, LLAMA_70B = llama_shape(30, 576, 9, 3, 1536, 49_152), SHAPES["llama-3-70b"]


@pytest.mark.parametrize(
    ("shape", "sizes"), [(SMOL, [30]), (SMOL, [17, 13]), (LLAMA_70B, [40, 40]), (LLAMA_70B, [27, 27, 26])]
)
def test_the_last_stage_gives_up_layers_only_for_costly_logits(shape, sizes):
    assert [len(stage) for stage in shape.stages(len(sizes))] == sizes


def test_stages_hold_each_layer_once_and_none_is_empty_or_larger_than_the_first():
    rng = random.Random(0)
    for _ in range(500):
        shape = changed(SMOL, num_layers=rng.randint(1, 40), vocab_size=rng.randint(1, 10 ** rng.randint(3, 6)))
        stages = shape.stages(count := rng.randint(1, shape.num_layers))
        assert [layer for stage in stages for layer in stage] == list(range(shape.num_layers))
        assert len(stages) == count
        assert all(0 < len(stage) <= len(stages[0]) for stage in stages)
