"""A request's images: their limits, and their way through the model's image encoder."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch.distributed as dist

from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.engine.call import Caller
from nemo_inference.engine.loop import Engine
from nemo_inference.errors import EngineStoppedError, InvalidRequestError
from nemo_inference.frontend.request import ImageInput
from nemo_inference.frontend.semaphore import WeightedSemaphore
from nemo_inference.host import usable_cores
from nemo_inference.images.decoding import file_in
from nemo_inference.images.encoder import Encoder, ImageFile
from nemo_inference.images.tower import Tower
from nemo_inference.kernels.choice import Backend
from nemo_inference.query import PromptImage
from nemo_inference.settings import Settings

log = logging.getLogger(__name__)

MOST_IMAGES = 128
MOST_WAITING_BYTES = 1 << 30

Embed = Callable[[], Sequence[PromptImage]]


class Images:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._waiting = WeightedSemaphore(MOST_WAITING_BYTES, "bytes of images")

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
        self, ids: Sequence[int], files: Sequence[ImageFile], caller: Caller, engine: Engine
    ) -> tuple[list[int], Embed]:
        """Returns the prompt with the images' tokens, and a slow function that computes their embeddings."""

        def check() -> None:
            if error := caller.lapse(time.monotonic()):
                raise error
            if not engine.healthy:
                raise EngineStoppedError("the server is shutting down")

        def embed() -> list[PromptImage]:
            with self._holding(files, caller), engine.buffer.counting_encoding():
                return self._encoder.embed(placed, caller, check)

        with self._holding(files, caller):
            prompt, placed = self._encoder.place(ids, files, caller, check)
        return prompt, embed

    def _holding(self, files: Sequence[ImageFile], caller: Caller) -> AbstractContextManager[None]:
        """Background jobs submit one request at a time, and must not be refused, so their bytes are not counted."""
        return self._waiting.hold(0 if caller.background else sum(len(file.data) for file in files))


def read_files(images: Images | None, field: str, inputs: Sequence[ImageInput]) -> list[ImageFile]:
    if inputs and not images:
        raise InvalidRequestError(inputs[0].field, "it is an image, and this model takes only text")
    if len(inputs) > MOST_IMAGES:
        raise InvalidRequestError(field, f"they have {len(inputs)} images; the limit is {MOST_IMAGES}")
    return [ImageFile(it.url_field, file_in(it.url_field, it.url), it.one_tile) for it in inputs]
