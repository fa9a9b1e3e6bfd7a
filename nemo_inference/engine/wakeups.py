"""Wakes callers' threads one at a time.

A thread that waits for the GIL wakes every 5 ms to ask for it, so hundreds that are woken together spend most of a
core on asking. Here a woken thread has the turn until it sleeps again, and then wakes the next. One that takes longer
than `_TURN_SECONDS`, as when it tokenises or compiles without the GIL, holds nobody up.
"""

import threading
import time
from collections import deque
from contextlib import suppress
from queue import Empty, SimpleQueue

_TURN_SECONDS = 0.005


class Sleeper:
    """One thread's. It may be woken for no reason, so it checks what it waits for."""

    def __init__(self) -> None:
        self.bell: SimpleQueue[None] = SimpleQueue()

    def sleep(self, timeout: float | None = None) -> None:
        _turns.end(self)
        with suppress(Empty):
            self.bell.get(timeout=timeout)

    def wake(self) -> None:
        _turns.ask(self)


class _Turns:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: deque[Sleeper] = deque()
        self._holder: Sleeper | None = None
        self._ends_at = 0.0
        self._timer: threading.Thread | None = None
        self._has_queue = threading.Event()

    def ask(self, sleeper: Sleeper) -> None:
        with self._lock:
            self._waiting.append(sleeper)
            if not self._holder or time.monotonic() > self._ends_at:
                self._pass()
            if self._waiting and not self._has_queue.is_set():
                self._has_queue.set()
                if not self._timer:
                    self._timer = threading.Thread(target=self._end_long_turns, name="wakeups", daemon=True)
                    self._timer.start()

    def has_queue(self) -> bool:
        return bool(self._waiting)

    def end(self, sleeper: Sleeper) -> None:
        with self._lock:
            if self._holder is sleeper:
                self._pass()

    def forget(self, sleeper: Sleeper) -> None:
        with self._lock, suppress(ValueError):
            self._pass() if self._holder is sleeper else self._waiting.remove(sleeper)

    def _pass(self) -> None:
        self._holder = self._waiting.popleft() if self._waiting else None
        if self._holder:
            self._ends_at = time.monotonic() + _TURN_SECONDS
            self._holder.bell.put(None)

    def _end_long_turns(self) -> None:
        while self._has_queue.wait():
            time.sleep(_TURN_SECONDS)
            with self._lock:
                if time.monotonic() > self._ends_at:
                    self._pass()
                if not self._waiting:
                    self._has_queue.clear()


_turns = _Turns()
_local = threading.local()


def this_thread() -> Sleeper:
    if not (sleeper := getattr(_local, "sleeper", None)):
        sleeper = _local.sleeper = Sleeper()
    return sleeper


def let_others_go_first(most_seconds: float) -> None:
    """Wait until the threads that are to be woken now have had their turns."""
    if _turns.has_queue():
        (sleeper := Sleeper()).wake()
        sleeper.sleep(most_seconds)
        _turns.forget(sleeper)
