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

Children = Mapping[int, subprocess.Popen[bytes]]  # the processes that this one started, by rank

_TICK = 0.5
_LAST_MESSAGE_SECONDS = 3  # for which the last message of a rank that ended well may still be on its way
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
class _Watch:
    """A block of code that needs the other ranks, or one step."""

    timeout: float
    on_failure: Callable[[], None] | None
    age: float = 0


class _Failure(NamedTuple):
    reason: str
    frozen: Sequence[int] = ()
    relayed: bool = False  # another rank found it


class Watchdog:
    """The other ranks may end or fall silent outside `watching_ranks`, as at the end of a script."""

    def __init__(
        self,
        rank: int,
        members: list[Member],
        sockets: dict[int, socket.socket],
        children: Children,
        ending: str = "the job",
    ) -> None:
        self._rank, self._members, self._children = rank, members, children
        self._ending = ending
        self._peers = [_Peer(*item) for item in sockets.items()]
        self._watches: list[_Watch] = []
        self._steps: list[_Watch] = []
        self._own_failure: _Failure | None = None
        self._is_ending = False
        threading.Thread(target=self._run, name="watchdog", daemon=True).start()

    @contextmanager
    def watching_ranks(self, timeout: float, on_failure: Callable[[], None] | None = None) -> Iterator[None]:
        """A rank that is lost, or silent for `timeout`, ends this process: at once, or soon after `on_failure`."""
        self._watches.append(watch := _Watch(timeout, on_failure))
        try:
            yield
        finally:
            self._watches.remove(watch)

    @contextmanager
    def watching_step(self, timeout: float) -> Iterator[None]:
        """End the job if a step outlasts `timeout`. A GPU can hang while the heartbeats go on."""
        self._steps.append(step := _Watch(timeout, None))
        try:
            yield
        finally:
            self._steps.remove(step)

    def silence(self) -> float:
        """The longest time for which a rank has not been heard."""
        return max((peer.silence for peer in self._peers), default=0)

    def fail(self, error: Exception) -> NoReturn:
        """End the job. If a rank was lost, that caused the error, and the watchdog reports the loss instead."""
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
                if failure := self._receive(key.data):
                    self._end(failure)
                if key.data.closed:
                    selector.unregister(key.fileobj)
            if time.monotonic() >= due:
                due = time.monotonic() + _TICK
                self._broadcast(b"\n")
                self._count_tick()
            if failure := self._find_failure():
                self._end(failure)

    def _receive(self, peer: _Peer) -> _Failure | None:
        data = b""
        with suppress(OSError):
            data = peer.socket.recv(1 << 16)
        peer.silence, peer.closed = 0, not data
        *lines, peer.unread = (peer.unread + data).split(b"\n")
        return next((_Failure(*orjson.loads(line))._replace(relayed=True) for line in lines if line), None)

    def _broadcast(self, line: bytes) -> None:
        for peer in self._peers:
            with suppress(OSError):
                peer.socket.send(line)

    def _count_tick(self) -> None:
        for peer in self._peers:
            peer.silence += _TICK
        for watch in self._watches + self._steps:
            watch.age += _TICK

    def _find_failure(self) -> _Failure | None:
        watches, own = self._watches[:], self._own_failure
        for rank, child in self._children.items():
            if code := child.poll():
                return _Failure(f"rank {rank} ended with code {code}")
        for peer in self._peers:
            needed = any(watch.on_failure or min(watch.age, peer.silence) >= _LAST_MESSAGE_SECONDS for watch in watches)
            if peer.closed and peer.silence and (needed or own):
                return _Failure(f"{self._members[peer.rank].name} has ended")
        for watch in watches:
            silent = [peer.rank for peer in self._peers if not peer.closed and peer.silence > watch.timeout]
            if silent and watch.age > watch.timeout:
                names = ", ".join(self._members[rank].name for rank in silent)
                return _Failure(f"no sign for {watch.timeout:g} s of {names}: frozen, or cut off", silent)
        for step in self._steps[:]:
            if step.age > step.timeout:
                return _Failure(f"a step has not ended in {step.timeout:g} s")
        return None if any(peer.closed for peer in self._peers) else own

    def _end(self, failure: _Failure) -> NoReturn:
        self._is_ending = True
        try:
            if self._rank == 0 or not failure.relayed:
                log.error("ending %s: %s", self._ending, failure.reason)
            self._broadcast(orjson.dumps([failure.reason, failure.frozen]) + b"\n")
            for rank in failure.frozen:  # it would keep its port, its memory and its place in the allocation
                if rank != self._rank and (pid := self._members[rank].pid):
                    with suppress(OSError):
                        os.kill(pid, signal.SIGKILL)
            if callbacks := [watch.on_failure for watch in self._watches[:] if watch.on_failure]:
                for callback in callbacks:
                    callback()
                time.sleep(_LAST_REPLIES_SECONDS)
        finally:
            os._exit(1)
