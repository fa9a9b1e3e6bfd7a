"""The ways in which Megatron stores a layer's experts, each presented as one MLP for every expert."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from nemo_inference.architecture import Architecture
from nemo_inference.errors import StartupError
from nemo_inference.storage.chunks import ChunkedTensor, describe

_EXPERTS = r"(?P<before>decoder\.layers\.\d+\.mlp\.experts\.)"
_STACK = re.compile(_EXPERTS + r"experts\.(?P<after>linear_fc.*)")  # of a distributed checkpoint
_SEQUENTIAL = re.compile(_EXPERTS + r"(local_)?experts\.(?P<expert>\d{1,9})\.(?P<after>.*)")
_TE_GROUPED = re.compile(_EXPERTS + r"(?P<after>linear_fc\d\.weight)(?P<expert>\d{1,9})")
_GROUPED = re.compile(_EXPERTS + r"weight(?P<matrix>[12])")


def separated(
    tensors: Mapping[str, ChunkedTensor], shape: Architecture, rank: int = 0, ranks: int = 1
) -> Iterator[tuple[str, ChunkedTensor]]:
    """The tensors of one of `ranks` expert-parallel ranks, each of which numbers its experts from 0.

    The other tensors are the same in all those ranks, so only the first gives them.
    """
    count = experts.num_experts // ranks if (experts := shape.first_experts) else 0
    size = (experts and experts.latent_size) or shape.hidden_size
    for name, tensor in tensors.items():
        if count and (found := _experts_in(name, tensor, count, size)):
            for before, expert, after, part in found:
                yield f"{before}local_experts.{rank * count + expert}.{after}", part
        elif rank == 0:
            yield name, tensor


def _experts_in(name: str, tensor: ChunkedTensor, count: int, size: int) -> list[tuple[str, int, str, ChunkedTensor]]:
    if match := _SEQUENTIAL.fullmatch(name) or _TE_GROUPED.fullmatch(name):
        return [(match["before"], int(match["expert"]), match["after"], tensor)]
    if match := _STACK.fullmatch(name):
        if tensor.shape[:1] != (count,):
            raise StartupError(f"a layer of {describe(tensor)} does not hold the config's {count} experts")
        return [(match["before"], expert, match["after"], tensor.select(expert)) for expert in range(count)]
    if match := _GROUPED.fullmatch(name):
        stack = _grouped(tensor, count, size, is_first=match["matrix"] == "1")
        return [(match["before"], n, f"linear_fc{match['matrix']}.weight", stack.select(n)) for n in range(count)]
    return []


def _grouped(tensor: ChunkedTensor, count: int, size: int, is_first: bool) -> ChunkedTensor:
    """Whatever its shape says, a matrix of `GroupedMLP` holds the experts one after another, each transposed."""
    block = tensor.chunks[0].block() if len(tensor.chunks) == 1 and len(tensor.shape) == 2 else None
    width, rest = divmod(tensor.shape[is_first], count) if block else (0, 0)
    if not block or rest or tensor.shape[not is_first] != size or block.strides != (block.shape[1], 1):
        raise StartupError(f"{describe(tensor)} does not hold {count} experts for a hidden size of {size}")
    rows, columns = (width, size) if is_first else (size, width)
    return ChunkedTensor.of(
        tensor.name, replace(block, shape=(count, rows, columns), strides=(rows * columns, 1, rows))
    )
