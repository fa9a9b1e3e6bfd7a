"""The start-up check, with faults planted in the Triton kernels."""

from dataclasses import replace

import pytest
import torch

from nemo_inference.architecture import ExpertsSpec, RouterSpec
from nemo_inference.errors import StartupError
from nemo_inference.model.tensor_parallel import TensorParallelGroup
from nemo_inference.runner.kernel_check import KernelCheck
from tests.support.backends import HAS_GPU, TRITON_MARKS, triton_gpu, triton_kernels
from tests.support.quantized_forms import with_forms
from tests.support.shapes import changed, random_architecture, random_checkpoint

pytestmark = [*TRITON_MARKS, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
triton_gpu()

from nemo_inference.kernels.cuda import backend, matmul, norms, quantized, sampling, tiles  # noqa: E402

SMALL = changed(random_architecture(0), 1, {"num_heads": 2, "num_kv_heads": 1}, {"intermediate_size": 16})
SMALL = changed(SMALL, hidden_size=32, vocab_size=50)


def check(shape=SMALL, sizes=(1, 2), dtype=torch.float16, exchange=lambda found: [found], group=None, form_of=None):
    kernels = triton_kernels(dtype)
    with torch.inference_mode():
        layers = range(shape.num_layers)
        checkpoint = with_forms(random_checkpoint(shape), form_of) if form_of else random_checkpoint(shape)
        KernelCheck(checkpoint, kernels, group or TensorParallelGroup(), layers, sizes).require(exchange)
    return kernels


def skew_products(monkeypatch, factor):
    def multiply(gpu, matrix, x, out):
        matmul.multiply(gpu, matrix, x, out)
        out *= factor(gpu, matrix, len(x))

    monkeypatch.setattr(backend, "multiply", multiply)


class Twins(TensorParallelGroup):
    """The second of two ranks, whose terms are the same."""

    def __init__(self):
        self.rank, self.size = 1, 2

    def all_gather(self, tensor):
        return torch.stack([tensor, tensor])


def test_correct_kernels_pass_on_a_rank_that_has_half_of_the_experts():
    experts = ExpertsSpec(4, RouterSpec(2), expert_parallel=2)
    shape = replace(SMALL, layers=(replace(SMALL.layers[0], experts=experts),))
    assert not check(shape, group=Twins()).gpu.one_tile_shape


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30))
def test_correct_kernels_pass_whatever_ops_a_layer_has(seed):
    shape = random_architecture(seed)
    group = Twins() if 2 in shape.tensor_parallel_sizes() else None
    kernels = check(shape, (1, 20), torch.bfloat16 if HAS_GPU else torch.float16, group=group)
    assert not kernels.gpu.one_tile_shape


def test_a_wrong_op_stops_the_start_and_names_itself_and_the_way_round(monkeypatch):
    skew_products(monkeypatch, lambda gpu, matrix, rows: 1 if matrix.activation == "none" else 1.1)
    with pytest.raises(StartupError, match=r"Linear op from 'normed' to 'intermediate' differs .* --kernels torch"):
        check(sizes=[1])


def test_wrong_sampling_stops_the_start(monkeypatch):
    sample = sampling.sample
    monkeypatch.setattr(sampling, "sample", lambda gpu, logits, draws: sample(gpu, logits, draws * 0))
    with pytest.raises(StartupError, match="sampling draws other tokens"):
        check(sizes=[1])


def test_a_kernel_that_does_not_compile_names_itself(monkeypatch):
    monkeypatch.setattr(norms.triton, "next_power_of_2", lambda size: size + 1)
    with pytest.raises(StartupError, match=r"failed in _normalize: .*power of 2.* --kernels torch"):
        check()


def test_tiles_that_round_differently_give_way_to_one_shape(monkeypatch, caplog):
    skew_products(monkeypatch, lambda gpu, matrix, rows: 1.002 if rows == 1 and not gpu.one_tile_shape else 1)
    kernels = check()
    assert "'qkv' gives a token other bits in a step of 1 than in a prompt of 2" in caplog.text
    assert kernels.compiler.endswith("with one tile shape")
    assert len({tiles.choose_tile(kernels.gpu, torch.bfloat16, rows, 4096) for rows in (1, 64, 2048)}) == 1


def test_a_difference_that_one_shape_does_not_cure_on_any_rank_stops_the_start():
    others = iter(["", "rank 1's op varies"] * 2)
    with pytest.raises(StartupError, match="rank 1's op varies; --kernels torch"):
        check(sizes=[1], exchange=lambda found: [found, next(others)])


def test_the_check_covers_each_layers_quantised_forms_and_the_embedding(monkeypatch):
    shape = replace(SMALL, layers=(replace(SMALL.layers[0], attention=None),) * 3)
    forms, seen = {None: "fp8", 0: "q4_k", 1: "q4_k", 2: "nvfp4"}, []
    skew_products(monkeypatch, lambda gpu, matrix, rows: seen.append(matrix.packed.format) or 1)
    check(shape, [1], form_of=lambda slot: forms[slot.layer])
    assert seen == ["int4"] * 6 + ["fp4"] * 6 + ["fp8"] * 3  # two products in a layer, and three runs of each
    monkeypatch.setattr(quantized, "embed", lambda gpu, table, ids: torch.zeros(len(ids), 32, device=ids.device))
    with pytest.raises(StartupError, match="the embedding differs"):
        check(replace(shape, layers=shape.layers[:1]), [1], form_of=lambda slot: "int8")
