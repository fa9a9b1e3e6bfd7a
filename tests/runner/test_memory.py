from types import SimpleNamespace

import pytest
import torch

from nemo_inference.checkpoints.layout import parameters
from nemo_inference.checkpoints.random_weights import SHAPES
from nemo_inference.errors import StartupError
from nemo_inference.kernels.reference import TorchKernels
from nemo_inference.runner.loading import _profile
from nemo_inference.runner.memory import CacheSize, GpuMemory
from nemo_inference.settings import Settings
from nemo_inference.step import blocks_for
from tests.support.shapes import build, random_architecture

GIB, BLOCK = 2**30, 2**22
UNIT = CacheSize(BLOCK)


@pytest.fixture
def free(monkeypatch):
    """What a GPU reports free, which a test may lower."""
    free = [80 * GIB]
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free[0], 80 * GIB))
    return free


def memory(shape, dtype=torch.bfloat16, **settings):
    return GpuMemory(Settings(**settings), SHAPES[shape], dtype.itemsize, torch.device("cuda"))


def test_the_built_in_shapes_have_the_published_sizes():
    sizes = {"llama-3.2-1b": 1_235_814_400, "llama-3-8b": 8_030_261_248, "llama-3-70b": 70_553_706_496}
    sizes["nemotron-h-8b"] = 8_100_852_736
    assert {name: parameters(SHAPES[name]) for name in sizes} == sizes


@pytest.mark.parametrize(("fraction", "cache"), [(None, 54), (0.5, 22), (1, 62)])
def test_the_cache_gets_what_the_weights_and_a_step_leave_of_the_fraction(free, fraction, cache):
    allowance = memory("llama-3-8b", gpu_memory_fraction=fraction)
    free[0] -= 15 * GIB
    assert allowance.cache_size(UNIT, 3 * GIB).blocks == cache * GIB // BLOCK


def test_a_cache_of_a_given_size_may_pass_the_default_fraction_but_not_a_given_one(free):
    tokens = 75 * GIB // BLOCK * 32
    assert memory("tiny", kv_cache_tokens=tokens).cache_size(UNIT, GIB).blocks == tokens // 32
    with pytest.raises(StartupError, match=r"needs 76800 MiB on each rank, which has 39936 MiB"):
        memory("tiny", kv_cache_tokens=tokens, gpu_memory_fraction=0.5).cache_size(UNIT, GIB)


def test_a_model_that_does_not_fit_is_refused_with_the_sizes_and_a_layout_that_would(free):
    with pytest.raises(StartupError, match=r"needs 131.4 GiB .* may use 72.0 GiB .* --tensor-parallel 4 .* 32.9 GiB"):
        memory("llama-3-70b")
    with pytest.raises(StartupError, match=r"--tensor-parallel 8 --pipeline-parallel 2 would leave 8.2 GiB"):
        memory("llama-3-70b", gpu_memory_fraction=0.15)
    with pytest.raises(StartupError, match="no layout is enough"):
        memory("llama-3-70b", gpu_memory_fraction=0.001)
    with pytest.raises(StartupError, match="--dtype bfloat16 would halve them"):
        memory("llama-3-70b", torch.float32, tensor_parallel=2)


def test_weights_that_leave_no_room_for_a_step_are_refused_likewise(free):
    allowance = memory("llama-3-70b", tensor_parallel=2)
    with pytest.raises(StartupError, match="--tensor-parallel 4"), allowance.explained():
        raise torch.OutOfMemoryError
    free[0] = 10 * GIB
    with pytest.raises(StartupError, match="--tensor-parallel 4"):
        allowance.cache_size(UNIT, 3 * GIB)


@torch.inference_mode()
def test_the_memory_profile_runs_a_plain_and_a_scored_step_with_the_longest_block_table():
    shape, widths = random_architecture(0), []
    model = build(TorchKernels(torch.float32, torch.device("cpu")), shape)
    model.gpt.register_forward_pre_hook(
        lambda *call: widths.append(call[2]["packed_seq_params"].blocks.shape[1]), with_kwargs=True
    )
    memory = SimpleNamespace(peak=lambda work: work() or 100)
    assert _profile(model, memory, Settings(max_batch_size=4), 40) == 200
    assert widths == [blocks_for(shape.context_length)] * 2
