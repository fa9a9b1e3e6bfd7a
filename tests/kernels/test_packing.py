"""Every storage of the CPU kernels keeps each weight's exact value, and gives a row the same bits in any step."""

from itertools import product

import pytest
import torch

from nemo_inference.kernels.ops import Linear, Program
from nemo_inference.kernels.weights import Parameters, WeightStore
from nemo_inference.storage.quantized import BITS, Quantized


def loaded(kernels, weight, bias=None, **options):
    """The product with a matrix, a function that reads all of it back, and its store."""
    weights = WeightStore({"w": Parameters(weight, bias)}.__getitem__)
    run = kernels.compile(Program((Linear("x", "y", "w", **options),), "x", "y"), weights, None)
    rows = torch.arange(len(weight), dtype=torch.int32)
    return lambda x: run(x, None), lambda: kernels.embedding("w", weights)(rows), weights


def random_quantized(kind, shape, group_size, offsets=False, order=False, scales=torch.float16):
    low = 0 if kind == "fp4" else -(2 ** (BITS[kind] - 1))
    codes = torch.randint(low, low + 2 ** BITS[kind], shape, dtype=torch.int8)
    if kind == "fp8":
        codes[codes & 127 == 127] = 0  # NaN
    groups = torch.randn(2, shape[0], -(-shape[1] // group_size)).to(scales).float() * 2.0**-9
    shuffled = torch.randperm(shape[1], dtype=torch.int32) if order else None
    return Quantized(kind, codes, groups[0], group_size, groups[1] if offsets else None, shuffled)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_every_bfloat16_comes_back(cpu_kernels):
    weight = torch.randperm(2**16).to(torch.int16).view(torch.bfloat16).view(128, 512)
    for matrix in weight, weight.T, weight[3:100, 5:402]:
        _, read, _ = loaded(cpu_kernels(torch.bfloat16), matrix)
        torch.testing.assert_close(read(), matrix.float(), rtol=0, atol=0, equal_nan=True)


def test_float32_weights_are_rounded_to_bfloat16_as_torch_rounds_them(cpu_kernels):
    bits = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int32) << 16
    weight = torch.stack([bits | low for low in (0x7FFF, 0x8000, 0xFFFF)]).view(torch.float32).view(-1, 192)[:, :171]
    _, read, _ = loaded(cpu_kernels(torch.bfloat16), weight)
    torch.testing.assert_close(read(), weight.bfloat16().float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 6, 50])
def test_products_use_the_weights_that_12_bits_cannot_hold(cpu_kernels, dtype, rows):
    weight = torch.randn(70, 300) * torch.logspace(-9, 9, 70)[:, None]
    weight *= torch.tensor([0, 1e-12, 1e7, *[1] * 400])[torch.randint(403, weight.shape)]
    multiply, _, _ = loaded(cpu_kernels(dtype), weight := weight.bfloat16())
    assert torch.equal(torch.cat([multiply(x) for x in torch.eye(300).split(rows)]), weight.T.float())


@pytest.mark.parametrize("kind", BITS)
def test_quantised_weights_come_back_and_multiply(cpu_kernels, kind):
    kernels = cpu_kernels(torch.bfloat16)
    for (inputs, size), extras in product(
        [(37, 37), (304, 16), (600, 32), (480, 96), (700, 128), (600, 600)], range(3)
    ):
        offsets, scales = extras == 1 and kind != "fp8", [torch.float16, torch.bfloat16, torch.float32][extras]
        weight, bias = random_quantized(kind, (70, inputs), size, offsets, extras == 2, scales), torch.randn(70)
        multiply, read, _ = loaded(kernels, weight, bias)
        exact = weight.dequantize()
        assert torch.equal(read(), exact)
        # No path rounds these inputs: they are small integers, and each group has one of 127.
        x = torch.randint(-127, 128, (14, inputs)).float()
        x[:, slice(0, None, 16) if weight.order is None else weight.order[::16]] = 127
        expected = (x.double() @ exact.double().T + bias).float()
        torch.testing.assert_close(multiply(x), expected, rtol=0, atol=2e-6 * expected.abs().max().item())
        x = torch.randn(14, inputs) * torch.logspace(-9, 9, 14)[:, None]
        together, expected = multiply(x), x @ exact.T + bias
        assert ((together - expected).norm(dim=1) <= 0.02 * expected.norm(dim=1)).all()
        for rows in 1, 3, 6:
            assert torch.equal(torch.cat([multiply(part) for part in x.split(rows)]), together)


@pytest.mark.parametrize("kind", BITS)
def test_a_gated_matrix_keeps_each_scale_with_its_row(cpu_kernels, kind):
    weight, x = random_quantized(kind, (2 * 45, 64), 32), torch.randn(3, 64)
    gate, up = loaded(cpu_kernels(torch.bfloat16), weight)[0](x).chunk(2, dim=1)
    gated, _, _ = loaded(cpu_kernels(torch.bfloat16), weight, activation="relu", gated=True)
    assert torch.equal(gated(x), gate.relu() * up)


def test_the_largest_sums_do_not_overflow_and_what_is_not_finite_stays_so(cpu_kernels):
    ones = torch.ones(30_000)
    weight = Quantized("int8", torch.stack([127 * ones, -128 * ones]).to(torch.int8), torch.ones(2, 1), 30_000)
    x = torch.stack([ones, 0 * ones, ones, ones])
    x[2, 5], x[3, 5] = torch.nan, torch.inf
    out = loaded(cpu_kernels(torch.float32), weight)[0](x)
    torch.testing.assert_close(out[:2], 30_000 * torch.tensor([[127.0, -128], [0, 0]]))
    assert not out[2:].isfinite().any()


def test_a_compiled_program_sees_a_repacked_weight_in_any_format(cpu_kernels):
    kernels, x = cpu_kernels(torch.float32), torch.randn(7, 200)
    multiply, _, weights = loaded(kernels, torch.randn(50, 200).bfloat16())
    held = weights.load("w", None)
    news = torch.randn(50, 200).relu().bfloat16(), torch.randn(50, 200), random_quantized("int4", (50, 200), 32)
    for index, new in enumerate(news):
        old, held = held, kernels._packer.repack(held, Parameters(new, bias := torch.randn(50)))
        assert (held.data is old.data) == (index == 0)
        assert torch.equal(multiply(x), loaded(cpu_kernels(torch.float32), new, bias)[0](x))
    with pytest.raises(ValueError, match="another shape"):
        kernels._packer.repack(held, Parameters(torch.randn(50, 201)))
