"""Loads a server of its own in rounds, and compares what the server holds after each. A hang fails by timeout."""

import resource
import time
from collections import Counter
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from tests.soak.callers import Callers, hold_streams
from tests.soak.harm import Harm
from tests.support.jobs import job
from tests.support.processes import processes_of
from tests.support.servers import command, until

ROUNDS = 10
MOST_GROWTH = 1.05  # of the memory, over the second half; the first fills the allocator's and Python's pools


class Holdings(NamedTuple):
    memory: int
    threads: int
    sockets: int


def holdings(server, pid, but=()):
    """Of all the server's processes but those with these names."""
    until(lambda: not any(server.stats()[name] for name in ("num_requests_waiting", "kv_cache_usage_perc")))
    time.sleep(1)  # for the last connections to close
    each = [_held_by(Path(f"/proc/{pid}")) for pid, name in processes_of(pid).items() if name not in but]
    return Holdings(*map(sum, zip(*each, strict=True)))


def _held_by(process):
    status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
    sockets = sum(file.is_socket() for file in (process / "fd").iterdir())
    return Holdings(int(status["VmRSS"].split()[0]) >> 10, int(status["Threads"]), sockets)


def load_in_rounds(server, harm, requests, callers, rounds):
    load, outcomes, held, start = Callers(server, harm.may_have_cut), Counter(), [], time.monotonic()
    harm.start()
    for number in range(rounds):
        outcomes += load.run(len(range(number, requests, rounds)), callers)
        with harm.paused():
            held.append(holdings(server, server.process.pid, but=harm.victims))
        figures = outcomes.total(), time.monotonic() - start, *held[-1]
        print("{} requests in {:.0f} s: {} MiB, {} threads, {} sockets".format(*figures), flush=True)
    harm.stop()
    stats = server.stats()
    print(f"{dict(outcomes)}; {stats['generation_tokens_total']} tokens, {stats['num_preemptions_total']} preemptions")
    if harm.done:
        print(f"{dict(harm.done)}; {stats['retries_total']} running sequences moved to another replica")
    return held


def soak(
    requests: Annotated[int, typer.Option(min=ROUNDS)] = 100_000,
    callers: Annotated[int, typer.Option("--callers", "--threads", min=1, max=256)] = 256,
    streams: Annotated[int, typer.Option(help="To hold open at once, at the end.", min=1, max=1000)] = 1000,
    rounds: Annotated[int, typer.Option(min=2, max=ROUNDS)] = ROUNDS,
    replicas: Annotated[int, typer.Option(min=1)] = 1,
    workers: Annotated[int, typer.Option(min=1)] = 1,
    harm_every: Annotated[int, typer.Option(help="Seconds between kills or freezes, with several; 0 is none.")] = 60,
):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    options = "--random-weights", "--kernels", "cpu", "--host", "127.0.0.1"
    layout = "--data-parallel", replicas, "--http-workers", workers, "--rank-timeout", 5, "--threads", 1
    sizes = "--max-batch-size", 128, "--kv-cache-tokens", 2048
    with command("tiny", *options, *layout, *sizes, keeps=lambda line: " INFO POST " not in line) as server:
        harm = Harm(server, replicas, workers, harm_every)
        try:
            held = load_in_rounds(server, harm, requests, callers, rounds)
        finally:
            complaints = [line for line in server.log if " INFO " not in line]
            print("".join(complaints[-100:]), end="", flush=True)
        assert held[-1].memory <= MOST_GROWTH * held[(rounds - 1) // 2].memory, "the memory grows"
        assert held[-1].sockets == held[0].sockets, "sockets are left open"
        assert held[-1].threads == held[0].threads or replicas * workers > 1  # workers start threads as needed
        assert len(complaints) == harm.done.total(), "the log has more than one line for each loss"
    with job([{}], "serve", "tiny", *options, "--port", 0, "--max-batch-size", streams) as forked:
        server = forked.client()
        assert hold_streams(server, streams) == streams
        print(f"{streams} streams ran at once, and left {holdings(server, forked.ranks[0].pid).sockets} sockets")


if __name__ == "__main__":
    typer.run(soak)
