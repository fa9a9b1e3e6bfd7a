"""This process's rank and world size, from its launcher's variables. No torch, so that it can be read early."""

import os
from dataclasses import dataclass

from nemo_inference.errors import StartupError


@dataclass(frozen=True)
class LauncherEnvironment:
    rank: int
    local_rank: int
    node: int
    size: int
    one_host: bool
    source: str  # where the size came from, for messages
    first_rank: int = 0  # of the launcher's, if this is one replica's job


def assigned(nodes: int = 1) -> LauncherEnvironment | None:
    """None if this process has to start its node's other ranks itself. Ranks that Lightning started need `nodes`."""
    if "LOCAL_RANK" in os.environ and not _copied_from_slurm():  # first, because srun may have started torchrun
        size, local, node = _number("WORLD_SIZE", 1), _number("LOCAL_RANK"), node_rank()
        if "RANK" not in os.environ:
            return LauncherEnvironment(node * (size // nodes) + local, local, node, size, nodes == 1, "WORLD_SIZE")
        one_host = _number("LOCAL_WORLD_SIZE") == size
        return LauncherEnvironment(_number("RANK"), local, node, size, one_host, "WORLD_SIZE")
    if (size := _number("SLURM_STEP_NUM_TASKS")) > 1:  # a batch script's own shell is in no step
        rank, local, node, hosts = (_number(f"SLURM_{it}") for it in ("PROCID", "LOCALID", "NODEID", "STEP_NUM_NODES"))
        return LauncherEnvironment(rank, local, node, size, hosts == 1, "srun's number of tasks")
    return None


def node_rank() -> int:
    return _number("GROUP_RANK", _number("NODE_RANK"))


def leads(nodes: int = 1) -> bool:
    """Whether this process is rank 0, if it is a rank at all."""
    if env := assigned():
        return env.rank == 0
    return nodes == 1 or node_rank() == 0


def check_size(size: int, layout: str, nodes: int = 1) -> None:
    """`layout` says in words what asks for `size` ranks."""
    if (env := assigned(nodes)) is None:
        return
    if env.size != size:
        raise StartupError(
            f"the world size does not match the layout: {env.source} is {env.size}, and {layout} is {size}"
        )
    if not 0 <= env.rank < env.size:
        raise StartupError(f"this is rank {env.rank}, but {env.source} is {env.size}")


def meeting_point(one_host: bool) -> tuple[str, int]:
    """Where the job's store listens."""
    host, port = os.environ.get("MASTER_ADDR"), _number("MASTER_PORT")
    if nodes := os.environ.get("SLURM_STEP_NODELIST"):
        port = port or 15000 + (_number("SLURM_JOB_ID") * 61 + _number("SLURM_STEP_ID")) % 10000
        if not host and not one_host:
            from lightning_fabric.plugins.environments import SLURMEnvironment

            host = SLURMEnvironment.resolve_root_node_address(nodes)
    if one_host:
        host = "127.0.0.1"
    if not host or not 0 < port < 65536:
        raise StartupError(
            "the ranks cannot meet: set MASTER_ADDR and MASTER_PORT, or start them with torchrun or srun"
        )
    return host, port


def _copied_from_slurm() -> bool:
    """As by enroot's hook for PyTorch's containers, or a site's wrapper script. SLURM's own variables say more."""
    if "SLURM_PROCID" not in os.environ or "GROUP_RANK" in os.environ:  # torchrun sets the latter
        return False
    slurm = _number("SLURM_PROCID"), _number("SLURM_LOCALID"), _number("SLURM_STEP_NUM_TASKS", 1)
    return slurm == (_number("RANK", -1), _number("LOCAL_RANK"), _number("WORLD_SIZE", 1))


def forget_rank() -> None:
    """Before this process starts ranks. A container may have set these, and Lightning would take them for its own."""
    for name in "RANK", "LOCAL_RANK", "GROUP_RANK":
        os.environ.pop(name, None)


def _number(name: str, default: int = 0) -> int:
    try:
        return int(os.environ.get(name, default))
    except ValueError:
        raise StartupError(f"{name} must be a whole number, and is {os.environ[name]!r}") from None
