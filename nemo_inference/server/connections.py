"""Limits on connections, which waitress leaves to us."""

import logging
import secrets
import select
from typing import Any

from waitress.channel import HTTPChannel
from waitress.parser import HTTPRequestParser
from waitress.task import ErrorTask

log = logging.getLogger(__name__)

REQUEST_ID = "X-Request-Id"
MAX_BODY_BYTES = 32 << 20
MAX_IDLE_CONNECTIONS = 4096
IDLE_SECONDS = 120  # for a connection with no request, and for a reply of which nothing more is read


class _Refusal(ErrorTask):
    """Of a request that waitress cannot read, and that the app therefore never sees."""

    request: Any

    def execute(self) -> None:
        id = secrets.token_hex(8)
        self.response_headers = [(REQUEST_ID, id)]
        log.info("- - %d id=%s from=%s error=unreadable", self.request.error.code, id, self.channel.addr[0])
        super().execute()


class Connection(HTTPChannel):
    error_task_class = _Refusal
    _fileno: int | None
    unwanted = 0  # bytes of a refused body that are still to come

    def __init__(self, server: Any, *arguments: Any, **options: Any) -> None:
        # At its limit waitress would accept nobody, so those who only hold a connection make way.
        if len(server.active_channels) >= MAX_IDLE_CONNECTIONS:
            idle = [other for other in server.active_channels.values() if not other.is_busy]
            if len(idle) >= MAX_IDLE_CONNECTIONS:
                min(idle, key=lambda other: other.last_activity).handle_close()
        super().__init__(server, *arguments, **options)

    @property
    def is_busy(self) -> bool:
        return bool(self.connected and (self.requests or self.total_outbufs_len))

    def check_client_disconnected(self) -> bool:  # type: ignore[override]
        """Waitress stops reading behind a pipelined request, and so would never come to the end."""
        if len(self.requests) > 1 and (descriptor := self._fileno) is not None:
            poll = select.poll()
            poll.register(descriptor, select.POLLRDHUP)
            return bool(poll.poll(0))
        return not self.connected

    def parser_class(self, adjustments: Any) -> HTTPRequestParser:  # type: ignore[override]
        return _Parser(adjustments, self)


class _Parser(HTTPRequestParser):
    """A body that is too large is refused on its headers and then read into nothing. Waitress would store it first,
    or hang up on a caller that is still sending, which then sees no reply."""

    def __init__(self, adjustments: Any, connection: Connection) -> None:
        super().__init__(adjustments)
        self._connection = connection

    def received(self, data: bytes) -> int:
        if skipped := min(len(data), self._connection.unwanted):
            self._connection.unwanted -= skipped
            return skipped
        return super().received(data)

    def parse_header(self, header_plus: bytes) -> None:
        super().parse_header(header_plus)
        if self.content_length > MAX_BODY_BYTES:  # the app still sees the header, and answers 413
            self._connection.unwanted = self.content_length
            self.headers = {**self.headers, "CONNECTION": "close" if self.expect_continue else "keep-alive"}
            self.content_length, self.body_rcv, self.expect_continue = 0, None, False
