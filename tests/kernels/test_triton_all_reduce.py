"""The ranks' sum on the Triton kernels, fused with the residual and the norm. One process plays all the ranks."""

import pytest
import torch
from torch.nn import functional

from nemo_inference.architecture import NormSpec
from nemo_inference.kernels.ops import Add, AllReduce, Norm, Program
from nemo_inference.kernels.weights import Parameters, WeightStore
from tests.support.backends import DEVICE, HAS_GPU, TRITON_MARKS, triton_gpu, triton_kernels

pytestmark = [*TRITON_MARKS, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
triton_gpu()

from nemo_inference.kernels.cuda import norms  # noqa: E402

HALF = torch.bfloat16 if HAS_GPU else torch.float16


class OtherRanks:
    """Rank 0's side of a group whose other ranks always have the same terms."""

    def __init__(self, terms, scatters):
        self.size, self._terms, self._scatters = 1 + len(terms), terms, scatters

    def exchange(self, partial, add):
        assert partial.dtype == HALF
        terms = torch.cat([partial[None], self._terms])
        if not self._scatters:
            return terms
        return torch.cat([add(share.contiguous()) for share in terms.flatten(1).chunk(self.size, 1)]).view(
            1, *partial.shape
        )


@pytest.mark.parametrize(("kind", "width"), [("rms", 24), ("layer", 72)], ids=["in registers", "read again"])
def test_the_sum_has_the_same_bits_gathered_or_scattered_and_wherever_a_stage_ends(kind, width, monkeypatch):
    monkeypatch.setattr(norms, "_MOST_CHANNELS", 32)
    generator = torch.Generator().manual_seed(0)
    x, scale, bias, *others = torch.randn(6, 2, width, generator=generator).to(DEVICE)
    others = torch.stack(others).to(HALF)
    others[0], others[1] = 2**15, -(2**15)  # so that the order of the sum shows
    weights = WeightStore(lambda name: Parameters(scale[0], bias[0] if kind == "layer" else None))
    first, last = (Norm("x", output, "norm", NormSpec(kind, 1e-5)) for output in ("update", "normed"))
    adding = first, AllReduce("update", "update"), Add("update", "x")

    def run(scatters, *stages):
        result, group = x.clone(), OtherRanks(others, scatters)
        for ops in stages:
            result = triton_kernels(HALF).compile(Program(ops, "x", ops[-1].output), weights, group)(result, None)
        return result

    total = run(False, (first,)).to(HALF).float() + others[0] + others[1] + others[2]
    hidden = x + total.to(HALF)
    assert torch.equal(run(False, adding), hidden)
    assert torch.equal(run(True, adding[:2]), total.to(HALF).float())
    fused = run(False, (*adding, last))
    assert torch.equal(run(True, (*adding, last)), fused)
    assert torch.equal(run(True, adding, (last,)), fused)
    if kind == "layer":
        torch.testing.assert_close(fused, functional.layer_norm(hidden, [width], scale[0], bias[0]))
    else:
        torch.testing.assert_close(fused, functional.rms_norm(hidden, [width], scale[0], 1e-5))
