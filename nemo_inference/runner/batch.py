"""A step's inputs as arrays, for the other ranks and for a single copy to a GPU."""

from array import array
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nemo_inference.kernels.interface import NO_ADAPTER, Batch
from nemo_inference.query import Ticket
from nemo_inference.runner.transfer import Arrays
from nemo_inference.step import Step

_HEADER = 6
EMBEDDINGS, EMBEDDED_AT, AWAITED = "embeddings", "embedded_at", "awaited"  # names in a rank's message


class RowInputs(NamedTuple):
    """All that a rank needs to know of a row."""

    id: int
    start: int
    logits: int
    tokens: Sequence[int]  # from `start` on; one that is still being sampled is 0
    blocks: Sequence[int]
    state: Sequence[int] = ()  # `StateSlots`, if the model has recurrent layers
    adapter: int = NO_ADAPTER


def row_inputs(step: Step, adapters: Mapping[str, int] | None = None) -> list[RowInputs]:
    """`adapters` has the number of each id. Without it, every row runs on the base model."""
    return [
        RowInputs(
            r.ticket.id,
            r.start,
            r.logits,
            [*r.tokens[r.start : r.stop]] + [0] * r.awaits_token,
            r.blocks,
            r.state or (),
            adapters[r.query.adapter] if adapters is not None and r.query.adapter else NO_ADAPTER,
        )
        for r in step
    ]


def pack(step: Sequence[RowInputs]) -> NDArray[np.int32]:
    tokens, positions, starts, blocks, wanted, states = (array("i") for _ in range(6))
    width = max(len(row.blocks) for row in step)
    starts.append(0)
    for row in step:
        tokens.extend(row.tokens)
        positions.extend(range(row.start, row.start + len(row.tokens)))
        starts.append(len(tokens))
        blocks.extend(row.blocks)
        blocks.frombytes(bytes(blocks.itemsize * (width - len(row.blocks))))
        wanted.extend(range(len(tokens) - row.logits, len(tokens)))
        states.extend(row.state)
    has_adapters = any(row.adapter != NO_ADAPTER for row in step)
    adapters = array("i", [row.adapter for row in step for _ in row.tokens] if has_adapters else ())
    header = array("i", [len(tokens), len(step), width, len(wanted), len(states), len(adapters)])
    return np.frombuffer(header + tokens + positions + starts + blocks + wanted + states + adapters, np.int32)


def unpack(message: NDArray[np.int32], sent: Tensor) -> Batch:
    """`sent` is the copy of `message` on the device."""
    count, rows, width, logits, slots, adapted = message[:_HEADER].tolist()
    sizes = _HEADER, count, count, rows + 1, rows * width, logits, slots, adapted
    _, tokens, positions, starts, blocks, wanted, states, adapters = sent.split(list(sizes))
    optional = states.view(rows, -1) if slots else None, adapters if adapted else None
    return Batch(tokens, positions, starts, blocks.view(rows, width), wanted, *optional)


def to_batch(step: Step, device: torch.device) -> Batch:
    """For a step that only this rank runs, or that every rank builds for itself."""
    message = pack(row_inputs(step))
    return unpack(message, torch.from_numpy(message).to(device))


def image_inputs(step: Step, rows: Sequence[RowInputs]) -> Arrays:
    """The images' embeddings that the step computes, and which of its tokens they stand in for."""
    parts, indices, offset = [], [], 0
    for row, inputs in zip(step, rows, strict=True):
        for start, embeddings, _ in row.query.images if row.start < len(row.query.prompt) else ():
            first, last = max(start, row.start), min(start + len(embeddings), row.stop)
            if first < last:
                parts.append(embeddings[first - start : last - start])
                indices.append(np.arange(first, last) + (offset - row.start))
        offset += len(inputs.tokens)
    return {EMBEDDINGS: np.concatenate(parts), EMBEDDED_AT: np.concatenate(indices)} if parts else {}


def awaited_tokens(step: Step, token_indices: Mapping[Ticket, int]) -> Arrays:
    """For each token that the previous step is still sampling: its index in this step, and in that step's output."""
    pairs, end = [], 0
    for row in step:
        end += row.stop - row.start
        if row.awaits_token:
            pairs.append((end - 1, token_indices[row.ticket]))
    return {AWAITED: np.array(pairs, np.int64)} if pairs else {}


class DeltaCodec:
    """A step as the other ranks get it: only each row's new tokens and new blocks, however long its sequence is.
    Each end of a link has one, which remembers the block table of every query id."""

    def __init__(self) -> None:
        self._blocks: defaultdict[int, list[int]] = defaultdict(list)

    def encode(self, step: Sequence[RowInputs]) -> NDArray[np.int32]:
        message = array("i")
        for id, start, logits, tokens, blocks, state, adapter in step:
            known = self._blocks[id]
            kept = len(known) if blocks[: len(known)] == known else 0
            known[kept:] = new = blocks[kept:]
            message.extend((id, start, logits, adapter, len(tokens), kept, len(new), len(state), *state, *tokens, *new))
        return np.frombuffer(message, np.int32)

    def decode(self, message: NDArray[np.int32]) -> list[RowInputs]:
        numbers, step = iter(message.tolist()), []
        for id in numbers:
            start, logits, adapter, count, kept, new, slots = islice(numbers, 7)
            state = tuple(islice(numbers, slots))
            step.append(RowInputs(id, start, logits, list(islice(numbers, count)), self._blocks[id], state, adapter))
            self._blocks[id][kept:] = islice(numbers, new)
        return step
