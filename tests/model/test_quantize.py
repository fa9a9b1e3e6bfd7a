"""`Quantized`, and `--quantize` between a checkpoint and a back end."""

from dataclasses import replace

import pytest
import torch

from nemo_inference.checkpoints import names
from nemo_inference.checkpoints.layout import slots
from nemo_inference.checkpoints.quantization import check_layout, quantize
from nemo_inference.errors import StartupError
from nemo_inference.kernels.reference import TorchKernels
from nemo_inference.model.shard import Shard
from nemo_inference.settings import Quantize
from nemo_inference.storage.quantized import Quantized, concatenate, pad_rows, plain
from nemo_inference.storage.rounding import round_matrix
from tests.support.shapes import all_logits, build, random_architecture, random_checkpoint, random_prompts

CHOICES = Quantize.INT8, Quantize.INT4, Quantize.FP8


def random_quantized(kind, group_size, offsets=False, inputs=200):
    generator = torch.Generator().manual_seed(group_size)
    codes = torch.randint(0, 8, (3, inputs), dtype=torch.int8, generator=generator)
    scales = torch.randn(3, -(-inputs // group_size), generator=generator)
    return Quantized(kind, codes, scales, group_size, scales.flip(0) if offsets else None)


def with_mlp_width(width):
    shape = random_architecture(0)
    attention = replace(shape.first_attention, num_heads=2, num_kv_heads=2, head_size=32)
    layer = replace(shape.layers[0], attention=attention, mlp=replace(shape.first_mlp, intermediate_size=width))
    return random_checkpoint(replace(shape, layers=(layer,)))


@pytest.mark.parametrize(("size", "start", "stop"), [(64, 0, 70), (64, 64, 200), (64, 48, 96), (200, 7, 90)])
def test_a_slice_has_the_values_of_the_whole(size, start, stop):
    whole = random_quantized("int4", size, offsets=True)
    assert torch.equal(whole[1:].columns(slice(start, stop)).dequantize(), whole.dequantize()[1:, start:stop])


def test_unlike_parts_are_joined_with_their_exact_values():
    parts = [random_quantized("int4", 32, offsets=True), random_quantized("int6", 48), random_quantized("int8", 200)]
    joined = pad_rows(concatenate(parts), 2)
    assert (joined.kind, joined.group_size) == ("int8", 16)
    assert torch.equal(joined.dequantize(), torch.cat([*map(plain, parts), torch.zeros(2, 200)]))
    shuffled = replace(parts[0], order=torch.arange(200, dtype=torch.int32).flip(0))
    for other in random_quantized("fp4", 32), torch.ones(1, 200), shuffled:
        assert torch.equal(concatenate([parts[0], other]), torch.cat([plain(parts[0]), plain(other)]))


@pytest.mark.parametrize("choice", CHOICES)
def test_ranks_hold_parts_of_what_one_rank_holds(choice):
    checkpoint, name = quantize(with_mlp_width(96), choice), names.layer_prefix(0) + names.FC2
    parts = [Shard(checkpoint, rank, 2).read(name).weight.dequantize() for rank in range(2)]
    assert torch.equal(torch.cat(parts, dim=1), Shard(checkpoint, 0, 1).read(name).weight.dequantize())


def test_a_cut_that_groups_do_not_allow_is_refused_if_they_are_stored_and_regrouped_if_not():
    checkpoint, name = quantize(with_mlp_width(80), Quantize.INT4), names.layer_prefix(0) + names.FC2
    assert Shard(checkpoint, 1, 2).read(name).weight.scales.shape[1] == 2
    with pytest.raises(StartupError, match=r"80 inputs of .*linear_fc2.weight, which AWQ .* sizes that can are 1,"):
        check_layout(replace(checkpoint, quantization="AWQ"), 2)
    check_layout(replace(quantize(with_mlp_width(96), Quantize.INT4), quantization="AWQ"), 2)


@pytest.mark.parametrize("choice", CHOICES)
@pytest.mark.parametrize("seed", range(3))
def test_the_torch_back_end_multiplies_by_the_dequantised_values(choice, seed):
    shape = random_architecture(seed)
    rounded, dense = quantize(random_checkpoint(shape), choice), random_checkpoint(shape)
    for slot in slots(shape):
        dense.tensors[slot.name].tensor = plain(rounded.tensors[slot.name].read())
    assert rounded.tensors[names.WORDS + ".weight"].read().kind == ("fp8" if choice == "fp8" else "int8")
    prompts = random_prompts(shape, [9])
    ours, expected = (
        all_logits(build(TorchKernels(torch.float32, torch.device("cpu")), it), prompts) for it in (rounded, dense)
    )
    torch.testing.assert_close(ours, expected)


def test_int4_has_less_error_than_rounding_to_the_largest_weight_and_does_not_shrink():
    weight = torch.randn(64, 512, generator=torch.Generator().manual_seed(0)) / 50
    groups = weight.view(-1, 32)
    steps = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8  # as GGUF's Q4_0
    rounded = round_matrix(weight, "int4")
    error = (rounded.dequantize() - weight).view(-1, 32)
    plain_error = (groups / steps).round().clamp(-8, 7) * steps - groups
    assert error.square().sum() < 0.97 * plain_error.square().sum()
    assert (error * groups).square().sum() < 0.8 * (plain_error * groups).square().sum()
    assert (error * groups).sum().abs() < 2e-3 * weight.square().sum()
    assert all(torch.equal(rounded.scales, rounded.scales.to(it).float()) for it in (torch.float16, torch.bfloat16))


@pytest.mark.parametrize("kind", CHOICES)
def test_a_rows_bits_depend_on_neither_its_company_nor_the_threads(kind):
    weight = torch.randn(700, 200, generator=torch.Generator().manual_seed(0))
    weight[3], weight[4, 0] = 0, torch.nan
    whole = round_matrix(weight, kind, threads=3).dequantize()
    assert not whole[3].any()
    assert whole[4].isnan().any()
    assert torch.equal(whole[5:], torch.cat([round_matrix(part, kind).dequantize() for part in weight[5:].split(37)]))
