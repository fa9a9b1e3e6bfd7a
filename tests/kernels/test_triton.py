"""The Triton kernels against torch. The interpreter is slow, and wrong in bfloat16, so a GPU gets more cases."""

import math
import random
from dataclasses import replace

import pytest
import torch

from nemo_inference.architecture import AttentionSpec
from nemo_inference.checkpoints.random_weights import SHAPES
from nemo_inference.kernels.interface import Batch
from nemo_inference.kernels.reference import TorchKernels
from nemo_inference.query import Query, Ticket
from nemo_inference.runner.batch import to_batch
from nemo_inference.step import Row
from tests.support.backends import DEVICE, HAS_GPU, TRITON_MARKS, triton_gpu, triton_kernels
from tests.support.shapes import all_logits, build, changed, random_architecture, random_prompts

pytestmark = [*TRITON_MARKS, pytest.mark.filterwarnings("ignore::RuntimeWarning")]  # NumPy's, about masked lanes
GPU = triton_gpu()

from nemo_inference.kernels.cuda import tiles, work  # noqa: E402
from nemo_inference.kernels.cuda.attention import AttentionKernel  # noqa: E402
from nemo_inference.kernels.cuda.matmul import Matrix, multiply  # noqa: E402

HALF = torch.bfloat16 if HAS_GPU else torch.float16
TOLERANCE = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
SMALL = random_architecture(1, num_layers=1, hidden_size=32, mlp={"intermediate_size": 16}, vocab_size=50)


def random_tensor(*size, dtype=torch.float32):
    return torch.randn(size, generator=torch.Generator().manual_seed(sum(size))).to(DEVICE, dtype)


def check_against_torch(shape, dtype, lengths):
    prompts = random_prompts(shape, lengths)
    expected = torch.cat(all_logits(build(TorchKernels(torch.float32, DEVICE), shape), prompts))
    error = (torch.cat(all_logits(build(triton_kernels(dtype), shape), prompts)) - expected).abs()
    assert error.mean() < TOLERANCE[dtype]
    assert error.max() < 20 * TOLERANCE[dtype]


def check_same_bits(shape, dtype, lengths, chunks):
    prompts, model = random_prompts(shape, lengths), build(triton_kernels(dtype), shape)
    alone = [all_logits(model, [prompt])[0] for prompt in prompts]
    model.kernels._cache.fill_(math.nan)  # as the blocks' last owners may leave them
    assert all(map(torch.equal, all_logits(model, prompts, random.Random(0), chunks), alone))


@pytest.mark.parametrize("seed", range(24) if HAS_GPU else [*range(0, 12, 2), 3, 9, 11, 14, 17, 18, 21])
def test_triton_logits_match_the_torch_back_end(seed):
    shape, dtype = random_architecture(seed), [torch.float32, HALF, torch.float16][(seed + seed // 3) % 3]
    dtype = torch.float32 if shape.layers[0].experts else dtype  # or a rounding might change a token's experts
    check_against_torch(changed(shape, num_layers=1 + HAS_GPU), dtype, [1, 33, 100] if HAS_GPU else [1, 11])


@pytest.mark.parametrize("seed", range(24) if HAS_GPU else [0, 1, 3])
def test_triton_gives_a_row_the_same_bits_in_any_batch_chunking_and_cache(seed):
    shape, dtype = random_architecture(seed), [torch.float32, HALF, torch.float16][(seed + seed // 3) % 3]
    lengths = [1, 2, 31, 32, 70, 150] if HAS_GPU else [1, 3, 18]
    check_same_bits(changed(shape, num_layers=1 + HAS_GPU), dtype, lengths, [1, 1, 2, 5, 40])


def test_triton_lets_a_row_read_a_block_that_another_fills_in_the_same_step():
    model, [prompt] = build(triton_kernels(HALF), changed(SMALL, attention={"window": 0})), random_prompts(SMALL, [34])
    model.kernels._cache.fill_(math.nan)
    rows = [Row(Ticket(0, n), Query(prompt, 1), prompt, start, 34, [5, n], 1, True) for n, start in enumerate([0, 32])]
    with torch.inference_mode():
        assert torch.equal(*model(to_batch(rows, DEVICE)))


def attend(spec, dtype, spans, cache, queries, room, gpu=GPU):
    """Attention alone, for rows that are `spans` of one sequence, whose blocks lie in reverse."""

    def ints(values):
        return torch.tensor(values, dtype=torch.int32, device=DEVICE)

    kernel, positions = AttentionKernel(gpu, spec, dtype), ints([position for span in spans for position in span])
    starts = ints([sum(map(len, spans[:n])) for n in range(len(spans) + 1)])
    blocks = ints([list(reversed(range(len(cache) // 32)))] * len(spans))
    paged = cache.unflatten(0, (-1, 32)).flip(0).flatten(0, 1)
    plan = work.cut(gpu, Batch(positions, positions, starts, blocks, positions), spec.window, kernel.tile_tokens, room)
    return kernel(plan, queries[positions].flatten(1), paged).view(len(positions), spec.num_heads, -1)


@pytest.mark.parametrize(
    ("heads", "groups", "size", "window", "room"),  # with room for 4 spans, the last row is tiled
    [
        *[(4, 1, 16, 0, 99), (7, 1, 80, 300, 99), (2, 2, 128, 40, 99), (3, 1, 256, 0, 99), (71, 1, 64, 0, 99)],
        *[(4, 1, 128, 0, 4), (8, 2, 96, 513, 4)],
    ],
)
def test_triton_attention_over_several_spans_is_right_and_the_same_tiled_or_spread(heads, groups, size, window, room):
    spec = AttentionSpec(heads, groups, size, window=window)
    cache, queries = random_tensor(1312, groups, 2, size, dtype=HALF), random_tensor(1312, heads, size, dtype=HALF)
    positions = [255, 256, 1281]
    spread = attend(spec, HALF, [[position] for position in positions], cache, queries, room)
    assert torch.equal(attend(spec, HALF, [[254, 255, 256], [1280, 1281]], cache, queries, room)[[1, 2, 4]], spread)
    if size == 16:
        one_shape = replace(GPU, one_tile_shape=True)
        assert torch.equal(attend(spec, HALF, [[255], [256]], cache, queries, room, one_shape), spread[:2])
    for position, found in zip(positions, spread, strict=True):
        seen = cache[max(0, position + 1 - window) if window else 0 : position + 1].double()
        keys, values = seen.repeat_interleave(heads // groups, 1).unbind(2)
        weights = (torch.einsum("hc,khc->hk", queries[position].double(), keys) / size**0.5).softmax(-1)
        assert (found - torch.einsum("hk,khc->hc", weights, values)).abs().max() < TOLERANCE[HALF]


@pytest.mark.parametrize("inputs", [512, 328, 37])
@pytest.mark.parametrize("dtype", [HALF, torch.float32], ids=str)
def test_every_triton_tile_gives_a_product_the_same_bits(inputs, dtype):
    x, weight = random_tensor(70, inputs, dtype=dtype), random_tensor(130, inputs, dtype=dtype)
    results = []
    for tile in tiles.all_tiles(dtype):
        results.append(out := torch.ones(70, 130, device=DEVICE))
        multiply(GPU, Matrix(weight, adds=True), x, out, tile)
    assert (results[0] - 1 - x.double() @ weight.double().T).abs().max() < 2e-4
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.gpu
def test_triton_at_the_width_of_llama_3_8b_is_right_and_the_same_in_any_company():
    shape = changed(SHAPES["llama-3-8b"], num_layers=1, vocab_size=4000)
    check_against_torch(shape, torch.bfloat16, [1, 300, 700])
    check_same_bits(shape, torch.bfloat16, [1, 17, 60, 130, 400, 1100], [1, 1, 1, 7, 50, 300])


@pytest.mark.gpu
def test_triton_reaches_past_two_to_the_31_in_a_matrix_its_logits_and_a_cache():
    shape = changed(SMALL, attention=vars(AttentionSpec(2, 2, 128)))
    weight = torch.zeros(2**20 + 64, 2048, dtype=HALF, device=DEVICE)
    weight[-1], x = 1, torch.ones(2050, 2048, dtype=HALF, device=DEVICE)
    multiply(GPU, Matrix(weight), x, logits := torch.zeros(len(x), len(weight), device=DEVICE))
    kernels, draws = triton_kernels(HALF), torch.zeros(len(x), 5, dtype=torch.float64, device=DEVICE)
    assert kernels.sample(logits, draws).tolist() == [len(weight) - 1] * len(x)
    del weight, logits
    model, prompts = build(kernels, shape), random_prompts(shape, [70])
    expected = all_logits(model, prompts)
    kernels.allocate_cache(2**17 + 64)
    assert torch.equal(all_logits(model, prompts, first_block=2**17)[0], expected[0])
