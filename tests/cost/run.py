"""Measures the CPU seconds that a server spends on a streamed token and on a request, with a tiny model."""

import os
import resource
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from nemo_inference.scaleout.plan import default_workers
from nemo_inference.settings import Settings
from tests.cost.load import bodies, call
from tests.support.processes import cpu_seconds, processes_of
from tests.support.servers import command

GPU_TOKENS = 20_000  # a second, from an 8B model on one H100; calculated
SERVE = "tiny", "--random-weights", "--kernels", "cpu", "--threads", 1, "--max-batch-size", 1000
_KINDS = "rank", "worker", "coordinator"
_SLOWED = """
import time
from nemo_inference.cli.main import main
from nemo_inference.runner.replica import Replica
collect, last = Replica.collect, 0
def slowly(self):
    global last
    outputs = collect(self)
    time.sleep(max(0, last + {seconds} - time.monotonic()))
    last = time.monotonic()
    return outputs
Replica.collect = slowly
main()
"""


@contextmanager
def serving(checkout, *options, step_seconds=0):
    start = ["-c", _SLOWED.format(seconds=step_seconds)] if step_seconds else ["-m", "nemo_inference"]
    program = [str(checkout / ".venv/bin/python"), *start, "serve"]
    with command(*SERVE, *options, program=program, cwd=checkout, env=os.environ | {"PYTHONPATH": ""}) as server:
        call(server.port, 256, bodies(512, max_tokens=2))  # a thread's first request costs more
        yield server


def microseconds(server, callers, asked):
    """Each process's CPU time for each token."""
    processes = processes_of(server.process.pid) | {server.process.pid: "coordinator"}
    before = {pid: cpu_seconds(pid) for pid in processes}
    call(server.port, callers, asked)
    tokens = sum(body["max_tokens"] for body in asked)
    return {name: (cpu_seconds(pid) - before[pid]) / tokens * 1e6 for pid, name in processes.items()}


def streams(count, tokens):
    return count, bodies(count, max_tokens=tokens, stream=True)


def one_process(checkouts, tokens, requests, counts, rounds):
    """The servers take turns, since a shared machine's speed drifts. It prints each one's median and range."""
    loads = {f"a streamed token among {count} streams": partial(streams, count, tokens) for count in counts}
    loads["a one-token request among 256 callers"] = lambda: (256, bodies(requests, max_tokens=1))
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        servers = list(pool.map(lambda checkout: stack.enter_context(serving(checkout)), checkouts))
        for what, load in loads.items():
            costs = [[sum(microseconds(server, *load()).values()) for server in servers] for _ in range(rounds)]
            each = (
                f"{statistics.median(it):.0f} µs ({min(it):.0f} to {max(it):.0f})" for it in zip(*costs, strict=True)
            )
            print(f"{what}: {' against '.join(each)}", flush=True)


def several_processes(checkout, tokens, requests):
    loads = {"streamed token": streams(512, tokens), "one-token request": (256, bodies(requests, max_tokens=1))}
    with serving(checkout, "--data-parallel", 2, "--http-workers", 2) as server:
        costs = {what: microseconds(server, *load) for what, load in loads.items()}
    for what, parts in costs.items():
        shares = ", ".join(f"{name} {cost / sum(parts.values()):.0%}" for name, cost in parts.items())
        print(f"a {what} with two replicas and two workers: {sum(parts.values()):.0f} µs: {shares}")
        ceilings(parts, what)


def ceilings(parts, what):
    """With a replica on each GPU and the default workers, if each process has a core and these costs."""
    rank, worker, coordinator = (sum(it for name, it in parts.items() if kind in name) for kind in _KINDS)
    print(f"  ranks {rank:.1f} µs, workers {worker:.1f}, coordinator {coordinator:.2f}")
    for gpus in 8, 64:
        workers = default_workers(Settings(model="tiny", data_parallel=gpus))
        most = 1e6 / max(rank / gpus, worker / workers, coordinator)
        cores = [gpus * GPU_TOKENS * cost / 1e6 for cost in (rank, worker)]
        need = "; {} tokens a second take {:.1f} cores in ranks and {:.1f} in workers".format(gpus * GPU_TOKENS, *cores)
        print(f"  {gpus} GPUs and {workers} workers: at most {most:.0f} a second{need * ('streamed' in what)}")


def gaps(checkout, tokens):
    with serving(checkout, step_seconds=0.012) as server:
        seconds, closed = call(server.port, *streams(256, tokens))
    median, high = (statistics.quantiles(seconds, n=100)[at] * 1000 for at in (49, 98))
    print(f"256 streams, 12 ms steps: events {median:.0f} ms apart, {high:.0f} at the 99th percentile, ", end="")
    print(f"{1000 * max(seconds):.0f} at most; {closed} connections closed")


def measure(
    parts: Annotated[list[str] | None, typer.Argument(help="Of one, several and gaps; by default all.")] = None,
    checkout: Annotated[Path, typer.Option(help="Whose server to measure; it needs its .venv.")] = Path(),
    against: Annotated[Path | None, typer.Option(help="Another checkout, which `one` measures in turn.")] = None,
    rounds: Annotated[int, typer.Option(help="For `one`.", min=1)] = 3,
    tokens: Annotated[int, typer.Option(help="In each stream.", min=16)] = 200,
    requests: Annotated[int, typer.Option(min=256)] = 3000,
    counts: Annotated[list[int], typer.Option("--streams", help="For `one`.", min=1, max=1000)] = (128, 256, 1000),
):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    checkout = checkout.resolve()
    known = {
        "one": partial(
            one_process, [checkout, *([against.resolve()] if against else [])], tokens, requests, counts, rounds
        ),
        "several": partial(several_processes, checkout, tokens, requests),
        "gaps": partial(gaps, checkout, tokens),
    }
    if unknown := set(parts or ()) - known.keys():
        sys.exit(f"there is no part {unknown.pop()}")
    for part in parts or known:
        known[part]()


if __name__ == "__main__":
    typer.run(measure)
