import random
from dataclasses import replace
from statistics import fmean

import pytest

from nemo_inference.bench import limit
from nemo_inference.description import Description
from nemo_inference.settings import KernelChoice
from tests.support.models import load_reference, save_tiny
from tests.support.servers import in_process


@pytest.fixture
def engine(tiny):
    return Description(**tiny.stats()["engine"])


def test_the_engine_describes_the_matrices_that_transformers_has(engine, tiny_model):
    model = load_reference(tiny_model)
    assert engine.layer_weights == sum(it.numel() for it in model.model.layers.parameters() if it.dim() == 2)
    assert engine.output_weights == model.lm_head.weight.numel()
    assert engine.weight_bytes == 4 * (engine.layer_weights + engine.output_weights)
    assert (engine.device, engine.dtype, engine.ranks, engine.attention_width) == ("cpu", "float32", 1, 2 * 2 * 48)


def test_a_step_takes_its_reading_or_its_arithmetic_whichever_is_longer(engine):
    lengths = [(10, 2), (12, 3), (9, 1)]
    assert list(limit.steps(lengths, 2, 8)) == [(14, 2), (2, 2), (2, 2)]
    engine = replace(engine, layer_weights=100, output_weights=50, weight_bytes=40)
    hardware = limit.Hardware(bytes_per_second=10, multiply_adds_per_second=100)
    assert limit.least_seconds(engine, hardware, lengths, 2, 8) == 15 + 4 + 4
    experts = replace(engine, expert_bytes=80, expert_share=0.25)
    assert limit.least_seconds(experts, hardware, lengths, 2, 8) == 15 + 5.5 + 5.5


def test_a_step_reads_each_expert_that_any_of_its_tokens_chooses(tmp_path):
    folder = save_tiny(tmp_path, "mixtral", num_local_experts=8, num_experts_per_tok=2)
    with in_process(folder) as server:
        engine = Description(**server.stats()["engine"])
    sizes = {name: it.nbytes for name, it in load_reference(folder).named_parameters() if it.dim() > 1}
    experts, rng = sum(size for name, size in sizes.items() if ".experts." in name), random.Random(0)
    others = sum(sizes.values()) - experts - sizes["model.embed_tokens.weight"]
    for tokens in 1, 3, 100:
        chosen = fmean(len({it for _ in range(tokens) for it in rng.sample(range(8), 2)}) for _ in range(500))
        assert limit.bytes_read(engine, tokens) == pytest.approx(others + experts * chosen / 8, rel=0.02)


@pytest.mark.parametrize("seed", range(30))
def test_the_replay_computes_each_token_once(engine, seed):
    rng = random.Random(seed)
    shared, callers, window = rng.choice([0, 7]), rng.randint(1, 9), rng.choice([0, 5, 20])
    lengths = [(shared + rng.randint(1, 20), rng.randint(1, 20)) for _ in range(rng.randint(1, 30))]
    positions = [*range(shared), *(at for prompt, output in lengths for at in range(shared, prompt + output - 1))]
    tokens, logits = zip(*limit.steps(lengths, callers, shared), strict=True)
    assert (sum(tokens), sum(logits)) == (len(positions), sum(output for _, output in lengths))
    assert max(logits) == min(callers, len(lengths))
    seen = sum(min(at + 1, window or at + 1) for at in positions)
    assert limit.attention_work(replace(engine, window=window), lengths, shared) == seen * engine.attention_width


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"device": "cuda"}, "GPU"),
        ({"machine": "another"}, "this machine"),
        ({"machine": None}, "this machine"),
        ({"threads": 5000}, "5000 threads"),
        ({"kernels": "torch"}, "torch kernels"),
    ],
)
def test_the_limit_is_only_for_our_kernels_on_this_machines_cores(engine, change, reason):
    assert limit.obstacle(engine) is None
    assert reason in limit.obstacle(replace(engine, **change))


def test_a_back_end_that_never_speculates_does_not_report_it(engine, tiny_model):
    assert engine.speculation
    with in_process(tiny_model, kernels=KernelChoice.TORCH) as server:
        assert not server.stats()["engine"]["speculation"]
