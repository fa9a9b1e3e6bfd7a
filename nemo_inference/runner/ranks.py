"""The ranks of one model: this rank's coordinates and device, and its links to the others."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from nemo_inference.cluster import shared
from nemo_inference.cluster.job import Job, MachineShare, join, machine_share
from nemo_inference.cluster.links import Arrays, GlooLink, Link, SharedLink
from nemo_inference.errors import FatalError, StartupError
from nemo_inference.host import usable_cores
from nemo_inference.parallel import Layout
from nemo_inference.settings import Settings

log = logging.getLogger(__name__)

_STEPS, _OUTPUTS, _HIDDEN_STATES, _ALL_REDUCE = range(4)  # what a link or a piece of shared memory is for


class Ranks:
    """Rank 0 has a link to every rank, and one from it. Each stage has a link to the next."""

    from_stage: Link
    to_stage: Link

    def __init__(self, settings: Settings, on_gpu: bool) -> None:
        self.layout, self.size = settings.layout, settings.layout.size
        job = join(self.size, str(self.layout), settings.nodes, settings.join_timeout) if self.size > 1 else None
        self._job, self._settings = job, settings
        self.rank = job.env.rank if job else 0
        self.coordinates = self.layout.coordinates(self.rank)
        self.on_this_machine = share.ranks if (share := machine_share(job)) else 1
        self.threads = settings.threads or max(1, usable_cores() // (share.core_sharers if share else 1))
        self.device = _gpu(share) if on_gpu else torch.device("cpu")
        self.bind_thread()
        self.host = job.own_address() if job else None  # at which the other ranks reach this one
        self.has_nccl = False
        self.communicator: Any = None
        self.to_rank: dict[int, Link] = {}
        self.from_rank: dict[int, Link] = {}

    def connect(self, facts: Mapping[str, object]) -> None:
        """Go on only if every rank has the same `facts`."""
        if not (job := self._job):
            return
        job.agree(facts)
        job.start_group(self.device)
        self.has_nccl = self.device.type == "cuda" and "nccl" in dist.get_backend()
        if self.has_nccl:
            _check_gpus(job, self.device, self.layout)
        self._link(job)

    def bind_thread(self) -> None:
        """The current GPU is a property of each thread."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def barrier(self) -> None:
        self.minimum(0)

    def minimum(self, value: int) -> int:
        return int(min(self.exchange(value)))

    def exchange(self, value: object) -> list[Any]:
        """Every rank's JSON value."""
        return self._job.exchange(value) if self._job else [value]

    def silence(self) -> float:
        """The longest time for which another rank has not been heard."""
        return self._job.watchdog.silence() if self._job else 0

    def waiting(self) -> AbstractContextManager[None]:
        """Watch the ranks while they load or run their own code, which may keep them silent for long."""
        return self._job.watchdog.watching_ranks(self._settings.join_timeout) if self._job else nullcontext()

    def working(self, on_failure: Callable[[], None] | None = None) -> AbstractContextManager[None]:
        """Watch the ranks while they serve or generate."""
        timeout = self._settings.rank_timeout
        return self._job.watchdog.watching_ranks(timeout, on_failure) if self._job else nullcontext()

    @contextmanager
    def step(self) -> Iterator[None]:
        """Around a step. An error is fatal with several ranks, which it leaves out of step, and so is a CUDA error."""
        try:
            with self._job.watchdog.watching_step(self._settings.step_timeout) if self._job else nullcontext():
                yield
        except Exception as error:
            if self._job:
                self._job.watchdog.fail(error)
            if isinstance(error, torch.AcceleratorError):
                raise FatalError(f"this rank cannot go on: {error}") from error
            if isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
                raise MemoryError(str(error)) from error
            raise

    def send(self, message: Arrays) -> None:
        """To every other rank. No step may be in flight."""
        for link in self.to_rank.values():
            link.send(message)
        for link in self.to_rank.values():
            link.flush()

    def send_stop(self) -> None:
        with self.waiting(), suppress(RuntimeError):  # the others may have been ended first
            self.send({})

    def receive(self) -> Arrays:
        """Rank 0's next message, which is empty when it is time to stop."""
        try:
            return self.from_rank[0].receive()
        except RuntimeError as error:  # gloo's error would name only an address
            raise FatalError("rank 0 has ended") from error

    def dismiss_at_exit(self) -> None:
        """When this process exits, send the stop message, so that no other rank goes on waiting for a step."""

        def dismiss() -> None:
            with suppress(RuntimeError):
                for link in self.to_rank.values():
                    link.send({})  # they may never listen

        if self._job:
            self._job.at_exit(dismiss)

    def _link(self, job: Job) -> None:
        layout, native, me = self.layout, shared.native_module(), self.rank
        pairs = [(_STEPS, 0, rank) for rank in range(1, self.size)]
        pairs += [(_OUTPUTS, rank, 0) for rank in range(1, self.size)]
        if not self.has_nccl:
            later_stages = [rank for rank in range(self.size) if layout.coordinates(rank).stage]
            pairs += [(_HIDDEN_STATES, rank - layout.tensor, rank) for rank in later_stages]
        wanted: dict[tuple[int, ...], tuple[Any, int]] = {}
        if all(job.exchange(native is not None)):
            wanted = {pair: (pair[1:], native.RING_BYTES) for pair in pairs}
            for first in range(0, self.size, layout.tensor) if layout.tensor > 1 and self.device.type == "cpu" else ():
                ranks = range(first, first + layout.tensor)
                wanted[_ALL_REDUCE, first] = ranks, len(ranks) * native.RANK_BUFFER_BYTES
        memory, group = shared.share(job, wanted), None
        if any(pair not in memory for pair in pairs):
            group = dist.new_group(backend="gloo", timeout=timedelta(seconds=self._settings.join_timeout))
        if (buffers := memory.get((_ALL_REDUCE, me - self.coordinates.tp_rank))) is not None:
            self.communicator = native.ShmCommunicator(buffers, self.coordinates.tp_rank, layout.tensor)
        for kind, source, target in (pair for pair in pairs if me in pair[1:]):
            ring, peer = memory.get((kind, source, target)), source + target - me
            link = GlooLink(group, peer, kind, layout.pipeline + 3) if ring is None else SharedLink(native.Ring(ring))
            if kind == _HIDDEN_STATES:
                setattr(self, "to_stage" if me == source else "from_stage", link)
            else:
                (self.to_rank if me == source else self.from_rank)[peer] = link
        log.info("%s: %d of %d links are in shared memory", layout, len(memory.keys() & pairs), len(pairs))


def _gpu(share: MachineShare | None) -> torch.device:
    """By local rank, unless the launcher has given each rank a view of its own GPU alone."""
    if share:
        return torch.device("cuda", share.local_rank % torch.cuda.device_count())
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", dist.get_rank())) if dist.is_initialized() else 0)


def _check_gpus(job: Job, device: torch.device, layout: Layout) -> None:
    properties: Any = torch.cuda.get_device_properties(device)
    gpus = job.exchange(str(properties.uuid))
    for rank, gpu in enumerate(gpus):
        if (first := gpus.index(gpu)) != rank:
            raise StartupError(f"{job.name(first)} and {job.name(rank)} have the same GPU; each needs its own")
    if layout.data < layout.size and torch.cuda.device_count() < len(job.local_ranks):
        log.warning(
            "this rank cannot see its neighbours' GPUs, as under srun --gpus-per-task or --gpu-bind, so NCCL may be "
            "slow or fail with 'invalid device ordinal'; ask for --gpus-per-node instead"
        )
