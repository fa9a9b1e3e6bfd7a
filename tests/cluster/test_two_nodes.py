"""Two nodes under torchrun: in network namespaces where this user may make them, and else on loopback."""

import ctypes
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from tests.support.jobs import SMALL, free_port
from tests.support.models import load_reference, reference_greedy
from tests.support.servers import PATIENCE, command

NEW_NETWORK = 0x40000000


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


@contextmanager
def caller_in(name):
    """Gives a function that calls another, on a thread in that namespace."""

    def enter():
        with open(f"/run/netns/{name}") as file:
            assert ctypes.CDLL(None).setns(file.fileno(), NEW_NETWORK) == 0

    with ThreadPoolExecutor(1, initializer=enter if name else None) as pool:
        yield lambda function: pool.submit(function).result()


def test_two_nodes_serve_until_they_lose_each_other(model, namespaces):
    meeting = ["--master-addr", "192.0.2.1" if namespaces else "127.0.0.1", "--master-port", free_port()]

    def line(node):
        inside = ["ip", "netns", "exec", namespaces[node]] if namespaces else []
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes", 2, "--node-rank", node, *meeting]
        serve = ["-m", "nemo_inference", "serve", model, "--pipeline-parallel", 2, "--rank-timeout", 3, *SMALL]
        return list(map(str, [*inside, *torchrun, *serve]))

    with ExitStack() as stack:
        second = stack.enter_context(subprocess.Popen(line(1), stderr=subprocess.DEVNULL))
        stack.callback(second.terminate)
        server = stack.enter_context(command(program=line(0), port=()))
        call = stack.enter_context(caller_in(namespaces and namespaces[0]))
        reply = call(lambda: server.generate([5, 6, 7], greedy=True, tokens_to_generate=24))
        assert reply["token_ids"] == [reference_greedy(load_reference(model), [5, 6, 7], 24)]

        body = {"prompt": [5], "max_tokens": 100_000, "ignore_eos": True, "stream": True}
        stream = call(lambda: server.send("POST", "/v1/completions", body).getresponse())
        stream.readline()
        if namespaces:
            ip(f"-n {namespaces[1]} link set cable down")
        else:
            with open(f"/proc/{second.pid}/task/{second.pid}/children") as children:
                os.kill(int(children.read()), 9)
        assert b'"code":"engine_stopped"' in stream.read()
        assert server.process.wait(PATIENCE) != 0
        assert second.wait(PATIENCE) != 0
        server.reader.join(PATIENCE)
    assert ("no sign for 3 s of rank 1" if namespaces else "ending the job: rank 1") in "".join(server.log)
