"""Serves many models in turn on one pair of ranks, so that the libraries are imported once."""

import multiprocessing
import os
import pkgutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import torch.distributed as dist

from nemo_inference.frontend.model import LoadedModel
from nemo_inference.settings import KernelChoice, Settings
from tests.support.servers import PATIENCE, in_process

SMALL = {"kv_cache_tokens": 1024, "max_batch_size": 12, "max_queue": 0, "batch_wait_ms": 50, "threads": 1}


def check_on_two_ranks(check, models):
    """`check` is a module's function of a server and its model's path, which may end in "expert-parallel"."""
    models = list(map(str, models))
    done = subprocess.run(
        [sys.executable, "-m", __name__, f"{check.__module__}:{check.__name__}", *models],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "TORCHDYNAMO_DISABLE": "1"},
        capture_output=True,
        text=True,
        timeout=2 * PATIENCE,
    )
    assert [line for line in done.stdout.splitlines() if line in models] == models, done.stderr
    assert done.returncode == 0, done.stderr


def _run_rank(rank, store, check, models):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    for model in models:
        options = SMALL | {"tensor_parallel": 2, "expert_parallel": model.endswith("expert-parallel")}
        if rank:
            LoadedModel(Settings(model, kernels=KernelChoice.CPU, **options)).runner.follow()
        else:
            with in_process(model, **options) as server:
                check(server, model)
            print(model, flush=True)


if __name__ == "__main__":
    import nemo_inference.runner.loading  # noqa: F401 (Megatron, once for both)

    with tempfile.TemporaryDirectory() as folder:
        shared = f"{folder}/store", pkgutil.resolve_name(sys.argv[1]), sys.argv[2:]
        ranks = [multiprocessing.get_context("fork").Process(target=_run_rank, args=(n, *shared)) for n in range(2)]
        for process in ranks:
            process.start()
        ranks[0].join()
        ranks[1].join(0 if ranks[0].exitcode else None)
        ranks[1].kill()
    sys.exit(ranks[0].exitcode or ranks[1].exitcode)
