"""The one event loop on which every client of the process sends, and the limit that they share.

Callers' threads and loops only wait for it. So a loop that is blocked or closed holds no slot of the limit,
and a thread's request can be cancelled in the middle.
"""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import TypeVar

import anyio

T = TypeVar("T")


class _Hub:
    def __init__(self, total: int) -> None:
        self.places = anyio.CapacityLimiter(total)  # first come, first served
        self._loop: asyncio.AbstractEventLoop | None = None
        self._lock = threading.Lock()

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if not self._loop:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=self._loop.run_forever, name="nemo-inference client", daemon=True).start()
            return self._loop


_total = 100
_hub = _Hub(_total)


def _start_anew() -> None:
    """A forked child has neither the loop's thread nor its parent's requests."""
    global _hub
    _hub = _Hub(_total)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_anew)


def set_total_concurrency(total: int) -> int:
    """Set how many requests all the clients of this process may have under way, and return the limit before.

    It is 100 at first. Lowering it interrupts no request.
    """
    global _total
    check_count("total", total, 1)
    before, _total = _total, total
    _hub.loop.call_soon_threadsafe(setattr, _hub.places, "total_tokens", total)
    return before


def check_count(name: str, value: object, least: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise ValueError(f"{name} must be a whole number, at least {least}, not {value!r}")


def places() -> anyio.CapacityLimiter:
    return _hub.places


def submit(work: Callable[[], Awaitable[T]]) -> Future[T]:
    """Cancelling the future cancels the work."""
    return asyncio.run_coroutine_threadsafe(_in_scope(work), _hub.loop)


async def _in_scope(work: Callable[[], Awaitable[T]]) -> T:
    """httpx shields the closing of a connection from anyio's cancellation, but not from asyncio's."""
    results: list[T] = []
    errors: list[Exception] = []

    async def run() -> None:
        try:
            results.append(await work())
        except Exception as error:
            errors.append(error)

    async with anyio.create_task_group() as group:
        group.start_soon(run)
    if errors:
        raise errors.pop()
    return results[0]
