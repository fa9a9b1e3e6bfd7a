"""Seeded workloads, and callers for them. As a program it needs only the standard library, and has its own GIL."""

import json
import random
import sys
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

TEMPERATURE, TOP_P = 0.8, 0.95
LONGEST = 192 + 256  # tokens in a request and its answer


class Request(NamedTuple):
    prompt: list[int]
    tokens: int


def workload(callers: int, vocab_size: int, shrink: int) -> list[Request]:
    """Four requests for each caller. `shrink` divides their lengths."""
    rng = random.Random(callers)
    lengths = [
        (32, 256) if callers == 1 else (rng.randint(16, 192), rng.choice([16, 32, 32, 64, 64, 128, 256]))
        for _ in range(4 * callers)
    ]
    return [Request(rng.choices(range(vocab_size - 2), k=size // shrink), new // shrink) for size, new in lengths]


def rate(ask: Callable[[Request], int], requests: list[Request], callers: int) -> float:
    """Output tokens a second. `ask` returns how many it got."""
    start = time.perf_counter()
    with ThreadPoolExecutor(callers) as pool:
        counts = list(pool.map(ask, requests))
    seconds = time.perf_counter() - start
    if counts != [request.tokens for request in requests]:
        raise RuntimeError("an answer has another length than was asked for")
    return sum(counts) / seconds


def post(url: str, body: dict[str, Any]) -> bytes:
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300) as response:
        return bytes(response.read())


def streamed(url: str, request: Request) -> int:
    body = {"prompt": request.prompt, "max_tokens": request.tokens, "temperature": TEMPERATURE, "top_p": TOP_P}
    options = {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    *_, usage, _done, _ = post(url + "/v1/completions", body | options).split(b"\n\n")
    return int(json.loads(usage.removeprefix(b"data: "))["usage"]["completion_tokens"])


if __name__ == "__main__":
    address, (count, *sizes) = sys.argv[1], map(int, sys.argv[2:])
    print(rate(lambda request: streamed(address, request), workload(count, *sizes), count))
