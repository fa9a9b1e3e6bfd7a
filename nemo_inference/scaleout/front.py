"""What an HTTP worker and the coordinator both have: a front end, whose engine is its links to the replicas."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import torch

from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.cluster.channel import Channel, connect
from nemo_inference.description import Description
from nemo_inference.engine.buffer import BatchBuffer
from nemo_inference.engine.loads import LoadTable
from nemo_inference.engine.loop import Engine
from nemo_inference.engine.replica_link import ReplicaLink
from nemo_inference.frontend.frontend import Frontend
from nemo_inference.frontend.model import build_frontend
from nemo_inference.frontend.sampling_defaults import read_defaults
from nemo_inference.scaleout.plan import Address, ServerPlan

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.2


class LinkedEngine(Engine):
    """It has two threads for each replica: one receives its outputs, and one sends it work after the wait window."""

    def __init__(self, plan: ServerPlan, loads: LoadTable) -> None:
        settings, self._token = plan.settings, plan.token
        sizes = settings.max_batch_size, settings.max_queue, settings.batch_wait_ms / 1000, settings.data_parallel
        super().__init__(BatchBuffer(*sizes, loads), [])
        self._links = [ReplicaLink(self.buffer, replica) for replica in range(settings.data_parallel)]
        self._changed = threading.Condition()
        self._addresses: Sequence[Address | None] = [None] * len(self._links)
        self._channels: dict[int, tuple[Address, Channel]] = {}
        for replica in range(len(self._links)):
            for name, work in ("outputs", self._receive), ("work", self._send):
                threading.Thread(target=self._run_link, args=[work, replica], name=name, daemon=True).start()

    def set_replicas(self, addresses: Sequence[Address | None]) -> None:
        """Where each replica that serves is listening."""
        with self._changed:
            self._addresses = [address and (address[0], address[1]) for address in addresses]
            for replica, (address, channel) in self._channels.items():
                if address != self._addresses[replica]:
                    channel.close()
            self._changed.notify_all()

    def await_links(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: len(self._channels) == sum(map(bool, self._addresses)), seconds)

    def tick(self) -> None:
        for link in self._links:
            link.tick()

    def _run_link(self, work: Callable[[int], None], replica: int) -> None:
        try:
            work(replica)
        except BaseException:
            self.fail()
            log.exception("the link to replica %d cannot go on", replica)

    def _send(self, replica: int) -> None:
        while self.buffer.await_work(replica):
            self._links[replica].send_work()

    def _receive(self, replica: int) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._addresses[replica])
                address = self._addresses[replica]
            assert address
            with suppress(OSError):
                self._follow(replica, address, connect(*address, self._token))
            time.sleep(_RETRY_SECONDS)

    def _follow(self, replica: int, address: Address, channel: Channel) -> None:
        link = self._links[replica]
        with self._changed:
            self._channels[replica] = address, channel
            link.connect(channel.send) if address == self._addresses[replica] else channel.close()
            self._changed.notify_all()
        for message in channel.messages():
            link.receive(message)
        with self._changed:
            del self._channels[replica]
        link.lose()


def linked_frontend(
    plan: ServerPlan, checkpoint: Checkpoint, engine: Engine, description: Description, longest_prompt: int, column: int
) -> Frontend:
    if checkpoint.vision and description.device == "cuda":  # each front end has a tower, so they are spread out
        torch.cuda.set_device(column % torch.cuda.device_count())
    settings = replace(plan.settings, tensor_parallel=1, pipeline_parallel=1, data_parallel=1, expert_parallel=False)
    defaults = read_defaults(checkpoint.generation_config, True) if settings.generation_config else {}
    return build_frontend(settings, checkpoint, engine, description, longest_prompt, defaults)
