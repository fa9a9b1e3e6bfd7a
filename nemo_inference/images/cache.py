"""The images that requests are using, and the embeddings of those used last."""

import hashlib
import threading
from collections import OrderedDict
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from nemo_inference.images.tower import TileEmbeddings
from nemo_inference.images.turns import FairSemaphore

CACHE_BYTES = 256 << 20


@dataclass(eq=False)
class CachedImage:
    """The holder of `lock` encodes the missing tiles, so the next caller keeps the work of one that left."""

    ids: list[int] = field(default_factory=list)  # the image's tokens; none until it has been read
    runs: list[range] = field(default_factory=list)  # of placeholders in those, one for each tile
    tiles: list[TileEmbeddings] = field(default_factory=list)
    lock: FairSemaphore = field(default_factory=lambda: FairSemaphore(1))


class Cache:
    def __init__(self, size: int = CACHE_BYTES) -> None:
        self._free_bytes = size
        self._entries: WeakValueDictionary[tuple[str, bytes, bool], CachedImage] = WeakValueDictionary()
        self._kept: OrderedDict[CachedImage, int] = OrderedDict()  # with their sizes, the last used last
        self._lock = threading.Lock()

    def find(self, tenant: str, file: bytes, one_tile: bool) -> CachedImage:
        """Tenants share nothing, or a quick answer would tell one what another has sent."""
        key = tenant, hashlib.sha256(file).digest(), one_tile
        with self._lock:
            return self._entries.setdefault(key, CachedImage())

    def keep(self, entry: CachedImage) -> None:
        """Keeps an entry even when no request holds it, and evicts the least recently used."""
        size = sum(tile.embeddings.nbytes for tile in entry.tiles)
        with self._lock:
            self._free_bytes += self._kept.pop(entry, 0) - size
            self._kept[entry] = size
            while self._free_bytes < 0:
                self._free_bytes += self._kept.popitem(last=False)[1]
