"""The ports, and waitress's threads behind them."""

import ipaddress
import resource
import socket
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from waitress import wasyncore
from waitress.server import create_server

from nemo_inference.errors import StartupError
from nemo_inference.server import connections
from nemo_inference.server.loading import LoadingServer
from nemo_inference.server.poller import Poller
from nemo_inference.server.threads import RequestThreads
from nemo_inference.server.unread import UnreadReplies

LOOPBACK_NAME = "nemo_inference.loopback_name"  # in a request's environment, if that is all that we listen on
READING_THREADS = 64  # beyond one for each query

_EXCESS_CONNECTIONS, _HEAD_START_SECONDS = 4, 0.001
_SPARE_THREADS = 32  # beyond those, for /health and for refusals


class _Port:
    """A bound socket. Each of its requests has `marks` in its environment."""

    _loading: LoadingServer | None = None

    def __init__(self, host: str, port: int, marks: Mapping[str, object]) -> None:
        self._problem = f"cannot listen on {host} port {port}"
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            family, kind, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
            self._socket = socket.socket(family, kind)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * connections.IDLE_SECONDS)
            self._socket.bind(address)
        except (OSError, UnicodeError) as error:
            raise StartupError(f"{self._problem}: {error}") from error
        self.address, number = self._socket.getsockname()[:2]
        self.url = f"http://[{self.address}]:{number}" if ":" in self.address else f"http://{self.address}:{number}"
        self._marks = (
            {**marks, LOOPBACK_NAME: host.lower()} if ipaddress.ip_address(self.address).is_loopback else marks
        )

    def listen_while_loading(self) -> None:
        try:
            self._loading = LoadingServer(self._socket)
        except OSError as error:
            raise StartupError(f"{self._problem}: {error}") from error

    def stop_answering_while_loading(self) -> None:
        if self._loading:
            self._loading.stop()

    def close(self) -> None:
        self._socket.close()

    def listen(self, app: WSGIApplication, pool: RequestThreads, threads: int, shared: connections.Surroundings) -> Any:
        """Returns waitress's server."""

        def marked(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
            environ.update(self._marks)
            return app(environ, start_response)

        self.stop_answering_while_loading()
        try:
            server: Any = create_server(
                marked,
                map=shared.poller.channels,
                _dispatcher=pool,  # type: ignore[arg-type]
                sockets=[self._socket],
                connection_limit=2 * threads + connections.MAX_IDLE_CONNECTIONS,
                backlog=threads + connections.MAX_IDLE_CONNECTIONS,
                channel_timeout=connections.IDLE_SECONDS,
                cleanup_interval=max(1, connections.IDLE_SECONDS // 12),
                max_request_body_size=2 * connections.MAX_BODY_BYTES,  # for chunks, whose size no header gives
                outbuf_high_watermark=1 << 20,  # a stream's thread waits while so much is unread
                log_socket_errors=False,  # callers that leave
                channel_request_lookahead=1,  # keep reading, to notice a caller that has left
                clear_untrusted_proxy_headers=False,  # nothing reads them
                ident="nemo-inference",
            )
        except OSError as error:
            raise StartupError(f"{self._problem}: {error}") from error
        server.channel_class = partial(connections.Connection, shared)
        return server


class Listener:
    """Claims its address at once, so that a busy port is found before a model is loaded, but
    refuses connections until `start`: NeMo's launch scripts take any reply to mean ready."""

    def __init__(self, host: str, port: int) -> None:
        self._host = host
        self._ports = [_Port(host, port, {})]

    @property
    def url(self) -> str:
        return self._ports[0].url

    @property
    def is_on_every_interface(self) -> bool:
        return self._ports[0].address in ("0.0.0.0", "::")

    def close(self) -> None:
        """In a process that has inherited it, and will not serve."""
        for port in self._ports:
            port.close()

    def add_port(self, port: int, marks: Mapping[str, object]) -> str:
        """Adds a port to the same app and threads, and returns its URL. Its requests' environment has `marks`."""
        self._ports.append(_Port(self._host, port, marks))
        return self._ports[-1].url

    def listen_while_loading(self) -> None:
        """Answers /livez, and everything else with 503, from now until `start`."""
        self._ports[0].listen_while_loading()

    def stop_answering_while_loading(self) -> None:
        """Before other processes start on the port."""
        self._ports[0].stop_answering_while_loading()

    def start(
        self,
        app: WSGIApplication,
        callers: int,
        may_upload: connections.MayUpload = lambda _: False,
        threads_at_once: bool = True,
        excess: Callable[[int], int] | None = None,
    ) -> None:
        """Serve with a thread for each caller. Waitress's own defaults would cap the batch.

        If other processes share the port, `excess` takes this one's connections, and says how many fewer one has.
        """
        threads = callers + READING_THREADS + _SPARE_THREADS
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError):  # some systems refuse their own hard limit
            resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        try:
            self._pool = RequestThreads(threads * threads_at_once, threads)
        except RuntimeError as error:
            raise StartupError(f"cannot start {threads} threads, one for each caller; lower --max-queue") from error
        self._poller = Poller()
        shared = connections.Surroundings(may_upload, self._poller, UnreadReplies())
        self._servers = [port.listen(app, self._pool, threads, shared) for port in self._ports]
        for server in self._servers if excess else ():
            server.handle_accept = partial(_accept_in_turn, server.handle_accept, server.active_channels, excess)
        self._thread = threading.Thread(target=self._poller.run, name="http", daemon=True)
        self._thread.start()

    def stop(self, patience: float = 0) -> None:
        """Closes every connection, once open replies have had `patience` seconds to be read and a few to be written."""
        busy = [connection for server in self._servers for connection in list(server.active_channels.values())]
        deadline = time.monotonic() + patience
        while (busy := [connection for connection in busy if connection.is_busy]) and time.monotonic() < deadline:
            time.sleep(0.02)
        self._pool.shutdown()
        self._servers[0].trigger.pull_trigger(lambda: wasyncore.close_all(self._poller.channels))
        self._thread.join()


def _accept_in_turn(accept: Callable[[], None], own: Mapping[int, Any], excess: Any) -> None:
    """Every process is woken for a connection, and the quickest would take a whole burst. So a busier one lets the
    others try first. It cannot leave the connection to them, since they may be frozen."""
    if excess(len(own)) > _EXCESS_CONNECTIONS:
        time.sleep(_HEAD_START_SECONDS)
    accept()
