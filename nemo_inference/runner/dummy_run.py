"""Dummy steps for profiling and checks at start-up. Every rank builds the same ones, so none needs to be sent."""

import torch
from torch import Tensor

from nemo_inference.architecture import Architecture
from nemo_inference.kernels.interface import Batch
from nemo_inference.model.cache_groups import cache_groups
from nemo_inference.query import Query, Scoring, Ticket
from nemo_inference.step import NO_STATE, Row, StateSlots, Step, blocks_for

DUMMY_STATES = 3  # the slots that these rows use
PROBE_TOKENS = 300  # in a prompt that a check runs: more than a span of keys


def fullest_step(shape: Architecture, tokens: int, rows: int, scored: bool) -> Step:
    """As many rows and tokens as a step can hold, which need the most memory if all are scored.
    Its rows share their blocks, so its results mean nothing."""
    rows = min(rows, tokens)
    lengths = [min(shape.context_length, (tokens + n) // rows) for n in range(rows)]
    return [prompt_row(shape, n, length, 0, scored) for n, length in enumerate(lengths)]


def prompt_row(shape: Architecture, id: int, length: int, start: int = 0, scored: bool = False) -> Row:
    """With an id of 0, a whole prompt leaves the state from which its last token can be computed again."""
    prompt = [n * 7919 % shape.vocab_size for n in range(length)]
    query = Query(prompt, 1, scoring=Scoring(prompt=True, top=1) if scored else None)
    blocks = range(blocks_for(length) * len(cache_groups(shape).windows))
    row = Row(Ticket(0, id), query, prompt, start, length, blocks, length if scored else 1, True)
    if shape.is_recurrent and (id or length == 1):
        row.state = StateSlots(NO_STATE, 2)
    elif shape.is_recurrent:
        row.state = StateSlots(1, 0) if start else StateSlots(NO_STATE, 0, 1, length - 1)
    return row


def stream_for(batch: Batch, width: int) -> Tensor:
    """In place of an earlier stage's result. A token's numbers follow from its position."""
    return torch.sin((batch.positions[:, None] + 1) * torch.arange(width, device=batch.positions.device))
