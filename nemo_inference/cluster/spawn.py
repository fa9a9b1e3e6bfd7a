"""Has Lightning run this program's command line again for each of this node's other ranks."""

import logging
import os
import subprocess

from lightning_fabric import Fabric
from lightning_fabric.plugins.environments import LightningEnvironment
from lightning_fabric.strategies import DDPStrategy

from nemo_inference.cluster import launcher, parent_watchdog


class _StartOnly(DDPStrategy):
    def setup_environment(self) -> None:
        """Lightning's rendezvous would listen on every interface, and not say which rank is missing."""


def start_others(ranks: int, nodes: int) -> list[subprocess.Popen[bytes]]:
    logging.getLogger("lightning_fabric").setLevel(logging.WARNING)
    parent_watchdog.announce_parent()
    launcher.forget_rank()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"  # for the new ranks, which find the files in the cache
    strategy, plugins = _StartOnly(), LightningEnvironment()
    fabric = Fabric(accelerator="cpu", strategy=strategy, devices=ranks // nodes, num_nodes=nodes, plugins=plugins)
    fabric.launch()
    observed = getattr(fabric.strategy.launcher, "procs", [])
    children = observed[:]
    observed.clear()  # when one died, Lightning would kill this process before its callers had their errors
    return children
