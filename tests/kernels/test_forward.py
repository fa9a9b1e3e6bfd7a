import platform
import random
from dataclasses import replace

import pytest
import torch

from nemo_inference.checkpoints import names
from nemo_inference.kernels.cpu.built import native_module
from nemo_inference.kernels.reference import TorchKernels
from nemo_inference.query import Query, Ticket
from nemo_inference.runner.batch import to_batch
from nemo_inference.step import Row
from tests.support.shapes import all_logits, build, changed, random_architecture, random_checkpoint, random_prompts

CPU = torch.device("cpu")
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the tuned paths are for x86-64")
def test_every_path_is_compiled():
    assert list(native_module().paths()) == ["avx512_bf16", "avx512", "avx2", "portable"]


@DTYPES
@pytest.mark.parametrize("seed", range(30))
def test_logits_match_the_torch_back_end(cpu_kernels, dtype, seed):
    shape = random_architecture(seed)
    prompts, kernels = random_prompts(shape, [1, 33, 100]), cpu_kernels(dtype)
    expected = torch.cat(all_logits(build(TorchKernels(dtype, CPU), shape), prompts))
    error = (torch.cat(all_logits(build(kernels, shape), prompts)) - expected).abs()
    if shape.is_recurrent:  # the norm of a few channels of a nearly empty state magnifies a rounding
        error /= 4
    if dtype == torch.float32:
        assert error.max() < 5e-5
    elif shape.layers[0].experts:  # a rounding may change a token's experts, and then all its logits
        assert error.median() < 1e-2
    elif kernels.name == "avx512_bf16":  # it rounds each product's inputs too
        assert error.mean() < 1e-2
        assert error.max() < 0.2
    else:  # a key or value now and then rounds the other way
        assert error.mean() < 2e-4
        assert error.max() < 2e-2


@DTYPES
@pytest.mark.parametrize("seed", [*range(6), *range(13, 19), *range(24, 28)])
def test_a_row_has_the_same_bits_in_any_batch_chunking_cache_and_thread_count(cpu_kernels, dtype, seed):
    shape = random_architecture(seed)
    prompts = random_prompts(shape, [1, 2, 31, 32, 70, 150])
    lone = build(cpu_kernels(dtype, threads=1), shape)
    alone = [all_logits(lone, [prompt])[0] for prompt in prompts]
    crowded = build(cpu_kernels(dtype, threads=3), shape)
    for rng in None, random.Random(seed):
        crowded.kernels._states[:] = float("nan")
        crowded.kernels._cache[:] = 0x7FC07FC0  # the blocks' last owners left NaN
        assert all(map(torch.equal, all_logits(crowded, prompts, rng), alone))


@pytest.mark.parametrize("seed", range(6))
def test_float32_has_the_same_bits_from_weights_that_stay_in_bfloat16(cpu_kernels, seed):
    shape, logits = random_architecture(seed), {}
    for saved in torch.bfloat16, torch.float32:
        checkpoint, kernels = random_checkpoint(shape), cpu_kernels(torch.float32)
        for held in checkpoint.tensors.values():
            held.tensor = held.tensor.bfloat16().to(saved)
        logits[saved] = torch.cat(all_logits(model := build(kernels, checkpoint), random_prompts(shape, [1, 40])))
        assert model.weight_size == saved.itemsize
    assert torch.equal(*logits.values())


def test_a_step_of_several_bands_of_rows_has_the_same_bits(cpu_kernels):
    shape = random_architecture(1, mlp={"intermediate_size": 1500})
    model, prompts = build(cpu_kernels(torch.bfloat16), shape), random_prompts(shape, [60, 75, 76])
    assert all(map(torch.equal, all_logits(model, prompts), [all_logits(model, [prompt])[0] for prompt in prompts]))


@DTYPES
@pytest.mark.parametrize("attention", [{"window": 0}, {"window": 301, "sinks": True}], ids=["full", "window"])
def test_long_sequences_match_and_have_the_same_bits_when_they_share_blocks(cpu_kernels, dtype, attention):
    shape = changed(random_architecture(0, attention=attention), num_layers=1, context_length=1024)
    prefix, *ends = random_prompts(shape, [544, 1, 2, 1, 9, 1, 1, 1, 230])
    prompts, model = [prefix + end for end in ends], build(cpu_kernels(dtype), shape)
    [expected] = all_logits(build(TorchKernels(dtype, CPU), shape), prompts[-1:])
    [logits] = all_logits(model, prompts[-1:], random.Random(0), chunks=(1, 7, 150))
    assert (logits - expected).abs().mean() < (1e-5 if dtype == torch.float32 else 1e-2)
    alone = [all_logits(model, [prompt])[0][544:] for prompt in prompts]  # this leaves the prefix in blocks 47 to 63
    assert torch.equal(alone[-1], logits[544:])
    step = [
        Row(Ticket(0, n), Query(it, 1), it, 544, len(it), [*range(63, 46, -1), *range(n, n + 8)], len(it) - 544, False)
        for n, it in enumerate(prompts)
    ]
    with torch.inference_mode():
        assert torch.equal(model(to_batch(step, CPU)), torch.cat(alone))


def test_interleaved_rotation_is_rotation_by_halves_with_the_channels_reordered():
    halves = random_architecture(0, attention={"query_key_norms": False, "qkv_bias": False})
    spec = halves.layers[0].attention
    neighbours = changed(halves, attention={"rotary": replace(spec.rotary, interleaved=True)})
    reordered, order = random_checkpoint(neighbours), torch.arange(spec.head_size).view(2, -1).T.flatten()
    for layer in range(halves.num_layers):
        weight = reordered.tensors[names.layer_prefix(layer) + names.QKV + ".weight"].tensor
        heads = weight.view(spec.num_kv_heads, -1, spec.head_size, halves.hidden_size)
        heads[:, :-1] = heads[:, :-1, order]
    prompts = random_prompts(halves, [50])
    torch.testing.assert_close(
        all_logits(build(TorchKernels(torch.float32, CPU), reordered), prompts),
        all_logits(build(TorchKernels(torch.float32, CPU), halves), prompts),
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2), (torch.float16, 3e-3)])
@pytest.mark.parametrize("seed", range(4))
def test_the_torch_back_end_in_chunks_is_close_to_one_float32_step(device, dtype, tolerance, seed):
    shape = random_architecture(seed)
    prompts = random_prompts(shape, [1, 33, 100])
    expected = all_logits(build(TorchKernels(torch.float32, CPU), shape), prompts)
    chunked = all_logits(build(TorchKernels(dtype, torch.device(device)), shape), prompts, random.Random(seed))
    assert (torch.cat(chunked) - torch.cat(expected)).abs().mean() < tolerance
