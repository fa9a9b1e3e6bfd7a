"""A model's image encoder, as requests use it."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch.distributed as dist

from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.engine.call import Caller
from nemo_inference.engine.loop import Engine
from nemo_inference.errors import EngineStoppedError
from nemo_inference.host import usable_cores
from nemo_inference.images.encoder import Encoder, Upload
from nemo_inference.images.tower import Tower
from nemo_inference.kernels.choice import Backend
from nemo_inference.query import PromptImage
from nemo_inference.server.allowance import Allowance
from nemo_inference.settings import Settings

log = logging.getLogger(__name__)

MOST_WAITING_BYTES = 1 << 30

Embed = Callable[[], Sequence[PromptImage]]


class Images:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._waiting = Allowance(MOST_WAITING_BYTES, "bytes of images")

    @classmethod
    def of(cls, checkpoint: Checkpoint, settings: Settings) -> "Images | None":
        """None for a text model, and on a rank that only follows."""
        if not (vision := checkpoint.vision) or (settings.layout.size > 1 and dist.get_rank()):
            return None
        threads = settings.threads or usable_cores()
        tower = Tower(vision, Backend(settings, checkpoint.dtype), threads)
        log.info("loaded the vision tower on %s", tower.device.type)
        return cls(Encoder(vision, tower, threads))

    def place(
        self, ids: Sequence[int], uploads: Sequence[Upload], caller: Caller, engine: Engine
    ) -> tuple[list[int], Embed]:
        """The whole prompt, and the slow work that gives its embeddings."""

        def check() -> None:
            if error := caller.lapse(time.monotonic()):
                raise error
            if not engine.healthy:
                raise EngineStoppedError("the server is shutting down")

        def embed() -> list[PromptImage]:
            with self._holding(uploads, caller):
                return self._encoder.embed(placed, caller, check)

        with self._holding(uploads, caller):
            prompt, placed = self._encoder.place(ids, uploads, caller, check)
        return prompt, embed

    @contextmanager
    def _holding(self, uploads: Sequence[Upload], caller: Caller) -> Iterator[None]:
        """Background work paces itself, and must not be refused."""
        self._waiting.take(size := 0 if caller.background else sum(len(upload.file) for upload in uploads))
        try:
            yield
        finally:
            self._waiting.give_back(size)
