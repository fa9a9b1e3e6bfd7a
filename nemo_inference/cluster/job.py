"""Brings a job's processes together, once for the life of each."""

import atexit
import logging
import os
import secrets
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from nemo_inference.cluster import network, parent_watchdog
from nemo_inference.cluster.launcher import LauncherEnvironment, assigned, check_size, meeting_point, node_rank
from nemo_inference.cluster.store import JobStore, host_store, open_store
from nemo_inference.cluster.watchdog import Member, Watchdog
from nemo_inference.errors import StartupError
from nemo_inference.host import allowed_cores

log = logging.getLogger(__name__)

_FAREWELL_SECONDS = 10
_ROLL_CALL_SECONDS = 10

_job: "Job | None" = None


class Job:
    def __init__(
        self,
        place: LauncherEnvironment,
        store: dist.Store,
        children: Mapping[int, subprocess.Popen[bytes]],
        patience: float,
    ) -> None:
        self.place, self._store, self._children = place, store, children
        self._farewells: list[Callable[[], None]] = []
        board = JobStore(store, place.rank, place.size)
        self.exchange: Callable[[object], list[Any]]
        self.exchange = partial(board.exchange, patience=patience, others=children.values())
        self._cards = cards = self.exchange(_card(place))
        board.exchange(None, min(patience, _ROLL_CALL_SECONDS))  # a rank's card outlives it
        self.agree({"the world size": place.size})
        mine = cards[place.rank]
        self.neighbours = [rank for rank, card in enumerate(cards) if card["machine"] == mine["machine"]]
        self.core_sharers = sum(not set(mine["cores"]).isdisjoint(cards[rank]["cores"]) for rank in self.neighbours)
        self._leader = self._leader_address()
        members = [
            Member(self.name(rank), card["pid"] if rank in self.neighbours else None) for rank, card in enumerate(cards)
        ]
        try:
            self.watch = Watchdog(place.rank, members, self._connect(patience), children)
        except OSError as error:
            raise StartupError(f"the ranks cannot reach rank 0 at {self._leader}: {error}") from error
        self.exchange = board.exchange  # from here on, the watch decides when waiting has no point

    def name(self, rank: int) -> str:
        return f"rank {rank} on {self._cards[rank]['host']}"

    def share_a_node(self, *ranks: int) -> bool:
        return len({(self._cards[rank]["machine"], self._cards[rank]["node"]) for rank in ranks}) == 1

    def agree(self, facts: Mapping[str, object]) -> None:
        """Every rank brings its own version of the same facts."""
        first, *others = self.exchange(facts)
        for rank, theirs in enumerate(others, 1):
            for fact, value in first.items():
                if theirs.get(fact) != value:
                    raise StartupError(
                        f"the ranks disagree about {fact}: {self.name(0)} has {value}, "
                        f"and {self.name(rank)} has {theirs.get(fact)}"
                    )

    def start_group(self, device: torch.device) -> None:
        """Start torch.distributed, unless the program has."""
        network.choose_interfaces(self._leader)
        if not dist.is_initialized():
            self.exchange(None)  # so that nobody waits inside torch, where a lost rank has no name
            backend, store = "nccl" if device.type == "cuda" else "gloo", dist.PrefixStore("world", self._store)
            dist.init_process_group(backend, store=store, rank=self.place.rank, world_size=self.place.size)

    def at_exit(self, farewell: Callable[[], None]) -> None:
        """After every farewell, the ranks that this process started have a while to finish their own programs."""
        if not self._farewells:
            atexit.register(self._part)
        self._farewells.append(farewell)

    def _part(self) -> None:
        for farewell in self._farewells:
            farewell()
        me, deadline = self.place.rank, time.monotonic() + _FAREWELL_SECONDS
        for rank, child in self._children.items():
            try:
                child.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                log.error("killing rank %d: it has outlived rank %d's program by %d s", rank, me, _FAREWELL_SECONDS)
                child.kill()

    def _leader_address(self) -> str:
        if len(self.neighbours) == self.place.size:
            return network.LOOPBACK
        host, is_away = self._cards[0]["host"], 0 not in self.neighbours
        addresses = map(network.outward_address, [os.environ.get("MASTER_ADDR", host), host] * is_away)
        found = self.exchange(next(filter(None, addresses), None))
        if not any(found):
            raise StartupError(f"the other nodes cannot find rank 0's, {host}; set MASTER_ADDR to its address")
        return str(next(filter(None, found)))

    def _connect(self, patience: float) -> dict[int, socket.socket]:
        """A socket between rank 0 and each other rank. It listens only until they have all come."""
        if self.place.rank:
            port, tokens = self.exchange(None)[0]
            connection = socket.create_connection((self._leader, port), patience)
            connection.sendall(tokens[self.place.rank].encode())
            return {0: connection}
        tokens, sockets = [secrets.token_hex(16) for _ in range(self.place.size)], dict[int, socket.socket]()
        address = self._leader if self._leader == network.LOOPBACK else ""
        with socket.create_server((address, 0), family=network.family(self._leader), backlog=1024) as listener:
            listener.settimeout(patience)
            self.exchange([listener.getsockname()[1], tokens])
            while len(sockets) < self.place.size - 1:
                connection, _ = listener.accept()
                connection.settimeout(min(10, patience))
                with suppress(OSError, ValueError):  # a stranger, such as a port scan
                    sockets[tokens.index(connection.recv(32).decode())] = connection
        return sockets


def join(size: int, layout: str, nodes: int, patience: float) -> Job:
    """Meet the ranks that a launcher or the program has started, or else start them. `layout` is for messages."""
    global _job
    if not (dist.is_initialized() or _job):
        check_size(size, layout, nodes)
    elif (running := _job.place.size if _job else dist.get_world_size()) != size:
        raise StartupError(f"the world size does not match the layout: it is already {running}, and {layout} is {size}")
    _job = _job or _meet(size, nodes, patience)
    return _job


def start_lone_group(on_gpu: bool) -> None:
    """A process group of this process alone. We need none, but a caller's own code may."""
    network.choose_interfaces(network.LOOPBACK)
    dist.init_process_group("nccl" if on_gpu else "gloo", store=dist.HashStore(), rank=0, world_size=1)


def _meet(size: int, nodes: int, patience: float) -> Job:
    place, store, children = assigned(nodes), None, []
    if dist.is_initialized():
        world: Any = dist.group.WORLD
        rank, store = dist.get_rank(), world.get_group_store()
        place = LauncherEnvironment(
            rank, place.local_rank if place else rank, place.node if place else 0, size, False, "the group"
        )
    elif place is None:
        from nemo_inference.cluster.spawn import start_others  # Lightning's import takes seconds

        if nodes == 1:
            store = host_store(network.LOOPBACK, 0)
            os.environ.update(MASTER_ADDR=network.LOOPBACK, MASTER_PORT=str(store.port), NODE_RANK="0")
        elif "NODE_RANK" not in os.environ:
            raise StartupError(
                f"{nodes} nodes need a launcher: srun with a task for each of the {size} ranks, torchrun, "
                "or NODE_RANK, MASTER_ADDR and MASTER_PORT on each node"
            )
        meeting_point(one_host=nodes == 1)
        children = start_others(size, nodes)
        place = LauncherEnvironment(node_rank() * (size // nodes), 0, node_rank(), size, nodes == 1, "the layout")
    elif place.local_rank:
        parent_watchdog.hold()
    try:
        job = Job(place, store or open_store(place, patience), dict(enumerate(children, place.rank + 1)), patience)
    except BaseException:
        for child in children:  # a frozen one would not notice that we have gone
            child.kill()
        raise
    if place.rank:  # rank 0 decides when to stop
        with suppress(ValueError):  # not the main thread
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
    return job


def _card(place: LauncherEnvironment) -> dict[str, object]:
    cores = sorted(allowed_cores())
    return {
        "host": socket.gethostname(),
        "machine": network.machine(),
        "node": place.node,
        "pid": os.getpid(),
        "cores": cores,
    }
