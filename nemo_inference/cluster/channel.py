"""Whole messages over a TCP connection. Sending never waits for the reader, which may be frozen. No torch."""

import hmac
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress

from nemo_inference.cluster import network

_HEAD_BYTES = 8
_GREETING_SECONDS = 10


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.own_address: str = connection.getsockname()[0]
        self._socket, self._lock = connection, threading.Lock()
        self._backlog: deque[bytes] = deque()  # its first item is being written

    def send(self, message: bytes) -> None:
        """If the connection is lost, so is the message, and `messages` ends."""
        data = len(message).to_bytes(_HEAD_BYTES) + message
        with self._lock, suppress(OSError):
            if not self._backlog:
                with suppress(BlockingIOError):
                    data = data[self._socket.send(data, socket.MSG_DONTWAIT) :]
                if not data:
                    return
                threading.Thread(target=self._write_backlog, name="channel", daemon=True).start()
            self._backlog.append(data)

    def messages(self) -> Iterator[bytes]:
        """Until either side closes it."""
        try:
            with suppress(OSError), self._socket.makefile("rb", 1 << 16) as file:
                while len(head := file.read(_HEAD_BYTES)) == _HEAD_BYTES:
                    if len(message := file.read(size := int.from_bytes(head))) < size:
                        return
                    yield message
        finally:
            self.close()
            with self._lock:
                self._socket.close()

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _write_backlog(self) -> None:
        with self._lock:
            data = self._backlog[0]
        while data:
            with suppress(OSError):
                self._socket.sendall(data)
            with self._lock:
                self._backlog.popleft()
                data = self._backlog[0] if self._backlog else b""


def connect(host: str, port: int, token: str) -> Channel:
    connection = socket.create_connection((host, port), _GREETING_SECONDS)
    connection.sendall(token.encode())
    return Channel(connection)


def listen(host: str, token: str, serve: Callable[[Channel], None]) -> int:
    """Calls `serve` in a thread for each connection that brings the token. Returns the port. "" is every interface."""
    both = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else network.family(host)
    listener = socket.create_server((host, 0), family=family, backlog=1024, dualstack_ipv6=both)

    def greet(connection: socket.socket) -> None:
        with connection:
            try:
                connection.settimeout(_GREETING_SECONDS)
                with connection.makefile("rb", 0) as file:
                    given = b"".join(file.read(1) for _ in token)
                channel = Channel(connection)
            except OSError:
                return
            if hmac.compare_digest(given, token.encode()):
                serve(channel)

    def accept() -> None:
        while True:
            with suppress(ConnectionError):
                threading.Thread(target=greet, args=[listener.accept()[0]], name="channel", daemon=True).start()

    threading.Thread(target=accept, name="channels", daemon=True).start()
    return int(listener.getsockname()[1])
