import random

import pytest
import torch

from nemo_inference.architecture import NormSpec
from nemo_inference.checkpoints import names
from nemo_inference.kernels.cpu.packing import to_int8
from nemo_inference.kernels.ops import Linear, Norm, Program
from nemo_inference.kernels.reference import TorchKernels
from nemo_inference.kernels.weights import Parameters, WeightStore
from tests.support.shapes import all_logits, build, random_architecture, random_checkpoint, random_prompts


def rounded(weight):
    integers, scales = to_int8(weight)
    return integers * scales[:, None]


def test_rounding_loses_at_most_half_a_step_of_each_row():
    weight = torch.randn(300, 50, generator=torch.Generator().manual_seed(0)) * torch.logspace(-9, 9, 300)[:, None]
    weight[7] = 0
    assert ((rounded(weight) - weight).abs().amax(1) <= weight.abs().amax(1) / 253.9).all()


@pytest.mark.parametrize("seed", range(12))
def test_logits_match_the_torch_back_end_on_rounded_weights(cpu_kernels, seed):
    shape = random_architecture(seed)
    prompts, checkpoint = random_prompts(shape, [1, 33, 100]), random_checkpoint(shape)
    for name, held in checkpoint.tensors.items():
        if held.tensor.dim() == 2 and not name.startswith(names.POSITIONS):
            held.tensor = rounded(held.tensor)
    expected = all_logits(build(TorchKernels(torch.float32, torch.device("cpu")), checkpoint), prompts)
    logits = all_logits(build(cpu_kernels(torch.float32, int8=True), shape), prompts)
    assert (torch.cat(logits) - torch.cat(expected)).abs().max() < 5e-3


@pytest.mark.parametrize("seed", range(4))
def test_a_row_has_the_same_bits_in_any_batch(cpu_kernels, seed):
    shape = random_architecture(seed)
    prompts = random_prompts(shape, [1, 2, 31, 70])
    lone, crowded = (build(cpu_kernels(torch.bfloat16, threads=threads, int8=True), shape) for threads in (1, 3))
    alone = [all_logits(lone, [prompt])[0] for prompt in prompts]
    assert all(map(torch.equal, all_logits(crowded, prompts, random.Random(seed)), alone))


def test_the_largest_sums_do_not_overflow_and_what_is_not_finite_stays_so(cpu_kernels):
    ones = torch.ones(30_000)
    weights = WeightStore({"norm": Parameters(ones), "head": Parameters(torch.stack([ones, -ones]))}.__getitem__)
    ops = Norm("x", "normed", "norm", NormSpec("rms", 1e-5)), Linear("normed", "y", "head")
    head = cpu_kernels(torch.float32, int8=True).compile(Program(ops, "x", "y"), weights, None)
    hidden = 1000 * torch.stack([ones, 0 * ones, ones, ones])
    hidden[2, 5], hidden[3, 5] = torch.nan, torch.inf
    logits = head(hidden, None)
    torch.testing.assert_close(logits[:2], torch.tensor([[30_000.0, -30_000], [0, 0]]), rtol=2e-3, atol=0)
    assert not logits[2:].isfinite().any()
