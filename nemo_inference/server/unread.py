"""Replies that their callers have not read: they count against their client, and their bytes are bounded."""

import threading
from collections import Counter
from typing import TYPE_CHECKING

from nemo_inference.engine.call import Call

if TYPE_CHECKING:
    from nemo_inference.server.connections import Connection

MAX_UNREAD_BYTES = 256 << 20


class UnreadReplies:
    """A reply is unread while it has bytes that its socket does not take."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._calls: dict[Connection, Call] = {}  # the oldest first

    def note(self, connection: "Connection") -> None:
        """After any change to its bytes."""
        if not (connection.total_outbufs_len or connection in self._calls):
            return
        with self._lock:
            call = connection.call if connection.total_outbufs_len and connection.connected else None
            if call is (old := self._calls.get(connection)):
                return
            if old:
                self._calls.pop(connection).mark_unread(False)
            if call:
                self._calls[connection] = call
                call.mark_unread(True)
                self._shed()

    def _shed(self) -> None:
        """Hang up on the oldest replies of the client that holds the most. Its last is spared, whatever its size."""
        kept = {connection: call.caller.client for connection, call in self._calls.items() if not connection.is_shed}
        sizes: Counter[str] = Counter()
        for connection, client in kept.items():
            sizes[client] += connection.total_outbufs_len
        while sizes.total() > MAX_UNREAD_BYTES:
            [(client, _)] = sizes.most_common(1)
            oldest, *others = [connection for connection, its in kept.items() if its == client]
            del kept[oldest]
            if others:
                sizes[client] -= oldest.total_outbufs_len
                oldest.shed()
            else:
                del sizes[client]
