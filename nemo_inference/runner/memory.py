"""Whether a model fits, and how large its KV cache can be."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from nemo_inference.architecture import Architecture
from nemo_inference.checkpoints.layout import rank_parameters
from nemo_inference.errors import StartupError
from nemo_inference.model.cache_groups import cache_groups
from nemo_inference.parallel import Layout
from nemo_inference.runner.dummy_run import DUMMY_STATES
from nemo_inference.settings import Settings
from nemo_inference.step import BLOCK_TOKENS, blocks_for

HOST_CACHE_SHARE = 0.25  # of the host's memory
GPU_MEMORY_FRACTION = 0.9

_SPARE_SNAPSHOTS = 8
_WEIGHT_SHARE = 0.9  # of a rank's allowance, in a layout that we suggest; the rest is for the cache
_NODE_GPUS = 8  # a layer is not worth splitting across nodes


class CacheSize(NamedTuple):
    blocks: int
    states: int = 0


def cache_size(settings: Settings, shape: Architecture, unit: CacheSize, usual: int, most: int) -> CacheSize:
    """`unit` has the bytes of a block and of a state. The cache takes `usual` bytes unless its size was asked for,
    and never more than `most`. States take up to half of `usual`, for a full batch and as many snapshots."""
    groups, states = len(cache_groups(shape).windows), 0
    if shape.is_recurrent:
        wanted = 2 * settings.max_batch_size + _SPARE_SNAPSHOTS
        states = max(DUMMY_STATES, min(wanted, usual // 2 // max(1, unit.states)))
    usual, most = usual - states * unit.states, most - states * unit.states
    if most < 0:
        raise StartupError(
            f"the states of {states} sequences need {states * unit.states >> 20} MiB on each rank, which has less"
        )
    if settings.kv_cache_tokens is None:
        wanted = settings.max_batch_size * blocks_for(shape.context_length) * groups
        return CacheSize(max(groups, min(wanted, usual // max(1, unit.blocks))), states)
    blocks = blocks_for(settings.kv_cache_tokens) * groups
    if blocks * unit.blocks > most:
        raise StartupError(
            f"--kv-cache-tokens {blocks // groups * BLOCK_TOKENS} needs {blocks * unit.blocks >> 20} MiB "
            f"on each rank, which has {most >> 20} MiB"
        )
    return CacheSize(blocks, states)


def too_large(whole: Architecture, layout: Layout, free: int, fraction: float, value_bytes: float) -> StartupError:
    def weights(layout: Layout) -> int:
        return round(rank_parameters(whole, layout.tensor, layout.pipeline) * value_bytes)

    ranks, sizes = (
        layout.tensor * layout.pipeline,
        [size for size in whole.tensor_parallel_sizes() if size <= _NODE_GPUS],
    )
    layouts = [*map(Layout, sizes), *(Layout(sizes[-1], stages) for stages in range(2, whole.num_layers + 1))]
    fitting = (it for it in layouts if it.size > ranks and weights(it) <= _WEIGHT_SHARE * fraction * free)
    remedies = []
    if better := next(fitting, None):
        flags = f"--tensor-parallel {better.tensor}" + f" --pipeline-parallel {better.pipeline}" * (better.pipeline > 1)
        remedies.append(f"{flags} would leave {_gib(weights(better))} of weights on each")
    if value_bytes == 4:
        remedies.append("--dtype bfloat16 would halve them")
    return StartupError(
        f"the model does not fit: each of {ranks} GPU(s) needs {_gib(weights(layout))} for weights, and more for a "
        f"step and the KV cache, but may use {_gib(fraction * free)} "
        f"(--gpu-memory-fraction {fraction} of {_gib(free)} free); "
        + (", and ".join(remedies) or "no layout is enough")
    )


class GpuMemory:
    """One rank's allowance: a fraction of what its GPU had free before the weights came."""

    def __init__(self, settings: Settings, whole: Architecture, value_bytes: float, device: torch.device) -> None:
        """`value_bytes` is the mean size of a weight."""
        self._settings = settings
        self._whole = whole
        self._device = device
        free, fraction = self._free(), settings.gpu_memory_fraction or GPU_MEMORY_FRACTION
        self._spared = int((1 - fraction) * free)
        self._error = too_large(whole, settings.layout, free, fraction, value_bytes)
        if rank_parameters(whole, settings.tensor_parallel, settings.pipeline_parallel) * value_bytes > fraction * free:
            raise self._error

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise self._error from error

    def peak(self, work: Callable[[], object]) -> int:
        """The bytes that `work` needs while it runs."""
        torch.cuda.reset_peak_memory_stats(self._device)
        work()
        return torch.cuda.max_memory_allocated(self._device) - torch.cuda.memory_allocated(self._device)

    def cache_size(self, unit: CacheSize, step_bytes: int) -> CacheSize:
        room = self._free() - step_bytes
        allowed = room - self._spared
        if allowed < unit.blocks + DUMMY_STATES * unit.states and self._settings.kv_cache_tokens is None:
            raise self._error
        most = allowed if self._settings.gpu_memory_fraction else room
        return cache_size(self._settings, self._whole, unit, allowed, max(0, most))

    def _free(self) -> int:
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self._device)[0]


def _gib(size: float) -> str:
    return f"{size / 2**30:.1f} GiB"
