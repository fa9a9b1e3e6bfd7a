import math
import random

import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from nemo_inference.kernels.interface import NO_TOKEN, Draw
from nemo_inference.kernels.reference import TorchKernels
from nemo_inference.query import Sampling
from nemo_inference.runner.sampler import uniform
from tests.support.backends import CPU_PATHS, ON_TRITON, cpu_path, interpreted, triton_kernels

REFERENCE = TorchKernels(torch.float32, torch.device("cpu"))
ALMOST_ONE = 1 - 2**-48


@pytest.fixture(params=[*CPU_PATHS, *ON_TRITON])
def kernels(request):
    if request.param in CPU_PATHS:
        return cpu_path(request)(torch.float32)
    return triton_kernels(torch.float32)


def random_logits(*size):
    return torch.randn(size, generator=torch.Generator().manual_seed(0)) * 3


def sample(kernels, logits, draws):
    draws = torch.tensor(draws, dtype=torch.float64, device=kernels.device)
    return kernels.sample(logits.to(kernels.device), draws).tolist()


def both(kernels, logits, *draws):
    """The tokens, on which both back ends must agree."""
    rows = torch.tensor([logits] * len(draws), dtype=torch.float32)
    tokens = sample(kernels, rows, draws)
    assert tokens == sample(REFERENCE, rows, draws)
    return tokens


@pytest.mark.parametrize("size", [1, 5, 257, 50257])
def test_log_softmax_matches_double_precision(kernels, size):
    logits = random_logits(3, size) + torch.tensor([[0], [-500], [500]])
    assert (kernels.log_softmax(logits.to(kernels.device)).cpu() - logits.double().log_softmax(-1)).abs().max() < 5e-6


@pytest.mark.parametrize("size", [1, 7, 300, 17003])
def test_draws_match_the_torch_back_end(kernels, size):
    rng, logits = random.Random(size), random_logits(16 if interpreted(kernels) else 200, size)
    logits[::2] = logits[::2].round()  # with ties
    choices = [0, 0.3, 1, 2.5], [0, 0, 1, 3, 50, size], [1, 0.95, 0.37, 0], [0, 0, 0.05, 1]
    draws = [Draw(*map(rng.choice, choices), rng.random()) for _ in logits]
    assert sample(kernels, logits, draws) == sample(REFERENCE, logits, draws)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [(1.0, 0, 1.0, 0.0), (2.0, 10, 1.0, 0.0), (1.5, 0, 0.8, 0.0), (2.0, 0, 1.0, 0.1), (3.0, 20, 0.9, 0.15)],
)
@pytest.mark.parametrize("varying", ["seed", "stream", "position"])
def test_tokens_follow_the_distribution_that_transformers_gives(cpu_kernels, temperature, top_k, top_p, min_p, varying):
    kernels = cpu_kernels(torch.float32)
    logits, count = random_logits(1, 40) / 2, 10_000
    warped = logits
    for warper in TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or 40), TopPLogitsWarper(top_p):
        warped = warper(None, warped)
    expected = MinPLogitsWarper(min_p)(None, warped).softmax(-1)[0] * count
    numbers = [
        uniform(Sampling(), n) if varying == "position" else uniform(Sampling(**{varying: n}), 3) for n in range(count)
    ]
    tokens = sample(kernels, logits.repeat(count, 1), [Draw(temperature, top_k, top_p, min_p, u) for u in numbers])
    seen, possible = torch.tensor(tokens).bincount(minlength=40), expected > 0
    assert not seen[~possible].any()
    chi_square, freedom = ((seen - expected) ** 2 / expected)[possible].sum(), possible.sum() - 1
    assert chi_square < freedom + 5 * math.sqrt(2 * freedom)


@pytest.mark.parametrize("temperature", [0, 5e-324, 1e-40, 1e-8])
def test_a_tiny_temperature_is_greedy(kernels, temperature):
    assert both(kernels, [1, 3.001, 3, -2], *(Draw(temperature, 0, 0.9, 0, u) for u in (0, ALMOST_ONE))) == [1, 1]


def test_a_huge_temperature_keeps_top_k_and_barred_tokens(kernels):
    draws = [Draw(1e308, k, 1, 0, u) for k in (0, 1) for u in (0, ALMOST_ONE)]
    assert both(kernels, [-math.inf, 1, 3, 2, -math.inf], *draws) == [1, 3, 2, 2]


def test_top_p_keeps_the_token_that_takes_the_sum_past_it(kernels):
    logits = [math.log(p) for p in (0.5, 0.3, 0.2)]
    assert both(kernels, logits, *(Draw(1, 0, p, 0, ALMOST_ONE) for p in (0, 0.49, 0.51, 0.81))) == [0, 0, 1, 2]


@pytest.mark.filterwarnings("ignore:overflow")  # NumPy's, in Triton's interpreter
def test_logits_at_the_ends_of_float32_are_sampled(kernels):
    assert both(kernels, [-3.4e38, 3.4e38, 0], Draw(1, 2, 0.5, 0.1, 0.5)) == [1]


@pytest.mark.parametrize("logits", [[0, math.nan], [0, math.inf], [-math.inf, -math.inf]])
def test_logits_that_are_no_distribution_give_no_token(kernels, logits):
    assert both(kernels, logits, Draw(0, 0, 1, 0, 0.5), Draw(1, 1, 0.5, 0, 0.5)) == [NO_TOKEN] * 2


@pytest.mark.parametrize("kernels", ON_TRITON, indirect=True)
def test_ties_among_the_top_tokens_go_to_the_lowest_ids_on_a_gpu(kernels):
    logprobs = random_logits(9, 5000).round().to(kernels.device)
    expected = logprobs.sort(descending=True, stable=True)
    for count in 1, 20:
        values, ids = kernels.top(logprobs, count)
        assert torch.equal(ids.sort().values, expected.indices[:, :count].sort().values)
        assert torch.equal(values, logprobs.gather(1, ids))
