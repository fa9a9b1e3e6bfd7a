"""Jobs of real ranks, with a launcher's variables. They are forked from a process that has done the slow imports."""

import atexit
import multiprocessing
import os
import pkgutil
import re
import runpy
import socket
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from nemo_inference.cluster import watchdog
from tests.support.servers import PATIENCE, ServerClient, until

SERVE, SCRIPT = "nemo_inference.cli.main:main", "nemo_inference.compat.megatron_gpt_eval:main"
AS_MODULE, HURRIED = f"{__name__}:_run_as_module", f"{__name__}:_serve_hurried"
SMALL = ["--port", 0, "--kernels", "cpu", "--threads", 1, "--max-batch-size", 12, "--max-queue", 16]

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload([__name__, "nemo_inference.runner.loading", "nemo_inference.compat.script_run"])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def as_torchrun(size, nodes=1):
    """Each rank's variables. Ranks of different nodes share no memory, though they are on one machine."""
    each = size // nodes
    common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    return [common | {"RANK": rank, "LOCAL_RANK": rank % each, "GROUP_RANK": rank // each} for rank in range(size)]


def as_srun(size, nodes=1):
    each = size // nodes
    common = {"STEP_NUM_TASKS": size, "NTASKS": size, "STEP_NUM_NODES": 1, "STEP_NODELIST": "node[01-02]", "JOB_ID": 7}
    places = [common | {"PROCID": rank, "LOCALID": rank % each, "NODEID": rank // each} for rank in range(size)]
    port = free_port()
    return [{f"SLURM_{name}": value for name, value in place.items()} | {"MASTER_PORT": port} for place in places]


def in_enroot(variables):
    """With the copies that enroot's hook for PyTorch's containers makes."""
    copies = {"RANK": "SLURM_PROCID", "LOCAL_RANK": "SLURM_LOCALID", "WORLD_SIZE": "SLURM_NTASKS"}
    return variables | {copy: variables[name] for copy, name in copies.items()}


ONE_TASK_IN_ENROOT = in_enroot(
    {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NTASKS": "1", "SLURM_STEP_NUM_TASKS": "1"}
)


class LaunchedJob:
    def __init__(self, folder):
        self._folder = folder
        self.ranks = []

    def start(self, variables, *arguments, program=SERVE):
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        files = [self._folder / f"{len(self.ranks)}.{kind}" for kind in ("out", "log")]
        for file in files:
            file.touch()
        rank = _FORKS.Process(target=_run, args=(program, list(map(str, arguments)), environment, files))
        with patch.dict(os.environ, TORCHDYNAMO_DISABLE="1"):  # only to start sooner
            rank.start()
        self.ranks.append(rank)

    def log(self, rank=0):
        return (self._folder / f"{rank}.log").read_text()

    def output(self, rank=0):
        return (self._folder / f"{rank}.out").read_text()

    def client(self):
        until(lambda: "ready at" in self.log() or any(rank.exitcode is not None for rank in self.ranks))
        ready = re.search(r"ready at (\S+)", self.log())
        assert ready, [self.log(n) for n in range(len(self.ranks))]
        return ServerClient(ready[1])

    def codes(self):
        for rank in self.ranks:
            rank.join(PATIENCE)
        return [rank.exitcode for rank in self.ranks]


@contextmanager
def job(places=(), *arguments, program=SERVE):
    with tempfile.TemporaryDirectory() as folder:
        ranks = LaunchedJob(Path(folder))
        try:
            for variables in places:
                ranks.start(variables, *arguments, program=program)
            yield ranks
        finally:
            for rank in ranks.ranks:
                rank.kill()
                rank.join()


def flags(layout):
    return ["--tensor-parallel", layout.tensor, "--pipeline-parallel", layout.pipeline, "--data-parallel", layout.data]


def serving(model, layout, *arguments, nodes=1, program=SERVE):
    return job(as_torchrun(layout.size, nodes), "serve", model, *SMALL, *flags(layout), *arguments, program=program)


def listening_addresses(pid):
    sockets = {os.readlink(fd) for fd in Path(f"/proc/{pid}/fd").iterdir() if fd.exists()}
    rows = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()[1:]]
    return {row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets}


def _run_as_module():
    """As `python -m nemo_inference`, which is then the command that Lightning runs for the other ranks."""
    runpy.run_module("nemo_inference", run_name="__main__", alter_sys=True)


def _serve_hurried():
    """For a job that is meant to lose a rank. The others would wait three seconds for that rank's last message."""
    with patch.object(watchdog, "_LAST_MESSAGE_SECONDS", 0.5):
        pkgutil.resolve_name(SERVE)()


def _run(program, arguments, environment, files):
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, file in enumerate(files, 1):
        os.dup2(os.open(file, os.O_WRONLY), descriptor)
    sys.argv = ["program", *arguments]
    try:
        pkgutil.resolve_name(program)()
    finally:
        atexit._run_exitfuncs()  # multiprocessing would skip them
