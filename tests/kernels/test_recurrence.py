"""A recurrent layer's bits, wherever its prompt is cut and wherever a snapshot is taken."""

import pytest
import torch

from nemo_inference.kernels.reference import TorchKernels
from nemo_inference.query import Query, Ticket
from nemo_inference.runner.batch import to_batch
from nemo_inference.step import NO_STATE, Row, StateSlots
from tests.support.backends import CPU_PATHS, ON_TRITON, cpu_path, interpreted, triton_kernels
from tests.support.shapes import all_logits, build, random_architecture, random_prompts

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in Triton's interpreter


@pytest.fixture(params=["torch", *CPU_PATHS, *ON_TRITON])
def kernels(request):
    if request.param == "torch":
        return TorchKernels(torch.float32, torch.device("cpu"))
    return (cpu_path(request) if request.param in CPU_PATHS else triton_kernels)(torch.float32)


@pytest.mark.parametrize("seed", [24, 29], ids=["gated delta", "mamba2"])
@torch.inference_mode()
def test_a_prompt_cut_at_any_position_goes_on_alike_from_its_state_and_from_a_snapshot(kernels, seed):
    shape = random_architecture(seed, num_layers=1, hidden_size=16, vocab_size=20)
    [prompt], model = random_prompts(shape, [5 if interpreted(kernels) else 40]), build(kernels, shape)
    [expected] = all_logits(build(TorchKernels(torch.float32, kernels.device), shape), [prompt])

    def run(start, stop, *slots):
        row = Row(
            Ticket(0, 0), Query(prompt, 1), prompt, start, stop, [0, 1], stop - start, False, state=StateSlots(*slots)
        )
        return model(to_batch([row], kernels.device)).to("cpu", copy=True)

    tolerance = 1e-4 if kernels.name == "torch" else 0
    for cut in [1, 3] if interpreted(kernels) else range(1, len(prompt)):
        whole = run(0, len(prompt), NO_STATE, 0, 1, cut)
        torch.testing.assert_close(whole, expected, atol=1e-4, rtol=0)
        chunked = torch.cat([run(0, cut, NO_STATE, 2), run(cut, len(prompt), 2, 2)])
        torch.testing.assert_close(chunked, whole, atol=tolerance, rtol=0)
        torch.testing.assert_close(run(cut, len(prompt), 1, 3), whole[cut:], atol=tolerance, rtol=0)
