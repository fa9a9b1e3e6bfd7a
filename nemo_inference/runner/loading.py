"""Readies one rank: its weights, its KV cache and, on a GPU, its graphs."""

import logging
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.errors import StartupError
from nemo_inference.host import usable_memory
from nemo_inference.kernels.interface import Kernels
from nemo_inference.model.gpt import Model
from nemo_inference.runner.batch import to_batch
from nemo_inference.runner.memory import HOST_CACHE_SHARE, GpuMemory, cache_blocks
from nemo_inference.runner.ranks import Ranks
from nemo_inference.runner.rehearsal import fullest_step, prompt_row
from nemo_inference.runner.replay import Replay
from nemo_inference.runner.sampler import Sampler
from nemo_inference.runner.transfer import upload
from nemo_inference.settings import Settings
from nemo_inference.step import BLOCK_TOKENS, Step, blocks_for

log = logging.getLogger(__name__)

_PROBE_TOKENS = 300  # more than a span of keys


class Loaded(NamedTuple):
    model: Model
    cache_blocks: int
    replay: Replay | None


@torch.inference_mode()
def load_model(
    checkpoint: Checkpoint, settings: Settings, kernels: Kernels[Any, Any], ranks: Ranks, step_tokens: int
) -> Loaded:
    whole = checkpoint.architecture
    if kernels.device.type == "cpu":
        model, room = Model(checkpoint, kernels, ranks.size), usable_memory() // ranks.size
        blocks = cache_blocks(settings, whole, kernels.block_bytes, int(HOST_CACHE_SHARE * room), room)
        return _finish(model, settings, ranks.minimum(blocks), step_tokens)
    memory = GpuMemory(settings, whole, kernels.dtype, kernels.device)
    with memory.explained():
        model = Model(checkpoint, kernels, ranks.size)
        if kernels.replayable:
            log.info("compiling the GPU kernels, unless Triton has them in its cache")
        blocks = memory.cache_blocks(kernels.block_bytes, _profile(model, memory, settings, step_tokens))
        return _finish(model, settings, ranks.minimum(blocks), step_tokens)


def _profile(model: Model, memory: GpuMemory, settings: Settings, step_tokens: int) -> int:
    """The memory that steps need: that of the graphs, and beside it that of a step that no graph replays."""
    kernels, whole = model.kernels, model.shard.whole

    def run(step: Step) -> None:
        logits = model.logits(to_batch(step, kernels.device))
        if model.shard.rank == 0:
            sampler = Sampler(step, whole.vocab_size)
            sampler.answer(kernels, logits, upload(sampler.questions, kernels.device))

    plain, scored = (fullest_step(whole, step_tokens, settings.max_batch_size, scored) for scored in (False, True))
    kernels.allocate_cache(max(len(row.blocks) for row in plain))
    try:
        return memory.peak(lambda: run(plain)) + memory.peak(lambda: run(scored))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[-400:]
        way_round = "; --kernels torch does without them" if kernels.replayable else ""
        raise StartupError(f"the {kernels.name} kernels failed their first step: {cause}{way_round}") from error
    finally:
        kernels.allocate_cache(0)


def _finish(model: Model, settings: Settings, blocks: int, step_tokens: int) -> Loaded:
    kernels = model.kernels
    kernels.allocate_cache(blocks)
    if not kernels.replayable:
        return Loaded(model, blocks, None)
    longest = min(kernels.architecture.context_length, blocks * BLOCK_TOKENS)
    replay = Replay(model.logits, kernels.device, step_tokens, settings.max_batch_size, blocks_for(longest))
    if kernels.device.type == "cuda" and (model.shard.size == 1 or "nccl" in dist.get_backend()):
        replay.capture()
        if sizes := differing_sizes(model, replay, min(longest, step_tokens, _PROBE_TOKENS)):
            log.warning("answers may depend on their batch: this GPU rounds otherwise in steps of %s tokens", sizes)
    return Loaded(model, blocks, replay)


def differing_sizes(model: Model, replay: Replay, length: int) -> list[int]:
    """The sizes of step at which a decoded token has other logits than it had as a prompt's last.

    Tiles of different shapes use different tensor-core instructions. That these round alike is true
    of the GPUs that we know, but NVIDIA does not promise it.
    """
    whole, device = model.shard.whole, model.kernels.device
    expected = model.logits(to_batch([prompt_row(whole, 0, length)], device)).view(torch.int32)
    last = to_batch([prompt_row(whole, 0, length, length - 1)], device)
    return [size for size in replay.sizes if not torch.equal(replay(last, size).view(torch.int32), expected)]
