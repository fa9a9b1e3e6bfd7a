"""A step as one flat int32 array: part of one copy to a GPU."""

from array import array
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nemo_inference.kernels.interface import Batch
from nemo_inference.query import Ticket
from nemo_inference.runner.transfer import Arrays
from nemo_inference.step import Step

_HEADER = 4
EMBEDDINGS, EMBEDDED_AT = "embeddings", "embedded at"


class Piece(NamedTuple):
    """All that a rank needs to know of a row."""

    id: int
    start: int
    logits: int
    tokens: Sequence[int]  # from `start` on; one that is still being sampled is 0
    blocks: Sequence[int]


def pieces(step: Step) -> list[Piece]:
    return [
        Piece(
            row.ticket.id,
            row.start,
            row.logits,
            [*row.tokens[row.start : row.stop], *[0] * row.awaits_token],
            row.blocks,
        )
        for row in step
    ]


def pack(step: Sequence[Piece]) -> NDArray[np.int32]:
    tokens, positions, starts, blocks, wanted = (array("i") for _ in range(5))
    width = max(len(row.blocks) for row in step)
    starts.append(0)
    for row in step:
        tokens.extend(row.tokens)
        positions.extend(range(row.start, row.start + len(row.tokens)))
        starts.append(len(tokens))
        blocks.extend(row.blocks)
        blocks.frombytes(bytes(blocks.itemsize * (width - len(row.blocks))))
        wanted.extend(range(len(tokens) - row.logits, len(tokens)))
    header = array("i", [len(tokens), len(step), width, len(wanted)])
    return np.frombuffer(header + tokens + positions + starts + blocks + wanted, np.int32)


def unpack(message: NDArray[np.int32], sent: Tensor) -> Batch:
    """`sent` is the message on the device."""
    count, rows, width, logits = message[:_HEADER].tolist()
    _, tokens, positions, starts, blocks, wanted = sent.split([_HEADER, count, count, rows + 1, rows * width, logits])
    return Batch(tokens, positions, starts, blocks.view(rows, width), wanted)


def to_batch(step: Step, device: torch.device) -> Batch:
    """For a step that no other rank needs to be sent."""
    message = pack(pieces(step))
    return unpack(message, torch.from_numpy(message).to(device))


def imaged(step: Step, rows: Sequence[Piece]) -> Arrays:
    """The images' embeddings that the step computes, and which of its tokens they stand in for."""
    parts, places, offset = [], [], 0
    for row, piece in zip(step, rows, strict=True):
        for start, embeddings, _ in row.query.images if row.start < len(row.query.prompt) else ():
            first, last = max(start, row.start), min(start + len(embeddings), row.stop)
            if first < last:
                parts.append(embeddings[first - start : last - start])
                places.append(np.arange(first, last) + (offset - row.start))
        offset += len(piece.tokens)
    return {EMBEDDINGS: np.concatenate(parts), EMBEDDED_AT: np.concatenate(places)} if parts else {}


def awaited(step: Step, places: Mapping[Ticket, int]) -> Arrays:
    """Where the step lacks a token, and which of those sampled from the step before belongs there."""
    pairs, end = [], 0
    for row in step:
        end += row.stop - row.start
        if row.awaits_token:
            pairs.append((end - 1, places[row.ticket]))
    return {"awaited": np.array(pairs, np.int64)} if pairs else {}
