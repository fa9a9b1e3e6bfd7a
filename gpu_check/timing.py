"""Times work on the device: the memory's ceiling, and whole steps."""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from nemo_inference.architecture import Architecture
from nemo_inference.checkpoints.layout import parameters
from nemo_inference.runner.batch import to_batch
from nemo_inference.runner.dummy_run import prompt_row
from nemo_inference.runner.runner import ModelRunner
from nemo_inference.step import BLOCK_TOKENS, NO_STATE, StateSlots, blocks_for

# Rows, new tokens in each, and each one's length.
_STEPS = (1, 1, 256), (1, 1, 8192), (16, 1, 256), (64, 1, 256), (256, 1, 256), (256, 1, 1024), (1, 2048, 2048)


def seconds(work: Callable[[], object], calls: int = 10, rounds: int = 3) -> float:
    """For one call: the median of the rounds, after one more to warm up."""
    wait, times = (torch.cuda if torch.cuda.is_available() else torch.cpu).synchronize, []
    for _ in range(rounds + 1):
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        wait()
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times[1:])


def bandwidth(device: str) -> float:
    """Bytes a second: the better of a copy, counting both directions, and a sum, which only reads."""
    source = torch.rand(1 << (30 if device == "cuda" else 22), device=device)
    target = torch.empty_like(source)
    return source.nbytes / min(seconds(lambda: target.copy_(source)) / 2, seconds(source.sum))


def token_bytes(shape: Architecture) -> int:
    """What one decoded token moves: the bfloat16 weights but the table that it is looked up in, and the float32
    states of recurrent layers, which it reads and writes."""
    states = sum(layer.recurrence.state_values for layer in shape.layers if layer.recurrence)
    return 2 * parameters(replace(shape, tied_embeddings=True)) + 2 * 4 * states


@torch.inference_mode()
def step_times(runner: ModelRunner, most_rows: int) -> Iterator[tuple[str, float]]:
    """Forward passes, with no sampling. The engine must be idle."""
    stage, replica = runner.stage, runner.replicas[0]
    shape = stage.model.shard.whole
    most_rows = min(most_rows, replica.cache_states) if shape.is_recurrent else most_rows
    for rows, tokens, length in _STEPS:
        run = blocks_for(length)
        if rows <= most_rows and tokens <= replica.step_tokens and rows * run <= replica.cache_blocks:
            step = [prompt_row(shape, n, run * BLOCK_TOKENS, length - tokens) for n in range(rows)]
            step = [replace(row, blocks=range(n * run, (n + 1) * run)) for n, row in enumerate(step)]
            for n, row in enumerate(step if shape.is_recurrent else ()):
                row.state = StateSlots(n if row.start else NO_STATE, n)
            batch = to_batch(step, runner.ranks.device)
            yield f"{rows} row(s) of {tokens} token(s), at length {length}", seconds(lambda: stage.forward(batch))  # noqa: B023
