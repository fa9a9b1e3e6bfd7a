"""Waitress's connections, with the limits that it leaves to us and with fewer system calls for a reply."""

import copy
import json
import logging
import select
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from waitress.buffers import OverflowableBuffer
from waitress.channel import ClientDisconnected, HTTPChannel
from waitress.parser import HTTPRequestParser
from waitress.task import ErrorTask, WSGITask
from waitress.utilities import Error

from nemo_inference.engine.call import Call
from nemo_inference.protocols.ids import new_request_id
from nemo_inference.server.poller import Poller, Refreshed
from nemo_inference.server.unread import UnreadReplies

log = logging.getLogger(__name__)

REQUEST_ID = "X-Request-Id"
CONNECTION = "nemo_inference.connection"  # in a request's environment
MAX_BODY_BYTES = 32 << 20
UPLOAD_PATH = "/v1/files"
MAX_UPLOAD_BYTES = 1 << 30
MAX_IDLE_CONNECTIONS = 4096
IDLE_SECONDS = 120  # for a connection with no request, and for a reply of which nothing more is read

MayUpload = Callable[[str], bool]
"""Takes a request's Authorization header, because waitress stores an upload before the app can check the key."""


class _Refusal(ErrorTask):
    """Gives an id and a log line to a request that waitress cannot parse, which the app never sees."""

    request: Any

    def execute(self) -> None:
        id = new_request_id()
        self.response_headers = [(REQUEST_ID, id)]
        log.info("- - %d id=%s from=%s error=unreadable", self.request.error.code, id, self.channel.addr[0])
        super().execute()


class _Reply(WSGITask):
    channel: Any
    request: Any

    def get_environment(self) -> Any:
        environ = super().get_environment()
        environ[CONNECTION] = self.channel
        self.channel.may_chunk = self.version == "1.1"
        return environ

    def set_close_on_finish(self) -> None:
        """Waitress would close the connection after every chunked reply."""
        if self.wrote_header or not self.chunked_response or self.request.command == "HEAD":
            super().set_close_on_finish()

    def write(self, data: bytes) -> None:
        """The head and the first bytes go out together."""
        if self.wrote_header:
            return super().write(data)
        self.channel.gathered = parts = list[bytes]()
        try:
            super().write(data)
        finally:
            self.channel.gathered = None
        self.channel.write_soon(b"".join(parts))
        return None


@dataclass(frozen=True)
class Surroundings:
    """What all of a listener's connections share."""

    may_upload: MayUpload
    poller: Poller
    unread: UnreadReplies


class _ServerOfOne:
    """Waitress's server as one connection sees it. Its trigger would wake the loop to look at every connection."""

    def __init__(self, server: Any, pull_trigger: Callable[[], None]) -> None:
        self._server, self.pull_trigger = server, pull_trigger

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, value := getattr(self._server, name))
        return value


class Connection(HTTPChannel, Refreshed):
    task_class = _Reply
    error_task_class = _Refusal
    _fileno: int | None
    unwanted = 0  # bytes of a refused body that are still to come
    call: Call | None = None  # whose reply it is sending
    gathered: list[bytes] | None = None
    may_chunk = is_shed = False

    def __init__(self, surroundings: Surroundings, server: Any, *arguments: Any, **options: Any) -> None:
        self.may_upload, self._poller, self._unread = surroundings.may_upload, surroundings.poller, surroundings.unread
        # At its limit waitress would accept nobody, so the longest idle connection is closed.
        if len(server.active_channels) >= MAX_IDLE_CONNECTIONS:
            idle = [other for other in server.active_channels.values() if not other.is_busy]
            if len(idle) >= MAX_IDLE_CONNECTIONS:
                min(idle, key=lambda other: other.last_activity).handle_close()
        super().__init__(_ServerOfOne(server, self.refresh), *arguments, **options)  # type: ignore[arg-type]
        self.refresh()

    def refresh(self) -> None:
        self._poller.refresh(self)
        self._unread.note(self)
        if not self.is_busy:  # and so no thread is about to set it
            self.call = None

    def del_channel(self, map: Any = None) -> None:
        self._poller.forget(self)
        super().del_channel(map)
        self._unread.note(self)

    def write_soon(self, data: Any) -> int:
        """What the socket takes at once goes through no buffer."""
        if self.gathered is not None:
            self.gathered.append(data)
            return len(data)
        with self.outbuf_lock:
            rest = data
            if self.connected and not self.total_outbufs_len and isinstance(data, bytes):
                try:
                    rest = data[self.socket.send(data) :]  # type: ignore[union-attr]
                except OSError:  # waitress meets it again, and deals with it
                    rest = data
                self.last_activity = time.time()
            if rest or not self.connected:
                super().write_soon(rest)
        return len(data)

    def write_chunk(self, data: bytes) -> None:
        """Of a chunked reply that has begun, from any thread. It does not block while nothing else is unsent."""
        try:  # noqa: SIM105, since `suppress` would cost a microsecond for each event
            self.write_soon(b"%X\r\n%s\r\n" % (len(data), data))
        except ClientDisconnected:
            pass

    def shed(self) -> None:
        """Hang up, from any thread."""
        self.is_shed = True
        with suppress(OSError, AttributeError):  # it is closed already
            self.socket.shutdown(socket.SHUT_RDWR)  # type: ignore[union-attr]

    @property
    def is_busy(self) -> bool:
        return bool(self.connected and (self.requests or self.total_outbufs_len))

    def check_client_disconnected(self) -> bool:  # type: ignore[override]
        """Waitress stops reading behind a pipelined request, and so would never see the connection close."""
        if len(self.requests) > 1 and (descriptor := self._fileno) is not None:
            poll = select.poll()
            poll.register(descriptor, select.POLLRDHUP)
            return bool(poll.poll(0))
        return not self.connected

    def parser_class(self, adjustments: Any) -> HTTPRequestParser:  # type: ignore[override]
        return _Parser(adjustments, self)


class _TempDiskFull(Error):
    code = 507
    reason = "Insufficient Storage"

    def to_response(self, ident: str | None = None) -> Any:
        error = {"message": self.body, "type": "server_error", "param": None, "code": "disk_full"}
        return (
            f"{self.code} {self.reason}",
            [("Content-Type", "application/json")],
            json.dumps({"error": error}).encode(),
        )


class _Spool(OverflowableBuffer):
    """Waitress keeps a large body in a temporary file. If that fails, the rest is read and discarded."""

    failure: OSError | None = None

    def append(self, s: bytes) -> None:
        try:
            if not self.failure:
                super().append(s)
        except OSError as error:
            self.failure = error
            self.close()

    def close(self) -> None:
        with suppress(OSError):  # it tries to write once more
            super().close()


class _Parser(HTTPRequestParser):
    """A body that is too large is refused on its headers and then read and discarded. Waitress would store it first,
    or hang up on a caller that is still sending, which then sees no reply."""

    command: Any
    path: str
    _spool: _Spool | None = None

    def __init__(self, adjustments: Any, connection: Connection) -> None:
        super().__init__(adjustments)
        self._connection = connection

    def received(self, data: bytes) -> int:
        if skipped := min(len(data), self._connection.unwanted):
            self._connection.unwanted -= skipped
            return skipped
        consumed = super().received(data)
        if self.completed and self._spool is not None and (failure := self._spool.failure):
            self.error = _TempDiskFull(f"the server's temporary folder cannot take the body: {failure.strerror}")
        return consumed

    def parse_header(self, header_plus: bytes) -> None:
        super().parse_header(header_plus)
        limit = MAX_BODY_BYTES
        is_upload = (self.command, self.path) == ("POST", UPLOAD_PATH)
        if is_upload and self._connection.may_upload(self.headers.get("AUTHORIZATION", "")):
            limit, self.adj = MAX_UPLOAD_BYTES, copy.copy(self.adj)
            self.adj.max_request_body_size = limit + MAX_BODY_BYTES  # for chunks
        if self.body_rcv is not None:
            self._spool = self.body_rcv.buf = _Spool(self.adj.inbuf_overflow)
        if self.content_length > limit:  # the app still sees the header, and answers 413
            self._connection.unwanted = self.content_length
            self.headers = {**self.headers, "CONNECTION": "close" if self.expect_continue else "keep-alive"}
            self.content_length, self.body_rcv, self.expect_continue = 0, None, False
