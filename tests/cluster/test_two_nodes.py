"""Two nodes under torchrun: in network namespaces where this user may make them, and else on loopback."""

import ctypes
import os
import pkgutil
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.jobs import SMALL, free_port, job
from tests.support.models import load_reference, reference_greedy

NEW_NETWORK = 0x40000000
TORCHRUN = f"{__name__}:torchrun"


def ip(line, check=True):
    return subprocess.run(["ip", *line.split()], check=check, capture_output=True).returncode == 0


@pytest.fixture
def namespaces():
    """Two, joined by one cable and to nothing else."""
    names = [f"nemo-inference-{os.getpid()}-{node}" for node in range(2)]
    try:
        cable = f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}"
        lines = [*(f"netns add {name}" for name in names), cable, f"netns exec {names[0]} true"]
        if not (shutil.which("ip") and all(ip(line, check=False) for line in lines)):
            yield None
            return
        for node, name in enumerate(names):
            for line in f"address add 192.0.2.{node + 1}/24 dev cable", "link set cable up", "link set lo up":
                ip(f"-n {name} {line}")
        yield names
    finally:
        for name in names if shutil.which("ip") else ():
            ip(f"netns delete {name}", check=False)


def enter(name):
    """Move this thread, and the processes that it starts, into a namespace."""
    if name:
        with open(f"/run/netns/{name}") as file:
            assert ctypes.CDLL(None).setns(file.fileno(), NEW_NETWORK) == 0


def torchrun():
    enter(os.environ["NAMESPACE"])
    pkgutil.resolve_name("torch.distributed.run:main")()


def test_two_nodes_serve_until_they_lose_each_other(model, namespaces):
    names = namespaces or ["", ""]
    meeting = ["--nnodes", 2, "--master-addr", "192.0.2.1" if namespaces else "127.0.0.1", "--master-port", free_port()]
    forked = ["--start-method", "fork", "--run-path", find_spec("nemo_inference.__main__").origin]  # imports are done
    serve = ["serve", model, "--pipeline-parallel", 2, "--rank-timeout", 3, *SMALL]
    with job() as nodes, ThreadPoolExecutor(1, initializer=enter, initargs=names[:1]) as inside:
        for node, name in enumerate(names):
            nodes.start({"NAMESPACE": name}, *meeting, "--node-rank", node, *forked, *serve, program=TORCHRUN)
        server = nodes.client()
        reply = inside.submit(server.generate, [5, 6, 7], greedy=True, tokens_to_generate=24).result()
        assert reply["token_ids"] == [reference_greedy(load_reference(model), [5, 6, 7], 24)]

        body = {"prompt": [5], "max_tokens": 100_000, "ignore_eos": True, "stream": True}
        stream = inside.submit(server.send, "POST", "/v1/completions", body).result().getresponse()
        stream.readline()
        if namespaces:
            ip(f"-n {namespaces[1]} link set cable down")
        else:
            second = nodes.ranks[1].pid
            os.kill(int(Path(f"/proc/{second}/task/{second}/children").read_text()), signal.SIGKILL)
        assert b'"code":"engine_stopped"' in stream.read()
        assert nodes.codes() == [1, 1]
        assert ("no sign for 3 s of rank 1" if namespaces else "ending the job: rank 1") in nodes.log()
