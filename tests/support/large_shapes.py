"""Models at the sizes that users run on several GPUs, on the meta device, where they take no memory."""

from dataclasses import replace

import torch

from nemo_inference.architecture import Architecture, AttentionSpec, LayerSpec, MlpSpec, NormSpec, RotarySpec
from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.checkpoints.layout import slots
from nemo_inference.checkpoints.random_weights import SHAPES
from nemo_inference.storage.tensor import ALL

META = torch.device("meta")

_NEMOTRON = LayerSpec(AttentionSpec(96, 8, 192, RotarySpec((1.0,) * 48)), MlpSpec(73_728, "squared_relu", False))
LARGE_SHAPES = {
    "llama-3-8b": SHAPES["llama-3-8b"],
    "llama-3-70b": SHAPES["llama-3-70b"],
    "nemotron-4-340b": Architecture((_NEMOTRON,) * 96, 18_432, 256_000, 4096, NormSpec("layer", 1e-5, True), False),
}


class _Absent:
    def __init__(self, size):
        self._size = size

    def read(self, rows=ALL, columns=ALL):
        size = [len(range(whole)[part]) for whole, part in zip(self._size, (rows, columns), strict=False)]
        return torch.empty(size, dtype=torch.bfloat16, device=META)


def meta_checkpoint(name, num_layers=None):
    shape = replace(LARGE_SHAPES[name], layers=LARGE_SHAPES[name].layers[:num_layers])
    tensors = {slot.name: _Absent(slot.shape) for slot in slots(shape)}
    return Checkpoint(shape, None, None, frozenset(), torch.bfloat16, tensors)
