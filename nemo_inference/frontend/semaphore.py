"""A limit on an amount that all requests share, such as memory for their replies."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from nemo_inference.errors import QueueFullError


class WeightedSemaphore:
    """It never blocks: a request that does not fit is refused."""

    def __init__(self, total: int, what: str) -> None:
        self._left = total
        self._refusal = f"the server is full: it holds at most {total} {what} at once"
        self._lock = threading.Lock()

    @contextmanager
    def hold(self, amount: int) -> Iterator[None]:
        with self._lock:
            if amount > self._left:
                raise QueueFullError(self._refusal)
            self._left -= amount
        try:
            yield
        finally:
            with self._lock:
                self._left += amount
