"""A thread for each request, in place of waitress's pool."""

import logging
import threading
import time
from collections import deque
from contextlib import suppress
from typing import Any

from nemo_inference.engine.wakeups import Sleeper, this_thread

log = logging.getLogger(__name__)

STACK_BYTES = 8 << 20  # grammars need it, and under `ulimit -s unlimited` a thread would get 2 MiB
_LAST_WRITE_SECONDS = 5


class RequestThreads:
    """It wakes the thread that was used last. One that has worked keeps some 200 KiB of stack and of malloc's cache,
    so taking them in turn would look like a leak."""

    def __init__(self, at_once: int, most: int) -> None:
        """Raises a `RuntimeError` if it cannot start `at_once` threads. The rest start when they are needed."""
        self._lock = threading.Lock()
        self._tasks: deque[Any] = deque()
        self._idle: dict[Sleeper, None] = {}
        self._threads: list[threading.Thread] = []
        self._most, self._is_closed = most, False
        threading.stack_size(STACK_BYTES)
        for _ in range(at_once):
            self._start_one()

    def add_task(self, task: Any) -> None:
        with self._lock:
            self._tasks.append(task)
            if self._idle:
                self._idle.popitem()[0].wake()
                return
        if len(self._threads) < self._most:
            with suppress(RuntimeError):  # the task then waits for a thread that there is
                self._start_one()

    def shutdown(self) -> None:
        """Drops the tasks that have not begun, and gives the others a few seconds."""
        with self._lock:
            self._is_closed = True
            for task in self._tasks:
                task.cancel()
            self._tasks.clear()
            for sleeper in self._idle:
                sleeper.bell.put(None)
        deadline = time.monotonic() + _LAST_WRITE_SECONDS
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _start_one(self) -> None:
        (thread := threading.Thread(target=self._work, name="request", daemon=True)).start()
        self._threads.append(thread)

    def _work(self) -> None:
        me = this_thread()
        while True:
            with self._lock:
                if self._is_closed:
                    return
                if task := self._tasks.popleft() if self._tasks else None:
                    self._idle.pop(me, None)
                else:
                    self._idle[me] = None
            try:
                task.service() if task else me.sleep()
            except BaseException:
                log.exception("a connection failed")
