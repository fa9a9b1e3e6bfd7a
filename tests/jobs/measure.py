"""Measures the Batch API on servers of its own: `python -m tests.jobs.measure speed`, or `size`."""

import random
import re
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import typer

from nemo_inference.query import Query, Sampling
from tests.support.batches import COMPLETIONS, batch_file, jsonl, submit
from tests.support.models import SMOL, WORDS
from tests.support.servers import command, in_process, until

TOKENS = 16  # of each answer
LIVE_LOAD = 16

app = typer.Typer(add_completion=False)
rng = random.Random(0)


def body(**fields):
    return {"prompt": " ".join(rng.choices(WORDS, k=8)), "max_tokens": TOKENS, "ignore_eos": True} | fields


def finish(api, batch):
    while (batch := api.batches.retrieve(batch.id)).status not in ("completed", "cancelled"):
        assert batch.status != "failed", batch.errors
        time.sleep(0.2)
    return batch


def first_token_seconds(server, samples):
    def one():
        time.sleep(rng.random() / 2)  # to arrive at any point of a step
        start = time.monotonic()
        server.complete(**body(max_tokens=1))
        return time.monotonic() - start

    return statistics.median(one() for _ in range(samples))


def beside_live_load(server, samples):
    done = threading.Event()

    def call():
        while not done.is_set():
            server.complete(**body(max_tokens=rng.randint(TOKENS // 2, 3 * TOKENS // 2)))

    with ThreadPoolExecutor(LIVE_LOAD) as pool:
        callers = [pool.submit(call) for _ in range(LIVE_LOAD)]
        try:
            return first_token_seconds(server, samples)
        finally:
            done.set()
            for caller in callers:
                caller.result()


@app.command()
def speed(model: str = SMOL, lines: int = 768, max_batch_size: int = 256, samples: int = 15):
    """A batch beside the bare engine, and a live request's first token beside a batch and beside live callers."""
    options = {"max_batch_size": max_batch_size, "max_queue": lines, "prefix_cache": False}
    with tempfile.TemporaryDirectory() as folder, in_process(model, state_dir=Path(folder), **options) as server:
        api, asked = server.openai(), [body() for _ in range(lines)]
        prompts = [server.frontend.tokenizer.encode(it["prompt"], add_special_tokens=True) for it in asked]
        server.complete(**body(n=min(lines, max_batch_size), max_tokens=2))
        start = time.monotonic()
        server.engine.buffer.put([Query(it, TOKENS, Sampling(seed=n)) for n, it in enumerate(prompts)]).results()
        engine = lines * TOKENS / (time.monotonic() - start)
        start = time.monotonic()
        batch = finish(api, submit(api, batch_file(asked))).usage.output_tokens / (time.monotonic() - start)
        print(f"tokens/s: engine {engine:.0f}, batch from upload to end {batch:.0f}, or {batch / engine:.1%}")

        live = beside_live_load(server, samples)
        long = submit(api, batch_file(body(max_tokens=rng.randint(1, 2 * TOKENS)) for _ in range(20 * lines)))
        until(lambda: api.batches.retrieve(long.id).request_counts.completed)
        beside = first_token_seconds(server, samples)
        finish(api, api.batches.cancel(long.id))
        print(f"median first token: {live:.3f} s beside {LIVE_LOAD} live, {beside:.3f} s beside a batch")


@app.command()
def size(lines: int = 50_000):
    """Time and peak memory for files of 4,000 bytes a line, on a model that costs almost nothing."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "input.jsonl"
        with command("tiny", "--random-weights", "--kernels", "cpu", "--state-dir", folder) as server:
            api = server.openai()
            for count in lines // 10, lines:
                with path.open("wb") as file:
                    for n in range(count):
                        padded = {"prompt": str(n), "max_tokens": 1, "metadata": {"padding": "x" * 3900}}
                        file.write(jsonl([{"custom_id": str(n), "url": COMPLETIONS, "body": padded}]))
                start = time.monotonic()
                with path.open("rb") as file:
                    batch = finish(api, submit(api, file))
                with api.files.with_streaming_response.content(batch.output_file_id) as output:
                    assert sum(1 for _ in output.iter_lines()) == count
                peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())
                took = f"{time.monotonic() - start:.1f} s, peak memory {int(peak[1]) >> 10} MiB"
                print(f"{count} lines, {path.stat().st_size / 1e6:.0f} MB: {took}", flush=True)


if __name__ == "__main__":
    app()
