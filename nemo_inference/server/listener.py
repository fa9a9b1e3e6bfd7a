"""The port, and waitress's threads behind it."""

import resource
import socket
import threading
from contextlib import suppress
from typing import Any
from wsgiref.types import WSGIApplication

from waitress import wasyncore
from waitress.server import create_server

from nemo_inference.errors import StartupError

_SPARE_THREADS = 32  # for /health and for refusals, while every query's thread is waiting
_IDLE_CONNECTIONS = 4096
_STACK_BYTES = 8 << 20  # grammars need it, and under `ulimit -s unlimited` a thread would get 2 MiB


class Listener:
    """Claims its address at once, so that a busy port is found before a model is loaded, but
    refuses connections until `start`: NeMo's launch scripts take any reply to mean ready."""

    def __init__(self, host: str, port: int) -> None:
        self._problem = f"cannot listen on {host} port {port}"
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            family, kind, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
            self._socket = socket.socket(family, kind)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._socket.bind(address)
        except (OSError, UnicodeError) as error:
            raise StartupError(f"{self._problem}: {error}") from error

    @property
    def url(self) -> str:
        host, port = self._socket.getsockname()[:2]
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    @property
    def is_on_every_interface(self) -> bool:
        return self._socket.getsockname()[0] in ("0.0.0.0", "::")

    def start(self, app: WSGIApplication, callers: int) -> None:
        """Serve with a thread for each caller. Waitress's own defaults would cap the batch."""
        threads = callers + _SPARE_THREADS
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError):  # some systems refuse their own hard limit
            resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        threading.stack_size(_STACK_BYTES)
        self._channels: dict[int, Any] = {}
        try:
            self._server: Any = create_server(
                app,
                map=self._channels,
                sockets=[self._socket],
                threads=threads,
                connection_limit=threads + _IDLE_CONNECTIONS,
                backlog=threads + _IDLE_CONNECTIONS,
                asyncore_use_poll=True,  # select() stops at 1,024 sockets
                channel_request_lookahead=1,  # keep reading, to notice a caller that has left
                ident="nemo-inference",
            )
        except OSError as error:
            raise StartupError(f"{self._problem}: {error}") from error
        except RuntimeError as error:
            raise StartupError(f"cannot start {threads} threads, one for each caller; lower --max-queue") from error
        self._thread = threading.Thread(target=self._server.run, name="http", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Give the callers' threads a few seconds to answer, then close every socket."""
        self._server.task_dispatcher.shutdown()
        self._server.trigger.pull_trigger(lambda: wasyncore.close_all(self._channels))
        self._thread.join()
