"""What answers on the port while the model loads: 200 for /livez, and 503 for everything else."""

import json
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

from nemo_inference.server.connections import MAX_BODY_BYTES

_ERROR = {"message": "the model is still loading", "type": "server_error", "param": None, "code": "loading"}
_BACKLOG = 1024


class _Handler(BaseHTTPRequestHandler):
    """It closes each connection after one reply, so none is left open when the app takes the port."""

    timeout = 5

    def answer(self) -> None:
        is_alive = self.command in ("GET", "HEAD") and self.path.partition("?")[0] == "/livez"
        body = json.dumps({"status": "ok"} if is_alive else {"error": _ERROR}).encode()
        self.send_response_only(200 if is_alive else 503)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        if not is_alive:
            self.send_header("Retry-After", "5")
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)
        self._discard_body()

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = do_OPTIONS = answer

    def _discard_body(self) -> None:
        """Closing on unread bytes would reset the connection, and the caller might not see the reply."""
        self.connection.shutdown(socket.SHUT_WR)
        left = 2 * MAX_BODY_BYTES
        while left > 0 and (data := self.connection.recv(1 << 16)):
            left -= len(data)

    def handle(self) -> None:
        with suppress(OSError):  # callers that leave
            super().handle()

    def log_message(self, format: str, *arguments: Any) -> None:
        """A probe every few seconds would bury the load's lines."""


class LoadingServer(ThreadingTCPServer):
    """Listens on a bound socket until `stop`. Connections that arrive after that wait for the socket's next server."""

    daemon_threads = True

    def __init__(self, bound: socket.socket) -> None:
        super().__init__(bound.getsockname(), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = bound.dup()
        self.socket.listen(_BACKLOG)
        threading.Thread(target=self.serve_forever, args=[0.05], name="loading", daemon=True).start()

    def stop(self) -> None:
        self.shutdown()
        self.server_close()
