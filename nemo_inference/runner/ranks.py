"""Starts the ranks, and carries rank 0's steps to the others as integer tensors."""

import logging
import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_inference.errors import StartupError
from nemo_inference.runner import lifeline

log = logging.getLogger(__name__)

_FOREVER = timedelta(days=3650)  # how long a rank may wait for the next step
_FAREWELL_SECONDS = 10
_STOP = 0


class Ranks:
    """With several ranks, Lightning runs this program's command line again for each of the others.
    Ranks that are running already, such as a `Trainer`'s, are joined instead."""

    def __init__(self, size: int, on_gpu: bool) -> None:
        self.rank, self.size = 0, size
        self._children: list[subprocess.Popen[bytes]] = []
        if size > 1 and not dist.is_initialized():
            self._launch(size, on_gpu)
        local_rank = int(os.environ.get("LOCAL_RANK", dist.get_rank())) if dist.is_initialized() else 0
        self.device = torch.device("cuda", local_rank) if on_gpu else torch.device("cpu")
        self.bind_thread()
        if size > 1:
            self._join()

    def watch(self, on_loss: Callable[[], None]) -> None:
        """Call back as soon as a rank that we started dies, even with no step running."""

        def wait(rank: int, child: subprocess.Popen[bytes]) -> None:
            if code := child.wait():
                log.error("rank %d ended with code %d", rank, code)
                on_loss()

        for rank, child in enumerate(self._children, 1):
            threading.Thread(target=wait, args=(rank, child), name=f"rank-{rank}", daemon=True).start()

    def bind_thread(self) -> None:
        """The current GPU is a property of each thread."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def minimum(self, value: int) -> int:
        least = torch.tensor([value])
        if self.size > 1:
            dist.all_reduce(least, dist.ReduceOp.MIN, self._control)
        return int(least)

    def send(self, message: Tensor) -> None:
        if self.size > 1:
            dist.broadcast(torch.tensor([len(message)]), 0, self._control)
            dist.broadcast(message, 0, self._control)

    def send_stop(self) -> None:
        if self.size > 1:
            dist.broadcast(torch.tensor([_STOP]), 0, self._control)

    def receive(self) -> Tensor | None:
        """The next message, or None when it is time to stop."""
        dist.broadcast(length := torch.tensor([_STOP]), 0, self._control)
        if length == _STOP:
            return None
        dist.broadcast(message := torch.empty(int(length), dtype=torch.int32), 0, self._control)
        return message

    def dismiss(self) -> None:
        """For when rank 0's program ends before those of the ranks that it started. They may finish their
        own work, and if they wait for ours they are told to stop."""
        if self._children and dist.is_initialized():
            dist.broadcast(torch.tensor([_STOP]), 0, self._control, async_op=True)  # they may never listen
        deadline = time.monotonic() + _FAREWELL_SECONDS
        for child in self._children:
            try:
                child.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                child.kill()

    def _join(self) -> None:
        if (world := dist.get_world_size()) != self.size:
            raise StartupError(f"torch.distributed is running with {world} ranks, and the model needs {self.size}")
        self.rank = dist.get_rank()
        self._control = dist.new_group(backend="gloo", timeout=_FOREVER)
        if self.rank:  # rank 0 decides when to stop, and if it dies the closed socket ends this rank
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            signal.signal(signal.SIGTERM, signal.SIG_IGN)

    def _launch(self, size: int, on_gpu: bool) -> None:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            lifeline.hold()
        if "LOCAL_RANK" not in os.environ:
            lifeline.offer()
        elif (world := os.environ.get("WORLD_SIZE")) != str(size):  # Lightning would wait for ranks that never come
            raise StartupError(
                f"LOCAL_RANK is set, so something else starts the ranks, but WORLD_SIZE is {world} and not {size}; "
                "unset LOCAL_RANK, or start that many"
            )
        # Imported here, because it takes seconds that one rank need not spend.
        from lightning_fabric import Fabric
        from lightning_fabric.plugins.environments import LightningEnvironment

        logging.getLogger("lightning_fabric").setLevel(logging.WARNING)
        if "MASTER_ADDR" not in os.environ:  # nobody else started us, so all the ranks are on this host
            self._store = _loopback_store()
            _keep_to_loopback()
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"  # for the new ranks, which find the files in the cache
        fabric = Fabric(
            accelerator="cuda" if on_gpu else "cpu", strategy="ddp", devices=size, plugins=LightningEnvironment()
        )
        fabric.launch()
        self._children = getattr(fabric.strategy.launcher, "procs", [])


def start_lone_group(on_gpu: bool) -> None:
    """A process group of this process alone. We need none, but a caller's own code may."""
    _keep_to_loopback()
    dist.init_process_group("nccl" if on_gpu else "gloo", store=dist.HashStore(), rank=0, world_size=1)


def _keep_to_loopback() -> None:
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, socket.if_indextoname(1))


def _loopback_store() -> dist.TCPStore:
    """Torch's rendezvous would listen on every interface. It shares a store that already has its port."""
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    os.environ.update(MASTER_ADDR=host, MASTER_PORT=str(port))
    return dist.TCPStore(
        host, port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener.detach()
    )
