"""Loads a server of its own in rounds, and compares what the server holds after each. A hang fails by timeout."""

import resource
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from tests.soak.callers import Callers, hold_streams
from tests.support.jobs import job
from tests.support.servers import command, until

ROUNDS = 10
MOST_GROWTH = 1.05  # of the memory, over the second half; the first fills the allocator's and Python's pools


class Holdings(NamedTuple):
    memory: int
    threads: int
    sockets: int


def holdings(server, pid):
    until(lambda: not any(server.stats()[name] for name in ("num_requests_waiting", "kv_cache_usage_perc")))
    process = Path(f"/proc/{pid}")
    time.sleep(1)  # for the last connections to close
    status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
    sockets = sum(file.is_socket() for file in (process / "fd").iterdir())
    return Holdings(int(status["VmRSS"].split()[0]) >> 10, int(status["Threads"]), sockets)


def soak(
    requests: Annotated[int, typer.Option(min=ROUNDS)] = 100_000,
    threads: Annotated[int, typer.Option(min=1, max=256)] = 256,
    streams: Annotated[int, typer.Option(help="To hold open at once, at the end.", min=1, max=1000)] = 1000,
    rounds: Annotated[int, typer.Option(min=2, max=ROUNDS)] = ROUNDS,
):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    options = "--random-weights", "--kernels", "cpu", "--host", "127.0.0.1"
    with command("tiny", *options, "--max-batch-size", 128, "--kv-cache-tokens", 8192) as server:
        callers, outcomes, held, start = Callers(server), Counter(), [], time.monotonic()
        with ThreadPoolExecutor(threads) as pool:
            for number in range(rounds):
                outcomes.update(pool.map(callers.call, range(number, requests, rounds)))
                held.append(holdings(server, server.process.pid))
                print(
                    f"{outcomes.total()} requests: {{}} MiB, {{}} threads, {{}} sockets".format(*held[-1]), flush=True
                )
        preemptions = server.stats()["num_preemptions_total"]
        print(f"in {time.monotonic() - start:.0f} s, with {preemptions} preemptions: {dict(outcomes)}")
        assert held[-1].memory <= MOST_GROWTH * held[(rounds - 1) // 2].memory
        assert held[-1][1:] == held[0][1:]
        assert not [line for line in server.log if " INFO " not in line]
    with job([{}], "serve", "tiny", *options, "--port", 0, "--max-batch-size", streams) as forked:
        server = forked.client()
        assert hold_streams(server, streams) == streams
        print(f"{streams} streams ran at once, and left {holdings(server, forked.ranks[0].pid).sockets} sockets")


if __name__ == "__main__":
    typer.run(soak)
