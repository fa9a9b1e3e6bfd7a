"""Lets other ranks read parts of tensors that are in this rank's memory, over a socket, for as long as it is open."""

import hmac
import secrets
import socket
import socketserver
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nemo_inference.cluster import network
from nemo_inference.cluster.links import Bytes, Link
from nemo_inference.storage.quantized import plain
from nemo_inference.storage.tensor import ALL, StoredTensor

Address = tuple[str, int, str]  # host, port and token

_TOKEN_LENGTH = 32
_TOKEN_SECONDS = 10
_END = np.iinfo(np.int64).max


@contextmanager
def serving(tensors: Mapping[str, StoredTensor], host: str) -> Iterator[Address]:
    token = secrets.token_hex(_TOKEN_LENGTH // 2)

    def answer(connection: socket.socket, *_: object) -> None:
        connection.settimeout(_TOKEN_SECONDS)
        with suppress(OSError):  # as when the reader has all that it needs
            if not hmac.compare_digest(connection.recv(_TOKEN_LENGTH, socket.MSG_WAITALL), token.encode()):
                return
            connection.settimeout(None)
            link = _TensorLink(connection)
            while True:
                [(name, ends)] = link.receive().items()
                rows, columns = (slice(*pair) for pair in ends.tolist())
                part = plain(tensors[name].read(rows, columns)).cpu().contiguous()
                link.send({str(part.dtype).removeprefix("torch."): part.view(torch.uint8).numpy()})

    class _ThreadedServer(socketserver.ThreadingTCPServer):
        address_family, daemon_threads, request_queue_size = network.family(host), True, 1024

    with _ThreadedServer((host, 0), answer) as server:  # type: ignore[arg-type]
        threading.Thread(target=server.serve_forever, args=[0.02], name="tensors", daemon=True).start()
        try:
            yield host, server.server_address[1], token
        finally:
            server.shutdown()


class TensorClient:
    """Connects at its first read."""

    def __init__(self, address: Address, timeout: float) -> None:
        self._address, self._timeout = address, timeout
        self._link: _TensorLink | None = None

    def read(self, name: str, rows: slice, columns: slice) -> Tensor:
        if not self._link:
            connection = socket.create_connection(self._address[:2], self._timeout)
            connection.sendall(self._address[2].encode())
            self._link = _TensorLink(connection)
        self._link.send({name: np.array([run.indices(_END)[:2] for run in (rows, columns)], np.int64)})
        [(dtype, values)] = self._link.receive().items()
        return torch.from_numpy(values).view(getattr(torch, dtype))


@dataclass(frozen=True)
class RemoteTensor:
    client: TensorClient
    name: str

    def read(self, rows: slice = ALL, columns: slice = ALL) -> Tensor:
        return self.client.read(self.name, rows, columns)


class _TensorLink(Link):
    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection = connection

    def __del__(self) -> None:
        self._connection.close()

    def flush(self) -> None:
        pass  # `_write` waits

    def _write(self, head: Bytes, body: Bytes) -> None:
        self._connection.sendall(head.data)
        self._connection.sendall(body.data)

    def _read(self, size: int) -> Bytes:
        part, done = np.empty(size, np.uint8), 0
        while done < size:
            if not (count := self._connection.recv_into(part.data[done:])):
                raise ConnectionError("the rank that holds the tensors has closed the connection")
            done += count
        return part
