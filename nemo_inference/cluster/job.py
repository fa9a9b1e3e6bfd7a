"""The rendezvous of a job's processes. Each process joins one job, once."""

import atexit
import logging
import os
import secrets
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from nemo_inference.cluster import network, parent_watchdog
from nemo_inference.cluster.launcher import LauncherEnvironment, assigned, check_size, meeting_point, node_rank
from nemo_inference.cluster.store import JobStore, host_store, open_store
from nemo_inference.cluster.watchdog import Children, Member, Watchdog
from nemo_inference.errors import StartupError
from nemo_inference.host import allowed_cores

log = logging.getLogger(__name__)

_EXIT_GRACE_SECONDS = 10
_LIVENESS_SECONDS = 10
_DESTROY_SECONDS = 5

Store = dist.Store


class MachineShare(NamedTuple):
    """A rank's place on its machine, among the ranks of all replicas."""

    local_rank: int
    ranks: int
    core_sharers: int  # those that may run on its cores, itself included


_job: "Job | None" = None
_replica_share: MachineShare | None = None  # if the job is one replica of a server


class Job:
    """This rank's view of the job. `exchange` is an all-gather of JSON values through the job's store."""

    def __init__(
        self, env: LauncherEnvironment, store: dist.Store, children: Children, timeout: float, ending: str = "the job"
    ) -> None:
        """`ending` is what the log says a failure ends."""
        self.env, self._store, self._children = env, store, children
        self._exit_hooks: list[Callable[[], None]] = []
        job_store = JobStore(store, env.rank, env.size)
        self.exchange: Callable[[object], list[Any]]
        self.exchange = partial(job_store.exchange, timeout=timeout, others=children.values())
        self._details = details = self.exchange(_rank_details(env))
        job_store.exchange(None, min(timeout, _LIVENESS_SECONDS))  # a rank may have ended since it stored its details
        self.agree({"the world size": env.size})
        mine = details[env.rank]
        self.local_ranks = [rank for rank, detail in enumerate(details) if detail["machine"] == mine["machine"]]
        core_sharers = sum(not set(mine["cores"]).isdisjoint(details[rank]["cores"]) for rank in self.local_ranks)
        self.share = MachineShare(env.local_rank, len(self.local_ranks), core_sharers)
        self._leader = self._leader_address()
        pids = {rank: details[rank]["pid"] for rank in self.local_ranks}
        members = [Member(self.name(rank), pids.get(rank)) for rank in range(env.size)]
        try:
            self.watchdog = Watchdog(env.rank, members, self._connect(timeout), children, ending)
        except OSError as error:
            raise StartupError(f"the ranks cannot reach rank 0 at {self._leader}: {error}") from error
        self.exchange = job_store.exchange  # from here on, the watchdog ends a wait for a lost rank

    @property
    def leader(self) -> str:
        """Rank 0's address."""
        return self._leader

    def name(self, rank: int) -> str:
        return f"rank {self.env.first_rank + rank} on {self._details[rank]['host']}"

    def own_address(self) -> str:
        return network.address_towards(self._leader)

    def share_a_node(self, *ranks: int) -> bool:
        return len({(self._details[rank]["machine"], self._details[rank]["node"]) for rank in ranks}) == 1

    def agree(self, facts: Mapping[str, object]) -> None:
        """Raise a `StartupError` unless every rank gives the same `facts`."""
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
            self.exchange(None)  # so that nobody waits inside torch, whose errors do not say which rank is lost
            backend, store = "nccl" if device.type == "cuda" else "gloo", dist.PrefixStore("world", self._store)
            dist.init_process_group(backend, store=store, rank=self.env.rank, world_size=self.env.size)
            if backend == "nccl":
                self.at_exit(_group_destroyer())

    def at_exit(self, hook: Callable[[], None]) -> None:
        """Run `hook` at exit, before earlier ones. The ranks that this process started then have a while to finish."""
        if not self._exit_hooks:
            atexit.register(self._run_exit_hooks)
        self._exit_hooks.append(hook)

    def _run_exit_hooks(self) -> None:
        for hook in reversed(self._exit_hooks):
            hook()
        me, deadline = self.env.rank, time.monotonic() + _EXIT_GRACE_SECONDS
        for rank, child in self._children.items():
            try:
                child.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                log.error("killing rank %d: it has outlived rank %d's program by %d s", rank, me, _EXIT_GRACE_SECONDS)
                child.kill()

    def _leader_address(self) -> str:
        if len(self.local_ranks) == self.env.size:
            return network.LOOPBACK
        host, is_away = self._details[0]["host"], 0 not in self.local_ranks
        addresses = map(network.outward_address, [os.environ.get("MASTER_ADDR", host), host] * is_away)
        found = self.exchange(next(filter(None, addresses), None))
        if not any(found):
            raise StartupError(f"the other nodes cannot find rank 0's, {host}; set MASTER_ADDR to its address")
        return str(next(filter(None, found)))

    def _connect(self, timeout: float) -> dict[int, socket.socket]:
        """The watchdog's sockets, between rank 0 and each other rank. Rank 0 listens only until all have connected."""
        if self.env.rank:
            port, tokens = self.exchange(None)[0]
            connection = socket.create_connection((self._leader, port), timeout)
            connection.sendall(tokens[self.env.rank].encode())
            return {0: connection}
        tokens, sockets = [secrets.token_hex(16) for _ in range(self.env.size)], dict[int, socket.socket]()
        address = self._leader if self._leader == network.LOOPBACK else ""
        with socket.create_server((address, 0), family=network.family(self._leader), backlog=1024) as listener:
            listener.settimeout(timeout)
            self.exchange([listener.getsockname()[1], tokens])
            while len(sockets) < self.env.size - 1:
                connection, _ = listener.accept()
                connection.settimeout(min(10, timeout))
                with suppress(OSError, ValueError):  # not one of our ranks, as in a port scan
                    sockets[tokens.index(connection.recv(32).decode())] = connection
        return sockets


def join(size: int, layout: str, nodes: int, timeout: float) -> Job:
    """Join the ranks that a launcher or the program has started, or else start them. `layout` is for messages."""
    global _job
    if not (dist.is_initialized() or _job):
        check_size(size, layout, nodes)
    elif (running := _job.env.size if _job else dist.get_world_size()) != size:
        raise StartupError(f"the world size does not match the layout: it is already {running}, and {layout} is {size}")
    _job = _job or _rendezvous(size, nodes, timeout)
    return _job


def join_replica(
    env: LauncherEnvironment, size: int, share: MachineShare, store: Store | None, life: int, timeout: float
) -> None:
    """Make this rank's replica, of `size` ranks, the job that `join` finds. `env` is the rank's among all replicas."""
    global _job, _replica_share
    index, _replica_share = env.rank // size, share
    if size > 1:
        assert store
        own = replace(env, rank=env.rank % size, size=size, first_rank=index * size)
        _job = Job(own, dist.PrefixStore(f"replica {index}/{life}", store), {}, timeout, f"replica {index}")


def machine_share(job: Job | None) -> MachineShare | None:
    """None for a rank that is alone."""
    return _replica_share or (job.share if job else None)


def start_lone_group(on_gpu: bool) -> None:
    """A process group of this process alone. We need none, but a caller's own code may."""
    network.choose_interfaces(network.LOOPBACK)
    dist.init_process_group("nccl" if on_gpu else "gloo", store=dist.HashStore(), rank=0, world_size=1)


def _rendezvous(size: int, nodes: int, timeout: float) -> Job:
    env, store, children = assigned(nodes), None, []
    if dist.is_initialized():
        world: Any = dist.group.WORLD
        rank, store = dist.get_rank(), world.get_group_store()
        local_rank, node = (env.local_rank, env.node) if env else (rank, 0)
        env = LauncherEnvironment(rank, local_rank, node, size, False, "the group")
    elif env is None:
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
        env = LauncherEnvironment(node_rank() * (size // nodes), 0, node_rank(), size, nodes == 1, "the layout")
    elif env.local_rank:
        parent_watchdog.start()
    try:
        job = Job(env, store or open_store(env, timeout), dict(enumerate(children, env.rank + 1)), timeout)
    except BaseException:
        for child in children:  # a frozen one would not notice that we have gone
            child.kill()
        raise
    if env.rank:  # rank 0 decides when to stop
        with suppress(ValueError):  # not the main thread
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
    return job


def _group_destroyer() -> Callable[[], None]:
    """NCCL wants its groups destroyed before exit, but may then wait for ever for a rank that has gone. So a
    thread does it, with a time limit. It starts now, because Python 3.12 starts no thread at exit."""
    is_exiting = threading.Event()

    def destroy() -> None:
        is_exiting.wait()
        if dist.is_initialized():
            dist.destroy_process_group()

    def hook() -> None:
        is_exiting.set()
        thread.join(_DESTROY_SECONDS)

    (thread := threading.Thread(target=destroy, name="group-destroyer", daemon=True)).start()
    return hook


def _rank_details(env: LauncherEnvironment) -> dict[str, object]:
    host, cores = socket.gethostname(), sorted(allowed_cores())
    return {"host": host, "machine": network.machine(), "node": env.node, "pid": os.getpid(), "cores": cores}
