"""Dummy steps for profiling and checks at start-up. Every rank builds the same ones, so none needs to be sent."""

import torch
from torch import Tensor

from nemo_inference.architecture import Architecture
from nemo_inference.kernels.interface import Batch
from nemo_inference.query import Query, Scoring, Ticket
from nemo_inference.step import Row, Step, blocks_for

PROBE_TOKENS = 300  # in a prompt that a check runs: more than a span of keys


def fullest_step(shape: Architecture, tokens: int, rows: int, scored: bool) -> Step:
    """As many rows and tokens as a step can hold, which need the most memory if all are scored.
    Its rows share their blocks, so its results mean nothing."""
    rows = min(rows, tokens)
    lengths = [min(shape.context_length, (tokens + n) // rows) for n in range(rows)]
    return [prompt_row(shape, n, length, 0, scored) for n, length in enumerate(lengths)]


def prompt_row(shape: Architecture, id: int, length: int, start: int = 0, scored: bool = False) -> Row:
    prompt = [n * 7919 % shape.vocab_size for n in range(length)]
    query = Query(prompt, 1, scoring=Scoring(prompt=True, top=1) if scored else None)
    return Row(Ticket(0, id), query, prompt, start, length, range(blocks_for(length)), length if scored else 1, True)


def stream_for(batch: Batch, width: int) -> Tensor:
    """In place of an earlier stage's result. A token's numbers follow from its position."""
    return torch.sin((batch.positions[:, None] + 1) * torch.arange(width, device=batch.positions.device))
