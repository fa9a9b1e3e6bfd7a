"""One-way streams of named arrays between two ranks. Sending does not wait for the reader, so no ring of
ranks can block itself."""

import math
import queue
import threading
from abc import ABC, abstractmethod
from collections import deque
from datetime import timedelta
from typing import Any

import numpy as np
import orjson
import torch
import torch.distributed as dist
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]
Bytes = NDArray[np.uint8]

_PADDING = np.zeros(8, np.uint8)
_FOREVER = timedelta(days=3650)  # the watchdog ends a wait for a lost rank


class Link(ABC):
    def send(self, arrays: Arrays) -> None:
        index = orjson.dumps([(name, array.dtype.str, array.shape) for name, array in arrays.items()])
        parts = [np.frombuffer(index, np.uint8), *(array.reshape(-1).view(np.uint8) for array in arrays.values())]
        body = np.concatenate([piece for part in parts for piece in (part, _PADDING[: -len(part) % 8])])
        self._write(np.array([len(index), len(body)], np.int64).view(np.uint8), body)

    def receive(self) -> Arrays:
        start, size = self._read(16).view(np.int64).tolist()
        body, arrays = self._read(size), {}
        for name, dtype, shape in orjson.loads(body[:start].data):
            start += -start % 8
            arrays[name] = np.frombuffer(body, dtype, math.prod(shape), start).reshape(shape)  # refuses dtype=object
            start += arrays[name].nbytes
        return arrays

    @abstractmethod
    def flush(self) -> None:
        """Wait until this process could end with nothing lost."""

    @abstractmethod
    def _write(self, head: Bytes, body: Bytes) -> None: ...

    @abstractmethod
    def _read(self, size: int) -> Bytes: ...


class SharedLink(Link):
    """A link through a ring buffer in shared memory. A background thread writes what does not fit at once."""

    def __init__(self, ring: Any) -> None:
        self._ring = ring
        self._backlog: queue.Queue[Bytes] = queue.Queue()
        self._thread: threading.Thread | None = None

    def flush(self) -> None:
        self._backlog.join()

    def _write(self, head: Bytes, body: Bytes) -> None:
        for part in head, body:
            if not self._backlog.unfinished_tasks and len(part) <= self._ring.room():
                self._ring.write(part)
                continue
            self._backlog.put(part)
            if not self._thread:
                self._thread = threading.Thread(target=self._write_backlog, name="link", daemon=True)
                self._thread.start()

    def _write_backlog(self) -> None:
        while True:
            self._ring.write(self._backlog.get())
            self._backlog.task_done()

    def _read(self, size: int) -> Bytes:
        self._ring.read(part := np.empty(size, np.uint8))
        return part


class GlooLink(Link):
    """`ahead` is the most messages that can be unread at once. Gloo holds each one until it is waited for."""

    def __init__(self, group: Any, peer: int, tag: int, ahead: int) -> None:
        self._group, self._peer, self._tag, self._ahead = group, peer, tag, ahead
        self._sending: deque[dist.Work] = deque()

    def flush(self) -> None:
        while self._sending:
            self._sending.popleft().wait(_FOREVER)

    def _write(self, head: Bytes, body: Bytes) -> None:
        for part in head, body:
            self._sending.append(self._group.send([torch.from_numpy(part)], self._peer, self._tag))
        while len(self._sending) > 2 * self._ahead:
            self._sending.popleft().wait(_FOREVER)

    def _read(self, size: int) -> Bytes:
        self._group.recv([torch.from_numpy(part := np.empty(size, np.uint8))], self._peer, self._tag).wait(_FOREVER)
        return part
