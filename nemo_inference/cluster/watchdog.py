"""Ends the job when a rank dies, freezes or is cut off. No torch.

A thread in every rank trades heartbeats with rank 0 over a socket of its own, because a rank that
waits in a collective can neither tell why nor be woken.
"""

import logging
import os
import selectors
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

import orjson

log = logging.getLogger(__name__)

_TICK = 0.5
_PARTING_SECONDS = 3  # for which the last message of a rank that ended well may still be on its way
_LAST_REPLIES_SECONDS = 8


class Member(NamedTuple):
    name: str
    pid: int | None  # if it is on this machine


@dataclass(eq=False)
class _Peer:
    rank: int
    socket: socket.socket
    unread: bytes = b""
    silence: float = 0  # in seconds of our own ticks, so that a job may be suspended as a whole
    closed: bool = False


@dataclass(eq=False)
class _Need:
    patience: float
    on_failure: Callable[[], None] | None
    age: float = 0


class _Failure(NamedTuple):
    reason: str
    frozen: Sequence[int] = ()
    told: bool = False  # by another rank


class Watchdog:
    """The other ranks may end or fall silent while nothing here is `needing` them, as at the end of a script."""

    def __init__(
        self,
        rank: int,
        members: Sequence[Member],
        sockets: Mapping[int, socket.socket],
        children: Mapping[int, subprocess.Popen[bytes]],
    ) -> None:
        self._rank, self._members, self._children = rank, members, children
        self._peers = [_Peer(*item) for item in sockets.items()]
        self._needs: list[_Need] = []
        self._steps: list[_Need] = []
        self._own_failure: _Failure | None = None
        self._is_ending = False
        threading.Thread(target=self._run, name="watch", daemon=True).start()

    @contextmanager
    def needing(self, patience: float, on_failure: Callable[[], None] | None = None) -> Iterator[None]:
        """A rank that is lost, or silent for `patience`, ends this process: at once, or soon after `on_failure`."""
        self._needs.append(need := _Need(patience, on_failure))
        try:
            yield
        finally:
            self._needs.remove(need)

    @contextmanager
    def stepping(self, patience: float) -> Iterator[None]:
        """A step can stick while every heart beats, as on a GPU that hangs."""
        self._steps.append(step := _Need(patience, None))
        try:
            yield
        finally:
            self._steps.remove(step)

    def fail(self, error: Exception) -> NoReturn:
        """End the job. The error may be the echo of a lost rank, so the watch has the last word on the cause."""
        time.sleep(_TICK)
        if not self._is_ending and not any(peer.closed for peer in self._peers):
            log.error("a step failed", exc_info=error)
        self._own_failure = _Failure(f"{self._members[self._rank].name} cannot go on: {error!r:.500}")
        while True:
            time.sleep(_TICK)

    def _run(self) -> None:
        selector, due = selectors.DefaultSelector(), time.monotonic()
        for peer in self._peers:
            peer.socket.setblocking(False)
            selector.register(peer.socket, selectors.EVENT_READ, peer)
        while True:
            for key, _ in selector.select(max(0, due - time.monotonic())):
                if failure := self._hear(key.data):
                    self._end(failure)
                if key.data.closed:
                    selector.unregister(key.fileobj)
            if time.monotonic() >= due:
                due = time.monotonic() + _TICK
                self._tell(b"\n")
                self._count_tick()
            if failure := self._judge():
                self._end(failure)

    def _hear(self, peer: _Peer) -> _Failure | None:
        data = b""
        with suppress(OSError):
            data = peer.socket.recv(1 << 16)
        peer.silence, peer.closed = 0, not data
        *lines, peer.unread = (peer.unread + data).split(b"\n")
        return next((_Failure(*orjson.loads(line))._replace(told=True) for line in lines if line), None)

    def _tell(self, line: bytes) -> None:
        for peer in self._peers:
            with suppress(OSError):
                peer.socket.send(line)

    def _count_tick(self) -> None:
        for peer in self._peers:
            peer.silence += _TICK
        for need in self._needs + self._steps:
            need.age += _TICK

    def _judge(self) -> _Failure | None:
        needs, own = self._needs[:], self._own_failure
        for rank, child in self._children.items():
            if code := child.poll():
                return _Failure(f"rank {rank} ended with code {code}")
        for peer in self._peers:
            needed = any(need.on_failure or min(need.age, peer.silence) >= _PARTING_SECONDS for need in needs)
            if peer.closed and peer.silence and (needed or own):
                return _Failure(f"{self._members[peer.rank].name} has ended")
        for need in needs:
            silent = [peer.rank for peer in self._peers if not peer.closed and peer.silence > need.patience]
            if silent and need.age > need.patience:
                names = ", ".join(self._members[rank].name for rank in silent)
                return _Failure(f"no sign for {need.patience:g} s of {names}: frozen, or cut off", silent)
        for step in self._steps[:]:
            if step.age > step.patience:
                return _Failure(f"a step has not ended in {step.patience:g} s")
        return None if any(peer.closed for peer in self._peers) else own

    def _end(self, failure: _Failure) -> NoReturn:
        self._is_ending = True
        try:
            if self._rank == 0 or not failure.told:
                log.error("ending the job: %s", failure.reason)
            self._tell(orjson.dumps([failure.reason, failure.frozen]) + b"\n")
            for rank in failure.frozen:  # it would keep its port, its memory and its place in the allocation
                if rank != self._rank and (pid := self._members[rank].pid):
                    with suppress(OSError):
                        os.kill(pid, signal.SIGKILL)
            if callbacks := [need.on_failure for need in self._needs[:] if need.on_failure]:
                for callback in callbacks:
                    callback()
                time.sleep(_LAST_REPLIES_SECONDS)
        finally:
            os._exit(1)
