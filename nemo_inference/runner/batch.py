"""A step as one flat int32 array: one message to the other ranks, and part of one copy to a GPU."""

from array import array
from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nemo_inference.kernels.interface import Batch
from nemo_inference.query import Ticket
from nemo_inference.runner.transfer import Arrays
from nemo_inference.step import Step

_HEADER = 4


def pack(step: Step) -> NDArray[np.int32]:
    """A token that is still being sampled travels as 0."""
    tokens, positions, starts, blocks, wanted = (array("i") for _ in range(5))
    width = max(len(row.blocks) for row in step)
    starts.append(0)
    for row in step:
        tokens.extend(row.tokens[row.start : row.stop])
        if row.awaits_token:
            tokens.append(0)
        positions.extend(range(row.start, row.stop))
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
    message = pack(step)
    return unpack(message, torch.from_numpy(message).to(device))


def awaited(step: Step, places: Mapping[Ticket, int]) -> Arrays:
    """Where the step lacks a token, and which of those sampled from the step before belongs there."""
    pairs, end = [], 0
    for row in step:
        end += row.stop - row.start
        if row.awaits_token:
            pairs.append((end - 1, places[row.ticket]))
    return {"awaited": np.array(pairs, np.int64)} if pairs else {}
