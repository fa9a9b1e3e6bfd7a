"""A semaphore for long work, which waiting clients acquire round-robin."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from nemo_inference.engine.call import Caller

Check = Callable[[], None]
"""Raises once the caller no longer waits."""

_POLL_SECONDS = 0.1


class FairSemaphore:
    """A background caller acquires it only when no live caller is waiting."""

    def __init__(self, slots: int) -> None:
        self._free = slots
        self._lines: dict[tuple[bool, str], deque[threading.Event]] = {}  # in the order of their turns
        self._lock = threading.Lock()

    @contextmanager
    def take(self, caller: Caller, check: Check) -> Iterator[None]:
        key, called = (caller.background, caller.client), threading.Event()
        with self._lock:
            self._lines.setdefault(key, deque()).append(called)
            self._call_next()
        try:
            while not called.wait(_POLL_SECONDS):
                check()
            check()
            yield
        finally:
            with self._lock:
                if called.is_set():
                    self._free += 1
                    self._call_next()
                else:
                    self._lines[key].remove(called)
                    if not self._lines[key]:
                        del self._lines[key]

    def _call_next(self) -> None:
        if self._free and self._lines:
            line = self._lines.pop(key := min(self._lines, key=lambda key: key[0]))
            line.popleft().set()
            self._free -= 1
            if line:
                self._lines[key] = line
