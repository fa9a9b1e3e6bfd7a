"""The coordinator's record of the workers and replicas: it starts them, and finds those that are dead or frozen."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec

from nemo_inference.cluster import launcher
from nemo_inference.cluster.channel import Channel, listen
from nemo_inference.cluster.forker import Forker
from nemo_inference.cluster.network import LOOPBACK
from nemo_inference.cluster.store import host_for_launcher, host_store
from nemo_inference.engine.counts import Counts
from nemo_inference.engine.replica_link import TICK_SECONDS
from nemo_inference.errors import EngineStoppedError, StartupError
from nemo_inference.scaleout.peer import Handlers, Peer
from nemo_inference.scaleout.plan import Address, ForkRequest, ServerPlan

log = logging.getLogger(__name__)

_COUNTS_SECONDS = 2


@dataclass(eq=False)
class JobMember:
    """One life of a worker or a replica."""

    is_worker: bool
    index: int
    life: int
    processes: set[str] = field(default_factory=set)  # those that we started, while they live
    peer: Peer | None = None
    serves: bool = False
    loss: str | None = None  # why it is gone
    address: Address | None = None  # of a replica
    counts: Counts = field(default_factory=Counts)  # its last
    age: float = 0

    def __str__(self) -> str:
        return f"{'HTTP worker' if self.is_worker else 'replica'} {self.index}"


class Members:
    def __init__(
        self, plan: ServerPlan, forker: Forker, handlers: Handlers, on_loss: Callable[[JobMember], None]
    ) -> None:
        self._plan, self._forker, self._handlers, self._on_loss = plan, forker, handlers, on_loss
        self._changed = threading.Condition()
        self._members: dict[tuple[bool, int], JobMember] = {}
        self._counts_of_the_lost = Counts()
        self.on_tick: Callable[[], None] = lambda: None
        self.is_stopping = False  # so members may leave
        env, timeout = launcher.assigned(), plan.settings.join_timeout
        self.starts_ranks = env is None or env.size == 1
        if env and not self.starts_ranks:
            self._store = host_for_launcher(env)
        else:
            self._store = host_store(LOOPBACK, 0) if plan.of_one_replica.layout.size > 1 else None
        self._join_timeout = timeout
        self._port = listen(LOOPBACK if self.starts_ranks or (env and env.one_host) else "", plan.token, self._serve)
        threading.Thread(target=self._tick, name="ticks", daemon=True).start()

    def start(self, is_worker: bool, index: int) -> JobMember:
        """Under a launcher, rank 0 is the only rank that we start."""
        with self._changed:
            before = self._members.get((is_worker, index))
            self._members[is_worker, index] = member = JobMember(is_worker, index, before.life + 1 if before else 0)
            numbers = [index] if is_worker else self._plan.settings.layout.replica(index)
            for number in numbers if is_worker or self.starts_ranks else {0}.intersection(numbers):
                member.processes.add(name := f"nemo-{'worker' if is_worker else 'rank'}-{number}")
                store_port = self._store.port if self._store and self.starts_ranks else 0
                request = ForkRequest(is_worker, number, member.life, self._port, store_port)
                self._forker.start(name, tuple(request), partial(self._note_exit, member, name))
        return member

    def admit(self, member: JobMember) -> None:
        """From now on it serves, and `on_loss` finds it so."""
        with self._changed:
            if member.loss:
                raise StartupError(f"{member} could not start: {member.loss}; its log has the cause")
            member.serves = True

    def serving(self, is_worker: bool) -> list[JobMember]:
        with self._changed:
            return [it for it in self._members.values() if it.is_worker == is_worker and it.serves and not it.loss]

    def ask(self, member: JobMember, name: str, *arguments: object) -> Future[Any]:
        """It waits for the member to connect, and raises an `EngineStoppedError` if that never does."""
        with self._changed:
            self._changed.wait_for(lambda: member.peer or member.loss)
        if not member.peer:
            raise EngineStoppedError(f"{member} has ended")
        return member.peer.ask(name, *arguments)

    def tell(self, is_worker: bool, name: str, *arguments: object) -> None:
        for member in self.serving(is_worker):
            assert member.peer
            member.peer.tell(name, *arguments)

    def await_exit(self, members: list[JobMember], seconds: float | None = None) -> None:
        with self._changed:
            self._changed.wait_for(lambda: all(it.loss and not it.processes for it in members), seconds)

    def lose(self, member: JobMember, reason: str) -> None:
        """It is killed, if we can, since it might hold its memory and connections for ever."""
        with self._changed:
            if member.loss:
                return
            member.loss = reason
            self._counts_of_the_lost += member.counts.totals()
            for name in member.processes if not self.is_stopping else ():
                self._forker.kill(name)
            self._changed.notify_all()
        if member.peer:
            member.peer.channel.close()
        self._on_loss(member)

    def counts(self) -> Counts:
        """A member that does not answer is counted as it last was."""
        members = self.serving(True) + self.serving(False)
        asked = {it: it.peer.ask("counts") for it in members if it.peer and it.peer.silence < _COUNTS_SECONDS}
        wait(asked.values(), _COUNTS_SECONDS)
        with self._changed:
            for member, answer in asked.items():
                if answer.done() and not answer.exception():
                    member.counts = msgspec.convert(answer.result(), Counts)
            return sum((it.counts for it in members if not it.loss), self._counts_of_the_lost)

    def _note_exit(self, member: JobMember, name: str, code: int) -> None:
        with self._changed:
            member.processes.remove(name)
            self._changed.notify_all()
        self.lose(member, f"{name.removeprefix('nemo-').replace('-', ' ')} ended with code {code}")

    def _serve(self, channel: Channel) -> None:
        known: list[JobMember] = []

        def greet(is_worker: bool, index: int, life: int) -> None:
            with self._changed:
                self._changed.wait_for(lambda: (is_worker, index) in self._members, self._join_timeout)
                member = self._members.get((is_worker, index))
                if not member or member.life != life or member.peer or member.loss:
                    return channel.close()
                member.peer = peer
                known.append(member)
                return self._changed.notify_all()

        try:
            (peer := Peer(channel, {**self._handlers, "hello": greet})).serve()
        finally:
            for member in known:
                with self._changed:  # its exit code says more, and it may be about to say why
                    self._changed.wait_for(lambda it=member: it.loss or not it.processes, 1)  # type: ignore[misc]
                self.lose(member, "its connection has closed")

    def _tick(self) -> None:
        while True:
            time.sleep(TICK_SECONDS)
            self.on_tick()
            for member in [it for it in list(self._members.values()) if not it.loss]:
                member.age += TICK_SECONDS
                if member.peer:
                    member.peer.tick()
                timeout = self._plan.settings.rank_timeout if member.serves else self._join_timeout
                if member.peer and member.peer.silence > timeout:
                    self.lose(member, f"no sign of it for {timeout:g} s: frozen, or cut off")
                elif not member.peer and member.age > timeout + 10:  # the ranks' own message says more
                    self.lose(member, f"it never arrived in {timeout:g} s")
