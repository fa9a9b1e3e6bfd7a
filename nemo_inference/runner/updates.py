"""One rank's part in replacing the weights, and in lending its memory to a trainer."""

import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache

import torch

from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.checkpoints.live import LiveTensors
from nemo_inference.checkpoints.names import module_of
from nemo_inference.checkpoints.quantization import quantize
from nemo_inference.checkpoints.updates import first_missing, from_disk, from_offers
from nemo_inference.cluster.tensor_server import Address, RemoteTensor, TensorClient, serving
from nemo_inference.command import Command, Offer, Sleep, UpdateWeights, Wake
from nemo_inference.errors import StartupError
from nemo_inference.model.shard import Shard
from nemo_inference.runner.commands import Handler
from nemo_inference.runner.memory import CacheSize
from nemo_inference.runner.ranks import Ranks
from nemo_inference.runner.stage import Stage
from nemo_inference.settings import Settings
from nemo_inference.storage.tensor import StoredTensor


class WeightUpdates:
    def __init__(
        self, checkpoint: Checkpoint, settings: Settings, ranks: Ranks, stage: Stage, cache: CacheSize
    ) -> None:
        self._checkpoint, self._settings, self._ranks = checkpoint, settings, ranks
        self._stage, self._cache = stage, cache
        self._offered: Mapping[str, StoredTensor] = {}
        self._is_asleep = self._lacks_weights = self._lacks_graphs = False

    def handlers(self) -> dict[type[Command], Handler]:
        return {UpdateWeights: self._update, Sleep: self._sleep, Wake: lambda _: self._wake}

    @contextmanager
    def offering(self, live: LiveTensors) -> Iterator[Offer]:
        """An update may read these tensors meanwhile."""
        self._offered, host = live.tensors, self._ranks.host
        try:
            with serving(live.tensors, host) if host else nullcontext() as address:
                yield Offer(self._ranks.rank, live.parts, address)
        finally:
            self._offered = {}

    def _update(self, update: UpdateWeights) -> Callable[[], None]:
        running, model, device = self._checkpoint, self._stage.model, self._ranks.device
        tensors = self._offers(update) if update.path is None else from_disk(running, update.path, self._settings)
        if (update.is_complete or self._lacks_weights) and (missing := first_missing(running.architecture, tensors)):
            reason = "" if update.is_complete else "; the old weights are gone, so an update must have all"
            raise StartupError(f"the weights lack {missing}{reason}")
        rounded = quantize(replace(running, tensors=tensors), self._settings.quantize, device, self._ranks.threads)
        shard = Shard(rounded, model.shard.rank, model.shard.size)

        def apply() -> None:
            self._lacks_weights = True
            model.weights.reload(shard.read, {module_of(name) for name in tensors})
            if device.type == "cuda":
                torch.cuda.synchronize()  # the trainer may change its tensors once this returns
            self._lacks_weights = False

        return apply

    def _offers(self, update: UpdateWeights) -> Mapping[str, StoredTensor]:
        """A rank reads its own offer in place, and from other ranks only what that lacks."""
        me = self._ranks.rank

        @cache
        def client(address: Address) -> TensorClient:
            return TensorClient(address, self._settings.step_timeout)

        def tensor(offer: Offer, name: str) -> StoredTensor:
            if offer.rank != me and offer.address:
                return RemoteTensor(client(offer.address), name)
            if name not in self._offered:
                raise StartupError("the tensors of this update are no longer at hand")
            return self._offered[name]

        return from_offers(self._checkpoint, sorted(update.offers, key=lambda it: abs(it.rank - me)), tensor)

    def _sleep(self, sleep: Sleep) -> Callable[[], None]:
        def apply() -> None:
            stage, self._is_asleep = self._stage, True
            if stage.graph_runner and stage.graph_runner.is_captured:  # its graphs hold the cache's address
                self._lacks_graphs = True
                stage.graph_runner.release()
            stage.model.kernels.allocate_cache(0)
            if sleep.drops_weights:
                self._lacks_weights = True
                stage.model.weights.release()
            if self._ranks.device.type == "cuda":
                gc.collect()
                torch.cuda.empty_cache()

        return apply

    def _wake(self) -> None:
        if not self._is_asleep:
            return
        stage = self._stage
        stage.model.weights.restore()
        stage.model.kernels.allocate_cache(0)  # what an earlier try left
        stage.model.kernels.allocate_cache(*self._cache)
        if stage.graph_runner and self._lacks_graphs:
            stage.graph_runner.capture()
        self._is_asleep = self._lacks_graphs = False
