"""What happens while a model's weights are read: progress is shown, and freed memory goes back to the system."""

import ctypes
import logging
import math
import sys
import time
from dataclasses import dataclass, replace

from torch import Tensor
from tqdm import tqdm

from nemo_inference.architecture import Architecture
from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.checkpoints.layout import slots
from nemo_inference.checkpoints.names import FINAL_NORM, OUTPUT
from nemo_inference.storage.quantized import Quantized
from nemo_inference.storage.tensor import ALL, StoredTensor

log = logging.getLogger(__name__)

LOG_SECONDS = 10
_TRIM_BYTES = 64 << 20
# glibc keeps freed copies of tensors that lie between blocks still in use, which can add half a shard's size.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda keep: 0)


def watched(checkpoint: Checkpoint) -> Checkpoint:
    """A rank reads a part of each of its tensors, so each counts in full."""
    progress, heap = _Progress(), _Heap()

    def show_progress(shape: Architecture, layers: range) -> None:
        elsewhere = (FINAL_NORM, OUTPUT) if layers.stop < shape.num_layers else ()
        local = slots(shape, local=True)
        mine = (slot for slot in local if slot.layer in (None, *layers) and slot.module not in elsewhere)
        progress.expect({slot.name: math.prod(slot.shape) * checkpoint.dtype.itemsize for slot in mine})

    tensors = {name: _Watched(name, stored, progress, heap) for name, stored in checkpoint.tensors.items()}
    return replace(checkpoint, tensors=tensors, show_progress=show_progress)


class _Heap:
    def __init__(self) -> None:
        self._bytes = 0

    def count(self, size: int) -> None:
        self._bytes += size
        if self._bytes >= _TRIM_BYTES:
            _malloc_trim(0)
            self._bytes = 0


class _Progress:
    """A bar on a terminal, and a line now and then in a log."""

    def __init__(self) -> None:
        self.expect({})

    def expect(self, sizes: dict[str, int]) -> None:
        self._unread = sizes
        self._total = sum(sizes.values())
        self._bar: tqdm | None = None
        self._logged_at: float | None = None

    def count(self, name: str) -> None:
        if (size := self._unread.pop(name, None)) is None:
            return
        if not sys.stderr.isatty():
            self._log()
            return
        if self._bar is None:
            self._bar = tqdm(desc="reading weights", total=self._total, unit="B", unit_scale=True, unit_divisor=1024)
        self._bar.update(size)
        if not self._unread:
            self.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _log(self) -> None:
        now = time.monotonic()
        if self._logged_at is None:
            self._logged_at = now
        if now - self._logged_at >= LOG_SECONDS or not self._unread:
            done = 1 - sum(self._unread.values()) / self._total
            log.info("reading weights: %d%% of %s", 100 * done, tqdm.format_sizeof(self._total, "B", 1024))
            self._logged_at = now


@dataclass(frozen=True)
class _Watched:
    name: str
    stored: StoredTensor
    progress: _Progress
    heap: _Heap

    def read(self, rows: slice = ALL, columns: slice = ALL) -> Tensor | Quantized:
        try:
            part = self.stored.read(rows, columns)
        except BaseException:
            self.progress.close()  # so that the error starts on a line of its own
            raise
        self.progress.count(self.name)
        self.heap.count(part.nbytes)
        return part
