"""A thread pool for the parts of one operation. Each part is one single-threaded call, which releases the GIL."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import TypeVar

import torch

T = TypeVar("T")


class ThreadPool:
    """Callers inside `joined` work too, and pool threads bring the total up to `threads`."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._executor = ThreadPoolExecutor(threads, "images", _use_one_thread)
        self._inside: list[None] = []  # one for each; a list counts without a lock

    @contextmanager
    def joined(self) -> Iterator[None]:
        _use_one_thread()
        self._inside.append(None)
        try:
            yield
        finally:
            self._inside.pop()

    def each(self, parts: Iterable[T], run: Callable[[T], None]) -> None:
        left = deque(parts)

        def work() -> None:
            for part in _emptying(left):
                run(part)

        count = min(len(left), self._threads // len(self._inside))
        helpers = [self._executor.submit(work) for _ in range(count - 1)]
        work()
        for helper in helpers:
            if not helper.cancel():
                helper.result()


def _use_one_thread() -> None:
    """Calling `get_num_threads` also makes torch pass its setting on to this thread's BLAS."""
    if torch.get_num_threads() != 1:
        torch.set_num_threads(1)


def _emptying(parts: deque[T]) -> Iterator[T]:
    with suppress(IndexError):
        while True:
            yield parts.popleft()
