"""The job's key-value store, through which the ranks find each other and exchange JSON values."""

import logging
import math
import os
import socket
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import orjson
import torch.distributed as dist

from nemo_inference.cluster import parent_watchdog
from nemo_inference.cluster.launcher import LauncherEnvironment, meeting_point
from nemo_inference.cluster.network import LOOPBACK
from nemo_inference.errors import StartupError

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.02
_READ_GRACE_SECONDS = 5


def host_store(host: str, port: int) -> dist.TCPStore:
    """Left to itself, torch would listen on every interface."""
    try:
        if host in (LOOPBACK, "localhost"):
            host, listener = LOOPBACK, socket.create_server((LOOPBACK, port))
        else:
            both = socket.has_dualstack_ipv6()
            family = socket.AF_INET6 if both else socket.AF_INET
            host, listener = LOOPBACK, socket.create_server(("", port), family=family, dualstack_ipv6=both)
    except OSError as error:
        raise StartupError(f"the ranks cannot meet at port {port}: {error}; set MASTER_PORT") from error
    port = listener.getsockname()[1]
    return dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def host_for_launcher(env: LauncherEnvironment) -> dist.TCPStore | None:
    """The store at which a launcher's ranks meet, unless torchrun has one."""
    return None if _agent_hosts() else host_store(*meeting_point(env.one_host))


def open_store(env: LauncherEnvironment, timeout: float, may_host: bool = True) -> dist.Store:
    if env.rank == 0 and may_host and (hosted := host_for_launcher(env)):
        return hosted
    store = join_store(*meeting_point(env.one_host and not _agent_hosts()), timeout)
    return dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store) if _agent_hosts() else store


def _agent_hosts() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def join_store(host: str, port: int, timeout: float) -> dist.Store:
    deadline = time.monotonic() + timeout
    while True:  # torch's own retries print a stack for each
        try:
            socket.create_connection((host, port), max(1, deadline - time.monotonic())).close()
            break
        except OSError as error:
            if time.monotonic() > deadline:
                raise StartupError(f"rank 0 never arrived at {host} port {port} in {timeout:g} s: {error}") from error
            time.sleep(0.1)
    problem = f"no answer from {host} port {port} in {timeout:g} s: rank 0 is frozen, or another program has the port"
    try:
        with _exit_after(timeout, problem):
            return dist.TCPStore(host, port, timeout=timedelta(seconds=timeout))
    except dist.DistError as error:
        raise StartupError(problem) from error


@contextmanager
def _exit_after(seconds: float, problem: str) -> Iterator[None]:
    """Torch waits for ever on a store that does not answer, whatever its timeout, and cannot be interrupted."""

    def end() -> None:
        log.error("ending the job: %s", problem)
        parent_watchdog.kill_parent()
        os._exit(1)

    timer = threading.Timer(seconds, end)
    if seconds < math.inf:
        timer.start()
    try:
        yield
    finally:
        timer.cancel()


class JobStore:
    """All-gathers values through the store. Every rank must call `exchange` equally often."""

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self._store = dist.PrefixStore("nemo-inference", store)
        self._rank, self._size = rank, size
        self._round = 0

    def exchange(self, value: object, timeout: float = math.inf, others: Iterable[Any] = ()) -> list[Any]:
        """Every rank's value. The wait fails early if one of the processes in `others` ends."""
        self._round += 1
        keys = [f"{self._round}/{rank}" for rank in range(self._size)]
        try:
            with _exit_after(timeout + _READ_GRACE_SECONDS + 1, "rank 0's store does not answer: frozen, or cut off"):
                self._store.set(keys[self._rank], orjson.dumps(value).decode())
                self._await(keys, timeout, others)
                values = [orjson.loads(value) for value in self._store.multi_get(keys)]
                if self._round > 1:  # the first round is always followed by another
                    self._await_readers()
        except dist.DistError as error:
            raise StartupError("rank 0 has ended; its log has the cause") from error
        return values

    def _await(self, keys: list[str], timeout: float, others: Iterable[Any]) -> None:
        deadline = time.monotonic() + timeout
        while not self._store.check(keys):
            if time.monotonic() > deadline or any(process.poll() is not None for process in others):
                missing = ", ".join(str(rank) for rank, key in enumerate(keys) if not self._store.check([key]))
                cause = f" in {timeout:g} s" if time.monotonic() > deadline else ", because a process ended"
                fate = f"never arrived{cause}" if self._round == 1 else "arrived, and have since ended or frozen"
                raise StartupError(f"of {self._size} ranks, these {fate}: {missing}")
            time.sleep(_POLL_SECONDS)

    def _await_readers(self) -> None:
        """Rank 0 hosts the store, and may exit because of what it has read. So it waits for the others to read."""
        key, deadline = f"{self._round}/read", time.monotonic() + _READ_GRACE_SECONDS
        self._store.add(key, 1)
        while self._rank == 0 and self._store.add(key, 0) < self._size and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
