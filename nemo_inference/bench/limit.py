"""How fast this machine could serve a workload if only the weights' bytes and their arithmetic cost time."""

import heapq
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nemo_inference.description import Description
from nemo_inference.host import machine_id, usable_cores
from nemo_inference.kernels.cpu.built import native_module, runnable_paths

Lengths = Sequence[tuple[int, int]]  # of each prompt and its answer


@dataclass(frozen=True)
class Hardware:
    bytes_per_second: float
    multiply_adds_per_second: float


def obstacle(engine: Description) -> str | None:
    """Why this process cannot measure the server's hardware, if it cannot."""
    if engine.device != "cpu":
        return "it runs on a GPU"
    if engine.machine != machine_id():
        return "it does not run on this machine alone"
    if (threads := engine.threads * engine.ranks) > usable_cores():
        return f"it has {threads} threads, and this process may use {usable_cores()} core(s)"
    if engine.kernels not in runnable_paths():
        return f"its {engine.kernels} kernels are not among the C++ kernels that are built here"
    return None


def measure(engine: Description) -> Hardware:
    """Measures this machine with the server's instruction set and threads. The server should be idle."""
    native = native_module()
    assert native
    machine = native.Machine(engine.kernels, engine.threads * engine.ranks)
    kind = engine.weight_format or (engine.dtype if engine.quantize == "none" else engine.quantize)
    return Hardware(machine.bandwidth(), machine.peak(kind))


def steps(lengths: Lengths, callers: int, shared: int) -> Iterator[tuple[int, int]]:
    """Each step's tokens, and how many of them need logits. A prompt joins whole, as soon as a caller is free."""
    waiting, known, now = deque(lengths), 0, 0
    ends: list[int] = []  # a heap of the steps before which the running requests leave
    while waiting or ends:
        tokens = len(ends)
        while waiting and len(ends) < callers:
            prompt, output = waiting.popleft()
            tokens, known = tokens + prompt - known, shared
            heapq.heappush(ends, now + output)
        yield tokens, len(ends)
        now += 1
        while ends and ends[0] == now:
            heapq.heappop(ends)


def matrix_work(engine: Description, lengths: Lengths, callers: int, shared: int) -> list[int]:
    """Each step's multiply-adds."""
    return [
        tokens * engine.layer_weights + logits * engine.output_weights
        for tokens, logits in steps(lengths, callers, shared)
    ]


def bytes_read(engine: Description, tokens: int) -> float:
    """By a step. Its tokens choose their experts independently and evenly, and each chosen expert is read once."""
    chosen = 1 - (1 - engine.expert_share) ** tokens
    return engine.weight_bytes + (chosen - engine.expert_share) * engine.expert_bytes


def least_seconds(engine: Description, hardware: Hardware, lengths: Lengths, callers: int, shared: int) -> float:
    reading = (bytes_read(engine, tokens) / hardware.bytes_per_second for tokens, _ in steps(lengths, callers, shared))
    arithmetic = (work / hardware.multiply_adds_per_second for work in matrix_work(engine, lengths, callers, shared))
    return sum(map(max, reading, arithmetic))


def attention_work(engine: Description, lengths: Lengths, shared: int) -> int:
    """The multiply-adds that the limit leaves out."""

    def seen(tokens: int) -> int:
        growing = min(tokens, engine.window or tokens)
        return growing * (growing + 1) // 2 + (tokens - growing) * growing

    positions = sum(seen(prompt + output - 1) for prompt, output in lengths) - (len(lengths) - 1) * seen(shared)
    return positions * engine.attention_width
