"""Quantised weights in the Triton kernels, against their dequantised values and the torch back end."""

import random
from dataclasses import replace

import pytest
import torch

from nemo_inference.architecture import ExpertsSpec, LayerSpec, MlpSpec, RouterSpec
from nemo_inference.checkpoints.names import EXPERT_FC2
from nemo_inference.errors import StartupError
from nemo_inference.kernels.reference import TorchKernels
from nemo_inference.storage.quantized import BITS
from tests.support.backends import DEVICE, HAS_GPU, TRITON_MARKS, triton_gpu, triton_kernels
from tests.support.quantized_forms import FORMS, random_quantized, with_forms
from tests.support.shapes import all_logits, build, random_architecture, random_checkpoint, random_prompts

pytestmark = [*TRITON_MARKS, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
GPU = triton_gpu()

from nemo_inference.kernels.cuda import quantized, tiles  # noqa: E402
from nemo_inference.kernels.cuda.matmul import Matrix, multiply  # noqa: E402

HALF = torch.bfloat16 if HAS_GPU else torch.float16
_LAYER = LayerSpec(
    None, MlpSpec(40, "silu", gated=True, bias=True), ExpertsSpec(3, RouterSpec(2), MlpSpec(16, "silu", True))
)
EXPERTS = replace(random_architecture(1), layers=(_LAYER,), hidden_size=72, vocab_size=30, tied_embeddings=True)


@pytest.mark.parametrize("form", FORMS)
def test_packed_codes_give_the_bits_of_the_dequantised_matrix_in_every_tile_and_in_the_embedding(form):
    torch.manual_seed(0)
    weight, x = random_quantized(form, 20, 200), torch.randn(3, 200).to(DEVICE, HALF)
    held, values = quantized.pack(weight, None, DEVICE), weight.dequantize().to(DEVICE)
    assert held.data.nbytes == 20 * 256 * BITS[weight.kind] // 8
    ids = torch.tensor([19, 0, 7], dtype=torch.int32, device=DEVICE)
    assert torch.equal(quantized.embed(GPU, held, ids), values[ids])
    order = slice(None) if held.order is None else held.order  # the sum follows the stored columns
    plain, expected = Matrix(values[:, order].to(HALF).contiguous()), torch.empty(3, 20, device=DEVICE)
    multiply(GPU, plain, x[:, order].contiguous(), expected)
    for tile in tiles.all_tiles(HALF, quantized=True):
        multiply(GPU, Matrix.of(held, None, False), x, out := torch.empty_like(expected), tile)
        assert torch.equal(out, expected)


@pytest.mark.parametrize("form", FORMS if HAS_GPU else ["gptq"])
def test_quantised_experts_match_the_torch_back_end_and_give_the_same_bits_in_any_batch(form):
    checkpoint, prompts = with_forms(random_checkpoint(EXPERTS), lambda slot: form), random_prompts(EXPERTS, [1, 3])
    expected = torch.cat(all_logits(build(TorchKernels(torch.float32, DEVICE), checkpoint), prompts))
    model = build(triton_kernels(torch.float32), checkpoint)
    together = all_logits(model, prompts)
    torch.testing.assert_close(torch.cat(together), expected, atol=1e-4, rtol=0)
    assert torch.equal(all_logits(model, prompts[1:], random.Random(0), [2])[0], together[1])


def test_experts_of_one_layer_that_are_quantised_differently_are_refused():
    checkpoint = with_forms(
        random_checkpoint(EXPERTS), lambda it: "q8_0" if (it.module, it.expert) == (EXPERT_FC2, 2) else "fp8"
    )
    with pytest.raises(StartupError, match=r"local_experts.2.linear_fc2 is quantised otherwise than .*\.0\.linear_fc2"):
        build(triton_kernels(HALF), checkpoint)
