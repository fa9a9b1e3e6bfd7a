"""Runs steps on every rank's part of the model."""

import logging
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.errors import FatalError
from nemo_inference.kernels.choice import Backend
from nemo_inference.kernels.interface import Batch
from nemo_inference.query import Output
from nemo_inference.runner.batch import awaited, pack, unpack
from nemo_inference.runner.ranks import Ranks
from nemo_inference.runner.sampler import Sampler
from nemo_inference.runner.transfer import Download, upload
from nemo_inference.settings import Settings
from nemo_inference.step import BLOCK_TOKENS, Step

log = logging.getLogger(__name__)


@dataclass
class _Flight:
    step: Step
    logits: Tensor
    sampling: tuple[Sampler, Download] | None = None


class ModelRunner:
    """Rank 0 submits steps and samples. The other ranks `follow`.

    A step is sampled when the next one is submitted, or else when it is collected. Its tokens then
    pass to that next step on the device, so the host need not wait for them.
    """

    def __init__(self, checkpoint: Checkpoint, settings: Settings, backend: Backend | None = None) -> None:
        shard = checkpoint.architecture.shard(settings.tensor_parallel)
        backend = backend or Backend(settings, checkpoint.dtype)
        self.ranks = Ranks(settings.tensor_parallel, backend.on_gpu)
        # Imported once the ranks are up, so that they spend Megatron's seconds together and not in turn.
        from nemo_inference.runner.loading import load_model

        self._kernels = backend.kernels(shard, self.ranks.device)
        self.depth = 2 if self._kernels.replayable else 1
        self.step_tokens = max(backend.step_tokens, settings.max_batch_size)
        self.model, self.cache_blocks, self._replay = load_model(
            checkpoint, settings, self._kernels, self.ranks, self.step_tokens
        )
        self._vocab_size = checkpoint.architecture.vocab_size
        self._in_flight: deque[_Flight] = deque()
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

    @torch.inference_mode()
    def submit(self, step: Step) -> None:
        self.ranks.bind_thread()
        arrays = {"step": (message := pack(step))}
        if self._in_flight:
            sampler = Sampler(self._in_flight[-1].step, self._vocab_size)
            arrays |= sampler.questions | awaited(step, sampler.places)
        with _fatal(Exception if self.ranks.size > 1 else torch.AcceleratorError):  # ranks would be out of step
            self.ranks.send(torch.from_numpy(message))
            sent = upload(arrays, self.ranks.device)
            batch = unpack(message, sent["step"])
            if self._in_flight:
                answers = self._sample(self._in_flight[-1], sampler, sent)
                if (pairs := sent.get("awaited")) is not None:
                    batch.tokens[pairs[:, 0]] = answers["tokens"][pairs[:, 1]].clamp_(min=0)
            self._in_flight.append(_Flight(step, self.logits(batch)))

    @torch.inference_mode()
    def collect(self) -> list[Output]:
        flight = self._in_flight.popleft()
        with _fatal(torch.AcceleratorError):  # after one, a GPU's every call fails
            if not flight.sampling:
                sampler = Sampler(flight.step, self._vocab_size)
                self._sample(flight, sampler, upload(sampler.questions, self.ranks.device))
            assert flight.sampling
            sampler, download = flight.sampling
            return sampler.outputs(download.wait())

    @torch.inference_mode()
    def follow(self) -> None:
        """Take part in rank 0's steps, until it says to stop."""
        self.ranks.bind_thread()
        with _fatal(RuntimeError):
            while (received := self.ranks.receive()) is not None:
                message = received.numpy()
                self.logits(unpack(message, upload({"step": message}, self.ranks.device)["step"]))

    def logits(self, batch: Batch) -> Tensor:
        """Every rank's part in a step."""
        if self.depth > 1:
            self.model.shard.share(batch.tokens)
        return self._replay(batch) if self._replay else self.model.logits(batch)

    def close(self) -> None:
        """Give the graphs and the cache back, to make room for another model."""
        if self._replay:
            self._replay.release()
        self._kernels.allocate_cache(1)

    def _sample(self, flight: _Flight, sampler: Sampler, sent: Mapping[str, Tensor]) -> dict[str, Tensor]:
        answers = sampler.answer(self._kernels, flight.logits, sent)
        flight.sampling = sampler, Download(answers)
        return answers


@contextmanager
def _fatal(kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kind as error:
        raise FatalError(f"this rank cannot go on: {error}") from error
