"""The loop that reads and writes waitress's sockets. Waitress's own asks every connection about every event."""

import select
import threading
import time
from typing import Any

from waitress import wasyncore

_SWEEP_SECONDS = 1


class Refreshed:
    """A channel that has more to do than `Poller.refresh` after an event."""

    def refresh(self) -> None: ...


class Poller:
    """`channels` is waitress's map of its listening sockets, connections and triggers."""

    def __init__(self) -> None:
        self.channels: dict[int, Any] = {}
        self._epoll, self._lock = select.epoll(), threading.Lock()
        self._flags: dict[Any, int] = {}

    def refresh(self, channel: Any) -> None:
        """Wait for what the channel now wants. Any thread may call it."""
        with self._lock:
            if (descriptor := channel._fileno) in self.channels and self.channels[descriptor] is channel:
                flags = select.EPOLLIN * bool(channel.readable()) | select.EPOLLOUT * bool(channel.writable())
                if flags != (old := self._flags.get(channel)):
                    (self._epoll.register if old is None else self._epoll.modify)(descriptor, flags)
                    self._flags[channel] = flags

    def forget(self, channel: Any) -> None:
        """Before its socket is closed."""
        with self._lock:
            self.channels.pop(channel._fileno, None)
            if self._flags.pop(channel, None) is not None:
                self._epoll.unregister(channel._fileno)

    def run(self) -> None:
        """Until every channel is closed."""
        sweep_at = 0.0
        while self.channels:
            if time.monotonic() >= sweep_at:  # waitress finds idle connections when its server is asked
                sweep_at = time.monotonic() + _SWEEP_SECONDS
                for channel in list(self.channels.values()):
                    self.refresh(channel)
            events = [(self.channels.get(it), flags) for it, flags in self._epoll.poll(_SWEEP_SECONDS)]
            for channel, flags in events:
                if channel is not None and channel._fileno is not None:
                    wasyncore.readwrite(channel, flags)
                    channel.refresh() if isinstance(channel, Refreshed) else self.refresh(channel)
        self._epoll.close()
