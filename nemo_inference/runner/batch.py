"""A step as one flat int32 tensor: one message to the other ranks, and one copy to a GPU."""

from array import array

import torch
from torch import Tensor

from nemo_inference.kernels.interface import Batch
from nemo_inference.step import Step

_HEADER = 4


def pack(step: Step) -> Tensor:
    tokens, positions, starts, blocks, wanted = (array("i") for _ in range(5))
    width = max(len(row.blocks) for row in step)
    starts.append(0)
    for row in step:
        tokens.extend(row.tokens[row.start : row.stop])
        positions.extend(range(row.start, row.stop))
        starts.append(len(tokens))
        blocks.extend(row.blocks)
        blocks.frombytes(bytes(blocks.itemsize * (width - len(row.blocks))))
        wanted.extend(range(len(tokens) - row.logits, len(tokens)))
    header = array("i", [len(tokens), len(step), width, len(wanted)])
    return torch.frombuffer(header + tokens + positions + starts + blocks + wanted, dtype=torch.int32)


def unpack(message: Tensor, device: torch.device) -> Batch:
    count, rows, width, logits = message[:_HEADER].tolist()
    sizes = [_HEADER, count, count, rows + 1, rows * width, logits]
    _, tokens, positions, starts, blocks, wanted = message.to(device).split(sizes)
    return Batch(tokens, positions, starts, blocks.view(rows, width), wanted)
