"""Where each process of a server with several replicas or HTTP workers begins. It imports torch only when it must."""

import os
from contextlib import closing
from functools import partial
from typing import Any

from nemo_inference.cluster import launcher
from nemo_inference.cluster.forker import Forker
from nemo_inference.engine.loads import LoadTable
from nemo_inference.frontend.startup import one_line_errors, quick_start
from nemo_inference.jobs.folder import StateFolder
from nemo_inference.scaleout.plan import ForkRequest, ServerPlan
from nemo_inference.server.listener import Listener

_NVIDIA_DEVICES = "/dev/nvidiactl", "/dev/dxg"


def lead(plan: ServerPlan, listener: Listener, folder: StateFolder, listens_while_loading: bool) -> None:
    """Rank 0's command becomes the coordinator, and forks rank 0 itself, which can then be lost like any other."""
    loads = LoadTable(plan.settings.data_parallel, plan.http_workers + 1)
    # A library may start CUDA's driver, which no fork survives. And the port must not wait for the imports.
    if not (listens_while_loading or any(map(os.path.exists, _NVIDIA_DEVICES))):
        with quick_start():
            from nemo_inference.model import megatron_core  # noqa: F401
            from nemo_inference.scaleout import coordinator, ranks, worker  # noqa: F401
    with closing(Forker(partial(_run_forked, plan, loads, listener, os.getpid()))) as forker:
        if listens_while_loading:  # only now, since it takes a thread
            listener.listen_while_loading()
        with quick_start():
            from nemo_inference.scaleout import coordinator
        coordinator.coordinate(plan, loads, forker, listener, folder)


def follow(plan: ServerPlan) -> None:
    """Any other rank of a launcher's."""
    with quick_start():
        from nemo_inference.scaleout import ranks
    ranks.run_launched(plan)


def _run_forked(plan: ServerPlan, loads: LoadTable, listener: Listener, coordinator_pid: int, fields: Any) -> None:
    request = ForkRequest(*fields)
    with quick_start():
        from nemo_inference.scaleout import ranks, worker
    with one_line_errors():
        if request.is_worker:
            worker.HttpWorker(plan, request, loads, listener).run(coordinator_pid)
            return
        listener.close()
        if (env := launcher.assigned()) and env.size > 1:
            ranks.run_launched(plan, request.coordinator_port)
        else:
            ranks.run_own(plan, request)
