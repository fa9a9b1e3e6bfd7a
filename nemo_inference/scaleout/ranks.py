"""Takes a rank to its place in its replica. Each replica is a job of its own, so that it can end alone."""

import signal

from nemo_inference import __version__
from nemo_inference.cluster import job as jobs
from nemo_inference.cluster import launcher, network
from nemo_inference.cluster.launcher import LauncherEnvironment
from nemo_inference.cluster.store import join_store, open_store
from nemo_inference.frontend.logs import log_only_errors
from nemo_inference.frontend.model import LoadedModel
from nemo_inference.scaleout.plan import ForkRequest, ServerPlan
from nemo_inference.scaleout.replica import ReplicaServer


def run_launched(plan: ServerPlan, coordinator_port: int = 0) -> None:
    """A launcher's rank. All meet once, and rank 0, which the coordinator has forked, tells them where that is."""
    env, settings = launcher.assigned(), plan.settings
    assert env
    for number in signal.SIGINT, signal.SIGTERM:  # the coordinator decides when to stop
        signal.signal(number, signal.SIG_IGN)
    store = open_store(env, settings.join_timeout, may_host=False)
    world = jobs.Job(env, store, {}, settings.join_timeout)
    with world.watchdog.watching_ranks(settings.join_timeout):
        world.agree({"the version of nemo-inference": __version__, "the layout": str(settings.layout)})
        port, token = world.exchange([coordinator_port, plan.token])[0]
    _run(plan, env, world.share, store, 0, (world.leader, port), token)


def run_own(plan: ServerPlan, request: ForkRequest) -> None:
    """A rank that the coordinator has started."""
    size, rank = plan.settings.layout.size, request.number
    env = LauncherEnvironment(rank, rank, 0, size, True, "the layout")
    store = join_store(network.LOOPBACK, request.store_port, plan.settings.join_timeout) if request.store_port else None
    coordinator = network.LOOPBACK, request.coordinator_port
    _run(plan, env, jobs.MachineShare(rank, size, size), store, request.life, coordinator, plan.token)


def _run(
    plan: ServerPlan,
    env: LauncherEnvironment,
    share: jobs.MachineShare,
    store: jobs.Store | None,
    life: int,
    coordinator: tuple[str, int],
    token: str,
) -> None:
    size = plan.of_one_replica.layout.size
    index, rank = divmod(env.rank, size)
    if env.rank or life:
        log_only_errors()
    server = None if rank else ReplicaServer(plan, index, life, coordinator, token)
    jobs.join_replica(env, size, share, store, life, plan.settings.join_timeout)
    server.run() if server else LoadedModel(plan.of_one_replica).runner.follow()
