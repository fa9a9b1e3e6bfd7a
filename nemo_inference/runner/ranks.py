"""Starts the ranks, and carries rank 0's steps to the others as integer tensors."""

import logging
import os
import signal
import socket
import subprocess
import threading
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_inference.errors import StartupError
from nemo_inference.runner import lifeline

log = logging.getLogger(__name__)

_FOREVER = timedelta(days=3650)  # how long a rank may wait for the next step
_STOP = 0


class Ranks:
    """With several ranks, Lightning runs this program's command line again for each of the others."""

    def __init__(self, size: int, on_gpu: bool) -> None:
        self.rank, self.size = 0, size
        self.device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
        self._children: list[subprocess.Popen[bytes]] = []
        if size > 1:
            self._launch(size, on_gpu)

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

    def _launch(self, size: int, on_gpu: bool) -> None:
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
            for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                os.environ.setdefault(variable, socket.if_indextoname(1))
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"  # for the new ranks, which find the files in the cache
        fabric = Fabric(
            accelerator="cuda" if on_gpu else "cpu", strategy="ddp", devices=size, plugins=LightningEnvironment()
        )
        fabric.launch()
        self.rank, self.device = fabric.global_rank, fabric.device
        self._children = getattr(fabric.strategy.launcher, "procs", [])
        self._control = dist.new_group(backend="gloo", timeout=_FOREVER)
        if self.rank:  # rank 0 decides when to stop, and if it dies the closed socket ends this rank
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            signal.signal(signal.SIGTERM, signal.SIG_IGN)


def _loopback_store() -> dist.TCPStore:
    """Torch's rendezvous would listen on every interface. It shares a store that already has its port."""
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    os.environ.update(MASTER_ADDR=host, MASTER_PORT=str(port))
    return dist.TCPStore(
        host, port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener.detach()
    )
