"""The check's requests, sent by `bench`'s driver. As a program it has its own GIL."""

import random
import sys

from nemo_inference.bench.driver import Ask, drive
from nemo_inference.bench.endpoint import Endpoint
from nemo_inference.bench.workloads import SAMPLED, Request, mixed_lengths

TEMPERATURE, TOP_P = SAMPLED["temperature"], SAMPLED["top_p"]
LONGEST = 192 + 256  # tokens in a request and its answer


def workload(callers: int, vocab_size: int, shrink: int) -> list[Request]:
    """Four requests for each caller. `shrink` divides their lengths. Prompts are new, so no cache has them."""
    sizes = random.Random(callers)
    lengths = [(32, 256) if callers == 1 else mixed_lengths(sizes) for _ in range(4 * callers)]
    return [Request(random.choices(range(vocab_size - 2), k=size // shrink), new // shrink) for size, new in lengths]


def rate(ask: Ask[int], requests: list[Request], callers: int) -> float:
    """Output tokens a second. `ask` returns how many it got."""
    counts, seconds, _ = drive(ask, requests, callers)
    if counts != [request.tokens for request in requests]:
        raise RuntimeError("an answer has another length than was asked for")
    return sum(counts) / seconds


if __name__ == "__main__":
    endpoint, (count, *sizes) = Endpoint(sys.argv[1]), map(int, sys.argv[2:])
    print(rate(lambda *turn: endpoint.complete(*turn).output_tokens, workload(count, *sizes), count))
