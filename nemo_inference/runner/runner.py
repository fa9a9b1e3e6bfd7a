"""Runs steps on every rank's part of the model."""

import logging
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.errors import FatalError, StartupError
from nemo_inference.host import usable_memory
from nemo_inference.kernels.choice import Backend
from nemo_inference.query import Output
from nemo_inference.runner.batch import pack, unpack
from nemo_inference.runner.ranks import Ranks
from nemo_inference.runner.sampler import choose
from nemo_inference.settings import Settings
from nemo_inference.step import BLOCK_TOKENS, Step, blocks_for

log = logging.getLogger(__name__)

_HOST_CACHE_SHARE = 0.25  # of the host's memory
_GPU_CACHE_SHARE = 0.8  # of what the weights leave free


class ModelRunner:
    """Rank 0 submits steps and samples. The other ranks `follow`."""

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        shard = checkpoint.architecture.shard(settings.tensor_parallel)
        backend = Backend(settings, checkpoint.dtype)
        self.ranks = Ranks(settings.tensor_parallel, backend.on_gpu)
        # Imported once the ranks are up, so that they spend Megatron's seconds together and not in turn.
        from nemo_inference.model.gpt import Model

        self._kernels = backend.kernels(shard, self.ranks.device)
        self._model = Model(checkpoint, self._kernels, self.ranks.size)
        self.cache_blocks = self._allocate_cache(settings)
        self._in_flight: deque[tuple[Step, Tensor]] = deque()
        log.info(
            "loaded %s: %s, %s kernels on %s, %d rank(s) of %d thread(s), a KV cache of %d tokens",
            settings.model,
            str(backend.dtype).removeprefix("torch."),
            self._kernels.name,
            self.ranks.device.type,
            self.ranks.size,
            backend.threads,
            self.cache_blocks * BLOCK_TOKENS,
        )

    def submit(self, step: Step) -> None:
        message = pack(step)
        with _fatal(Exception if self.ranks.size > 1 else torch.AcceleratorError):  # ranks would be out of step
            self.ranks.send(message)
            self._in_flight.append((step, self._forward(message)))

    @torch.inference_mode()
    def collect(self) -> list[Output]:
        with _fatal(torch.AcceleratorError):  # after one, a GPU's every call fails
            return choose(self._kernels, *self._in_flight.popleft())

    def follow(self) -> None:
        """Take part in rank 0's steps, until it says to stop."""
        with _fatal(RuntimeError):
            while (message := self.ranks.receive()) is not None:
                self._forward(message)

    @torch.inference_mode()
    def _forward(self, message: Tensor) -> Tensor:
        self.ranks.bind_thread()
        return self._model.logits(unpack(message, self.ranks.device))

    def _allocate_cache(self, settings: Settings) -> int:
        kernels = self._kernels
        if kernels.device.type == "cuda":
            torch.cuda.empty_cache()
            room, share = torch.cuda.mem_get_info(kernels.device)[0], _GPU_CACHE_SHARE
        else:
            room, share = usable_memory() // self.ranks.size, _HOST_CACHE_SHARE
        if settings.kv_cache_tokens is None:
            most_needed = settings.max_batch_size * blocks_for(kernels.architecture.context_length)
            blocks = self.ranks.minimum(max(1, min(most_needed, int(share * room) // kernels.block_bytes)))
        else:
            blocks = blocks_for(settings.kv_cache_tokens)
        if blocks * kernels.block_bytes > room:
            raise StartupError(
                f"--kv-cache-tokens {blocks * BLOCK_TOKENS} needs {blocks * kernels.block_bytes >> 20} MiB "
                f"on each rank, which has {room >> 20} MiB"
            )
        kernels.allocate_cache(blocks)
        return blocks


@contextmanager
def _fatal(kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kind as error:
        raise FatalError(f"this rank cannot go on: {error}") from error
