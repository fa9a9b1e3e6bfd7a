"""Runs functions on groups of ranks that are forked from one process, so that the libraries are imported once."""

import json
import multiprocessing
import os
import pkgutil
import socket
import subprocess
import sys
import tempfile
from multiprocessing.connection import wait
from pathlib import Path

import torch.distributed as dist

from tests.support.servers import PATIENCE


def on_ranks(*runs):
    """Each run is a number of ranks, a module's function and its JSON arguments. Returns each run's rank 0's result."""
    named = [(size, f"{function.__module__}:{function.__name__}", *rest) for size, function, *rest in runs]
    done = subprocess.run(
        [sys.executable, "-m", __name__, json.dumps(named)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "TORCHDYNAMO_DISABLE": "1"},
        capture_output=True,
        text=True,
        timeout=2 * PATIENCE,
    )
    assert done.returncode == 0, done.stderr
    return [json.loads(line.removeprefix("result ")) for line in done.stdout.splitlines() if line.startswith("result ")]


def _run_rank(rank, size, store, function, arguments):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size)
    result = function(*arguments)
    if rank == 0:
        print("result", json.dumps(result), flush=True)


def _run(size, function, arguments):
    with tempfile.TemporaryDirectory() as folder:
        shared, fork = (size, f"{folder}/store", function, arguments), multiprocessing.get_context("fork")
        ranks = [fork.Process(target=_run_rank, args=(rank, *shared)) for rank in range(size)]
        for process in ranks:
            process.start()
        while (alive := [it.sentinel for it in ranks if it.is_alive()]) and not any(it.exitcode for it in ranks):
            wait(alive)
        for process in ranks:
            process.kill()
        if any(process.exitcode != 0 for process in ranks):
            sys.exit(f"{function.__name__} failed on {size} ranks")


if __name__ == "__main__":
    import nemo_inference.offline.generator
    import nemo_inference.runner.loading  # noqa: F401 (Megatron, once for all)

    for size, name, *arguments in json.loads(sys.argv[1]):
        _run(size, pkgutil.resolve_name(name), arguments)
