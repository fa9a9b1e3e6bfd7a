"""An amount that all requests share, such as memory for their replies."""

import threading

from nemo_inference.errors import QueueFullError


class Allowance:
    def __init__(self, total: int, what: str) -> None:
        self._left = total
        self._refusal = f"the server is full: it holds at most {total} {what} at once"
        self._lock = threading.Lock()

    def take(self, amount: int) -> None:
        with self._lock:
            if amount > self._left:
                raise QueueFullError(self._refusal)
            self._left -= amount

    def give_back(self, amount: int) -> None:
        with self._lock:
            self._left += amount
