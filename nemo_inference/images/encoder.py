"""A request's images, from their files to their places in its prompt. The work is done in the caller's thread.

Reading them is quick, and gives the prompt's tokens, so a bad request is refused before the tower sees any of it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from nemo_inference.checkpoints.vision.family import Vision
from nemo_inference.engine.call import Caller
from nemo_inference.errors import InvalidRequestError
from nemo_inference.images.cache import Cache, CachedImage
from nemo_inference.images.decoding import decode
from nemo_inference.images.tower import Tower
from nemo_inference.images.turns import Check, FairSemaphore
from nemo_inference.query import PromptImage

_MOST_READERS = 4  # the largest image takes most of a gigabyte while it is read


class ImageFile(NamedTuple):
    field: str  # of the request
    data: bytes
    one_tile: bool


@dataclass(frozen=True)
class PlacedImage:
    file: ImageFile
    entry: CachedImage
    start: int  # in the prompt


class Encoder:
    def __init__(self, vision: Vision, tower: Tower, threads: int) -> None:
        self._vision, self._tower, self._cache = vision, tower, Cache()
        self._reading, self._embedding = FairSemaphore(min(threads, _MOST_READERS)), FairSemaphore(tower.concurrency)
        # An image's pixels stay in memory until its last tile, so few are open. Each kind has its own limit,
        # by whether it is in the background and has one tile, so that none waits for the whole of a slower one.
        kinds = [(background, one_tile) for background in (False, True) for one_tile in (False, True)]
        self._open = {kind: FairSemaphore(tower.concurrency + 1) for kind in kinds}

    def place(
        self, ids: Sequence[int], files: Sequence[ImageFile], caller: Caller, check: Check
    ) -> tuple[list[int], list[PlacedImage]]:
        """The prompt, with each image's tokens in place of its placeholder."""
        if (count := ids.count(self._vision.placeholder)) != len(files):
            raise InvalidRequestError("messages", f"they have {len(files)} images; the chat template shows {count}")
        prompt: list[int] = []
        placed: list[PlacedImage] = []
        for id in ids:
            if id == self._vision.placeholder:
                file = files[len(placed)]
                placed.append(PlacedImage(file, entry := self._read(file, caller, check), len(prompt)))
                prompt += entry.ids
            else:
                prompt.append(id)
        return prompt, placed

    def embed(self, placed: Sequence[PlacedImage], caller: Caller, check: Check) -> list[PromptImage]:
        for image in placed:
            self._complete(image.file, image.entry, caller, check)
        return [
            PromptImage(image.start + run.start, *tile)
            for image in placed
            for run, tile in zip(image.entry.runs, image.entry.tiles, strict=True)
        ]

    def _read(self, file: ImageFile, caller: Caller, check: Check) -> CachedImage:
        entry = self._cache.find(caller.tenant, file.data, file.one_tile)
        if not entry.ids:
            with self._reading.take(caller, check):
                width, height = decode(file.field, file.data).size
            ids = self._vision.tokenizer.encode(self._vision.spelling(width, height, file.one_tile))
            entry.runs, entry.ids = _runs(ids, self._vision.placeholder), ids
        return entry

    def _complete(self, file: ImageFile, entry: CachedImage, caller: Caller, check: Check) -> None:
        with entry.lock.take(caller, check):
            if len(entry.tiles) < len(entry.runs):
                with self._open[caller.background, len(entry.runs) == 1].take(caller, check):
                    self._add_tiles(file, entry, caller, check)
            self._cache.keep(entry)

    def _add_tiles(self, file: ImageFile, entry: CachedImage, caller: Caller, check: Check) -> None:
        with self._reading.take(caller, check):
            tiles = self._vision.tiles(decode(file.field, file.data), file.one_tile)
        for pixels, _ in list(zip(tiles, entry.runs, strict=True))[len(entry.tiles) :]:
            with self._embedding.take(caller, check):
                entry.tiles.append(self._tower.embed(pixels, check))
            self._cache.keep(entry)


def _runs(ids: Sequence[int], placeholder: int) -> list[range]:
    runs, end = [], 0
    for id, same in groupby(ids):
        start, end = end, end + len(list(same))
        if id == placeholder:
            runs.append(range(start, end))
    return runs
